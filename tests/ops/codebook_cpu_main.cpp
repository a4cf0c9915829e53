// Drives the CPU kernel on buffers of exactly the documented sizes, for AddressSanitizer to watch.
// With an argument the stream is one byte short, which the sanitizer must notice.
#include <cstdio>
#include <cstdlib>

#include "codebook_cpu.cpp"

template <class T> std::vector<T> drawn(int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) value = T(rand() % 100);
  return values;
}

int main(int count, char**) {
  int calls = 0;
  for (int64_t bits = 1; bits <= 8; ++bits)
    for (int64_t k : {1, 7, 48, 257, 1024, 1061})
      for (int64_t n : {1, 5, 130})
        for (int64_t m : {0, 1, 2, 7, 73}) {  // with no tokens, it decodes
          if (m * n > 1000) continue;
          const auto indices = drawn<uint8_t>((n * k * bits + 7) / 8 - (count > 1 && k > 48));
          const int64_t group = k == 1024 && n > 1 ? 64 : 0;
          const auto blocks = drawn<uint8_t>(
              group ? 2 * n * k / group : 512 * ((n + 127) / 128) * ((k + 63) / 64));
          const auto centroids = drawn<float>(1 << bits);
          const auto scale_values = std::vector<float>(group ? 65536 : 256);
          const int64_t size = (bits + n) % 2 ? 2 : 4;  // bf16 or fp32
          auto norms = drawn<char>(size * n), x = drawn<char>(size * m * k),
               bias = drawn<char>(size * n);
          auto y = drawn<char>(size * n * (m ? m : k));
          const Problem problem = {indices.data(),
                                   centroids.data(),
                                   bits == 4 && k % 16 == 0 ? blocks.data() : nullptr,
                                   scale_values.data(),
                                   {norms.data(), size},
                                   {m ? x.data() : nullptr, size},
                                   {bias.data(), size},
                                   {y.data(), size},
                                   m ? m : 1,
                                   n,
                                   k,
                                   bits,
                                   group,
                                   bits == 8 && n > 1,
                                   3};
          calls += codebook_cpu(&problem) > 0;
        }
  printf("%d calls\n", calls);
}

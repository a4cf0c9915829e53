// Serves calls to the CPU kernel from standard input, on buffers of exactly the given sizes, so that
// it can run under AddressSanitizer or an emulator. Each reply is all the buffers again.
#include <cstdio>
#include <memory>

#include "int8_cpu.cpp"

int64_t number() {
  int64_t value;
  if (fread(&value, 8, 1, stdin) != 1) exit(0);
  return value;
}

int main() {
  constexpr decltype(&gemm) FUNCTIONS[] = {quantize, unpack, gemm, finish};
  for (;;) {
    const auto function = FUNCTIONS[number()];
    std::vector<int64_t> sizes(number());
    for (int64_t& size : sizes) size = number();
    std::vector<std::vector<char>> buffers(number());
    std::vector<void*> tensors;
    for (auto& buffer : buffers) {
      buffer.resize(number());
      if (!buffer.empty() && !fread(buffer.data(), buffer.size(), 1, stdin)) return 1;
      tensors.push_back(buffer.empty() ? nullptr : buffer.data());
    }
    if (!function(tensors.data(), sizes.data())) return 1;
    for (auto& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
    fflush(stdout);
  }
}

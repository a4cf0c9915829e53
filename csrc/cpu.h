// What the CPU kernels share.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A tensor of fp32 or of bf16.
struct Floats {
  void* data;
  int64_t item_bytes;

  void read(int64_t first, int64_t count, void* floats) const {
    if (item_bytes == 4) return void(memcpy(floats, static_cast<float*>(data) + first, 4 * count));
    const uint16_t* from = static_cast<uint16_t*>(data) + first;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = uint32_t(from[i]) << 16;
      memcpy(static_cast<char*>(floats) + 4 * i, &bits, 4);
    }
  }

  // Rounds to nearest, ties to even.
  void write(int64_t first, int64_t count, const void* floats) const {
    if (item_bytes == 4) return void(memcpy(static_cast<float*>(data) + first, floats, 4 * count));
    uint16_t* to = static_cast<uint16_t*>(data) + first;
    for (int64_t i = 0; i < count; ++i) {
      uint32_t bits;
      memcpy(&bits, static_cast<const char*>(floats) + 4 * i, 4);
      to[i] = bits << 1 > 0xFF000000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  }

  float operator[](int64_t index) const {
    float value;
    read(index, 1, &value);
    return value;
  }
};

// With OpenMP these are torch's own threads, which would otherwise spin beside ours.
template <class Task> void in_parallel(int threads, Task task) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int i = 0; i < threads; ++i) task(i);
#else
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(task, i);
  task(0);
  for (auto& other : others) other.join();
#endif
}

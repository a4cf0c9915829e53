// Reading and writing rows of D elements of any type, eight at a time, and reducing over a block.
//
// Where D is a multiple of 8, every row starts on a multiple of 16 bytes (8 for one-byte types).
// Other widths go element by element.
#pragma once
#include "numbers.cuh"

constexpr bool ALIGNED = D % 8 == 0;

// Eight consecutive elements as they lie in memory. Those beyond the row are zero.
template <Type TYPE>
struct Eight {
  alignas(16) u32 words[2 * BYTES<TYPE>] = {};

  // The row starts at element `start` of `tensor`.
  __device__ void load(const void* tensor, u64 start, int column) {
    if (TYPE == ABSENT || column >= D) return;
    const u8* from = static_cast<const u8*>(tensor) + (start + column) * BYTES<TYPE>;
    if constexpr (!ALIGNED) {
#pragma unroll
      for (int byte = 0; byte < 8 * BYTES<TYPE>; ++byte)
        if (column + byte / BYTES<TYPE> < D) words[byte / 4] |= u32(from[byte]) << byte % 4 * 8;
    } else if constexpr (BYTES<TYPE> == 1) {
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * BYTES<TYPE>; i += 4)  // volatile, to be issued where it is written
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                     : "l"(from + 4 * i));
    }
  }

  __device__ float operator[](int i) const {
    return element<TYPE>(words[i * BYTES<TYPE> / 4], i % (4 / BYTES<TYPE>));
  }
};

// Writes the words of a run that starts at `column`, whose elements have BITS bits.
template <int BITS, int WORDS>
__device__ inline void store_run(void* tensor, u64 row, int column, const u32 (&words)[WORDS]) {
  if (column >= D) return;
  u8* to = static_cast<u8*>(tensor) + row * (D * BITS / 8) + column * BITS / 8;
  if constexpr (!ALIGNED) {
#pragma unroll
    for (int byte = 0; byte < 4 * WORDS; ++byte)
      if (column + byte * 8 / BITS < D) to[byte] = words[byte / 4] >> byte % 4 * 8;
  } else if constexpr (WORDS == 2) {
    *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
  } else {
    static_assert(WORDS == 4);
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  }
}

// A NaN wins, so that it reaches the scale and through it the output.
__device__ inline float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Every thread gets the same result. Each reduction of a kernel needs its own `partials`.
template <int COUNT, class Combine>
__device__ inline float across_warps(float value, float (&partials)[COUNT], Combine combine) {
  if (COUNT == 1) return value;
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = partials[0];
#pragma unroll
  for (int warp = 1; warp < COUNT; ++warp) value = combine(value, partials[warp]);
  return value;
}

template <int COUNT>
__device__ inline float block_sum(float value, float (&partials)[COUNT]) {
  return across_warps(sum_over_warp(value), partials, [](float a, float b) { return a + b; });
}

// Magnitudes are ordered like their bits, with NaN above them all.
template <int COUNT>
__device__ inline float block_largest(float magnitude, float (&partials)[COUNT]) {
  const u32 bits = __reduce_max_sync(~0u, __float_as_uint(magnitude));
  return across_warps(__uint_as_float(bits), partials, larger);
}

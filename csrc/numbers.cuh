// The element types that a host may name in a define, and their way to and from fp32.
#pragma once
#include "types.cuh"

struct bfloat16 { u16 bits; };
struct float16 { u16 bits; };
using float32 = float;
using int8 = signed char;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(int8 value) { return value; }
__device__ inline float to_float(bfloat16 value) { return element<BFLOAT16>(value.bits); }
__device__ inline float to_float(float16 value) { return element<FLOAT16>(value.bits); }

// These two round to the 16-bit type that BF16 selects, as half.cuh does.
template <class T> __device__ inline T from_float(float value) {
  if constexpr (SAME<T, float>) return value;
  else return {narrow(value)};
}

template <class T> __device__ inline uint4 vector_of(const float* values) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] =
        SAME<T, float> ? __float_as_uint(values[i]) : make_pair(values[2 * i], values[2 * i + 1]);
  return {words[0], words[1], words[2], words[3]};
}

// The low bytes of sixteen words, side by side.
__device__ inline uint4 vector_of_bytes(const u32* bytes) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = __byte_perm(__byte_perm(bytes[4 * i], bytes[4 * i + 1], 0x40),
                           __byte_perm(bytes[4 * i + 2], bytes[4 * i + 3], 0x40), 0x5410);
  return {words[0], words[1], words[2], words[3]};
}

__device__ inline float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// The element types that a kernel can be compiled for, named as torch names them.
#pragma once
#include "half.cuh"

enum Type { ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT8_E4M3FN, INT8 };

template <Type TYPE>
constexpr int BYTES = TYPE == FLOAT32 ? 4 : TYPE == BFLOAT16 || TYPE == FLOAT16 ? 2 : 1;

// Element `i` of those in a word.
template <Type TYPE>
__device__ inline float element(u32 word, int i = 0) {
  if constexpr (TYPE == FLOAT32) return __uint_as_float(word);
  if constexpr (TYPE == BFLOAT16) return __uint_as_float(i ? word & 0xFFFF0000u : word << 16);
  if constexpr (TYPE == FLOAT16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(word >> 16 * i)));
    return value;
  }
  if constexpr (TYPE == FLOAT8_E4M3FN) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(word >> i / 2 * 16)));
    return element<FLOAT16>(pair, i % 2);
#else
    // Inside an fp16, the fields of E4M3 give its value over 2⁸.
    const u32 code = word >> 8 * i, size = code & 127;
    return element<FLOAT16>(size == 127 ? 0x7FFF : size << 7 | (code & 128) << 8) * 256.f;
#endif
  }
  // With its sign bit flipped and planted in the fraction of 2²³, a byte is 128 too large.
  return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4B000000u, 0x7440 + i)) - 8388736.f;
}

// The bits of one float of a tensor, for `element`. Zero if the tensor is absent.
template <Type TYPE>
__device__ inline u32 load_bits(const void* tensor, u64 index) {
  if (TYPE == ABSENT) return 0;
  if (TYPE == FLOAT32) return static_cast<const u32*>(tensor)[index];
  return static_cast<const u16*>(tensor)[index];
}

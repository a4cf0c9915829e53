// Four floats as E4M3, to the nearest. Attention's are at most 2⁸, or NaN.
#pragma once
#include "half.cuh"

__device__ inline u32 e4m3(float a, float b, float c, float d) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
#else
  // As `_rounded` in reference.py. Over 2¹²⁰, what is left has the fields of E4M3.
  const float values[] = {a, b, c, d};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 bits = __float_as_uint(values[i]);
    const float large = max(__uint_as_float(bits & 0x7F800000), 0x1p-6f) * 0x1p20f;
    const float rounded = (fabsf(values[i]) + large - large) * 0x1p-120f;
    word |= (min(__float_as_uint(rounded) >> 20, 127u) | bits >> 24 & 128) << 8 * i;
  }
#endif
  return word;
}

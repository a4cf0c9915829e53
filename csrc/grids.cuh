// Rounding fp32 values onto the narrow grids, to the same codes as the PyTorch references.
#pragma once
#include "half.cuh"

// One reciprocal a divisor, and a Newton step so that ties fall as in a true division.
struct Divisor {
  float value, reciprocal;

  __device__ explicit Divisor(float value) : value(value), reciprocal(__frcp_rn(value)) {}

  __device__ float operator()(float dividend) const {
    const float estimate = dividend * reciprocal;
    return fmaf(fmaf(estimate, -value, dividend), reciprocal, estimate);
  }
};

// Adding 1.5·2²³ rounds to even and leaves the integer in the low bits.
constexpr float ROUNDER = 12582912.f;

// Four values that are within ±127 once they are multiplied by `factor`.
__device__ inline u32 encode_int8(const float* values, float factor = 1.f) {
  u32 bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(__fmaf_rn(values[i], factor, ROUNDER));
  return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40),
                     0x5410);
}

__device__ inline u16 encode_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  // Adding 2²⁰ times its binade rounds a magnitude, and leaves its steps in the low bits.
  const auto encode = [](float value) -> u32 {
    const float size = fminf(fabsf(value), 448.f);
    const u32 exponent = max(__float_as_uint(size) >> 23, 121u);
    const u32 steps = __float_as_uint(size + __uint_as_float(exponent + 20 << 23)) & 31;
    return isnan(value) ? 127 : steps + (exponent - 121) * 8 | __float_as_uint(value) >> 24 & 128;
  };
  return encode(low) | encode(high) << 8;
#endif
}

// Eight values over `scale`, as E2M1 nibbles with midpoints going toward zero.
//
// Times 2⁻¹⁴, E2M1's grid is the bottom of fp16's, and the code is bits 9 to 11. The factor is a
// hair short and everything truncates, so an exact midpoint lands just below itself.
// That is exact for 16-bit values. FULL_PRECISION ones can lie closer, and are divided first.
template <bool FULL_PRECISION>
__device__ inline u32 encode_e2m1(const float* values, float scale) {
  const Divisor divide(scale);
  const auto shrunk = [&](int i) {
    return FULL_PRECISION ? __fmaf_rz(divide(values[i]), 0x1.fffffep-15f, 0.f)
                          : __fmaf_rz(values[i], __fdividef(0x1.fffff4p-15f, scale), 0.f);
  };
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 pair;
    asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(shrunk(i + 4)), "f"(shrunk(i)));
#if __CUDA_ARCH__ >= 860  // both saturate at 6
    asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x0E000E00u));
#else
    pair = __vminu2(pair & 0x7FFF7FFFu, 0x0E000E00u) | pair & 0x80008000u;
#endif
    pair += 0x01000100u;
    const u32 magnitudes = i < 3 ? pair >> (9 - 4 * i) : pair << 3;
    word |= (magnitudes & 0x00070007u << 4 * i) | (pair >> (12 - 4 * i) & 0x00080008u << 4 * i);
  }
  return word;
}

// Where the scale of a row's block lies in the 128×4 swizzle, for rows of `k` elements.
__device__ inline u64 swizzled_offset(u32 row, u32 block, int k) {
  return (u64(row / 128) * ((k + 63) / 64) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
         block % 4;
}

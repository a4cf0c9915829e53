// The end of producers.cu: a row's scale, its codes, and their way to memory.
#pragma once
#include "grids.cuh"
#include "producers_input.cuh"

// Whether the values have more than 16 bits when they come to be quantized.
constexpr bool FULL_PRECISION = ROTATION == 1 && GAINS_TYPE != ABSENT;
constexpr float LIMIT = OUTPUT == TO_INT8 ? 127 : OUTPUT == TO_INT4 ? 7 : OUTPUT == TO_E4M3 ? 448 : 2688;

// A row's scale, and what the values must still be multiplied by to lie within the grid's range.
struct Scaling {
  float scale, factor = 1.f;
};

__device__ inline Scaling rescale(float (&values)[VALUES], float given) {
  if (STATIC) {
    const float scale = larger(given, 1e-12f), reciprocal = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) values[i] *= reciprocal;
    return {scale};
  }
  __shared__ float partials[WARPS];
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < VALUES; ++i) largest[i % 2] = larger(largest[i % 2], fabsf(values[i]));
  const float amax = block_largest(larger(largest[0], largest[1]), partials);
  const Divisor divide(amax == 0 ? 1.f : larger(Divisor(LIMIT)(amax), 0x1p-100f));
  if (OUTPUT == TO_INT8 && BF16 && !FULL_PRECISION) {
    // As 127 is prime, only amax/2 can be a tie, unless the scale is a power of two. So the
    // reciprocal rounds every bf16 value as the division does, once it is nudged to agree there.
    const float miss = (divide(amax / 2) + ROUNDER) - fmaf(amax / 2, divide.reciprocal, ROUNDER);
    return {divide.value, divide.reciprocal * fmaf(miss, 0x1p-21f, 1.f)};
  }
#pragma unroll
  for (int i = 0; i < VALUES; ++i) values[i] = divide(values[i]);
  return {divide.value};
}

// The swizzle's padding is written too: columns beyond D hold zeros, and so get a zero scale.
__device__ inline void store_block_scale(const Arguments& arguments, int column, u8 code) {
  if (SWIZZLED && column < (D + 63) / 64 * 64)
    arguments.block_scales[swizzled_offset(own_row(), column / 16, D)] = code;
  if (!SWIZZLED && column < D)
    arguments.block_scales[u64(own_row()) * (D / 16) + column / 16] = code;
}

__device__ inline void store(const Arguments& arguments, int column, const float* values,
                             float factor) {
  constexpr int BITS = OUTPUT == TO_FLOAT ? 16 : OUTPUT == TO_NVFP4 ? 4 : 8;
  u32 words[RUN * BITS / 32];
  float block_scale;
  if constexpr (OUTPUT == TO_NVFP4) {
    float amax = 0.f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) amax = larger(amax, fabsf(values[i]));
    const u8 code = encode_e4m3(Divisor(6)(amax), 0.f);
    store_block_scale(arguments, column, code);
    block_scale = code ? element<FLOAT8_E4M3FN>(code) : 1.f;
  }
#pragma unroll
  for (int i = 0; i < RUN * BITS / 32; ++i) {
    const float* from = values + i * 32 / BITS;
    if constexpr (OUTPUT == TO_FLOAT) words[i] = make_pair(from[0], from[1]);
    if constexpr (OUTPUT == TO_INT8 || OUTPUT == TO_INT4) words[i] = encode_int8(from, factor);
    if constexpr (OUTPUT == TO_NVFP4)
      words[i] = encode_e2m1<(FULL_PRECISION || !STATIC)>(from, block_scale);
    if constexpr (OUTPUT == TO_E4M3)
      words[i] = encode_e4m3(from[0], from[1]) | u32(encode_e4m3(from[2], from[3])) << 16;
  }
  store_run<BITS>(arguments.codes, own_row(), column, words);
}

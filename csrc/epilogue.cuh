// From a sum to y, with the reference's roundings. Needs BF16, OUT_TYPE and BIAS_TYPE.
#pragma once
#include "types.cuh"

// What all the sums for one output channel share.
struct alignas(8) Channel {
  float scale;
  u32 bias;

  __device__ float operator()(float sum, float token_scale) const {
    const float y = __fmul_rn(sum, token_scale * scale);
    return BIAS_TYPE == ABSENT ? y : y + element<BIAS_TYPE>(bias);
  }
};

__device__ inline Channel load_channel(const float* scales, const void* bias, u32 index) {
  return {scales ? scales[index] : 1.f, load_bits<BIAS_TYPE>(bias, index)};
}

__device__ inline void store_output(void* y, u64 index, float value) {
  if (OUT_TYPE == FLOAT32) {
    static_cast<float*>(y)[index] = value;
  } else {
    static_cast<u16*>(y)[index] = narrow(value);
  }
}

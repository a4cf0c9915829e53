// Weights that already are 16-bit floats of the tokens' type.
#pragma once
#include "codes.cuh"

constexpr int SCALE_BYTES = 0, SCALED = 32, SPAN = 32;
constexpr float SHORTFALL = 1.f;

// For a thread that owns all its columns, so not for the tiled kernel.
template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales&, int first, u32) {
  static_assert(APART == 1, "a quad cannot share these words");
  return {codes[first], codes[first + 1]};
}

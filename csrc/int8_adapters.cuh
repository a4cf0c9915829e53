// Low-rank adapters in the epilogue of int8_gemm.cu, so that y is written once and never read.
#pragma once
#include "streaming.cuh"

// Adds strength·lowered·upᵀ. Both matrices are 16-bit, and all three sizes are multiples of 8.
struct Adapter {
  const u16 *lowered, *up;  // (M, width), of which `rank` columns from `start` on; and (N, rank)
  int width, start, rank;
  float strength;

  // To a warp's accumulators, which start at `row` and `column` of the (m, n) result. A sum does
  // not mind the order of its terms, so a thread takes eight neighbouring ranks of both matrices.
  template <int COUNT>
  __device__ void add_to(float* values, int row, int column, int m, int n) const {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll 1
    for (int first = 0; first < rank; first += 32) {
      const int own = first + 8 * member;
      const int at = min(own, rank - 8);  // threads beyond the rank multiply by zero
      const auto tokens = [&](int index) {
        const u64 token = min(row + index, m - 1);
        const uint4 pairs = load_cached(lowered + token * width + start + at);
        return own < rank ? scaled(pairs) : uint4{};
      };
      const uint4 top = tokens(quad), bottom = tokens(quad + 8);
      const u32 last = (n - 1) * rank + at;
      u32 offset = (column + quad) * rank + at;  // a running one, since a list would spill
#pragma unroll
      for (int i = 0; i < COUNT; i += 4, offset += 8 * rank) {
        const uint4 b = load_cached(up + min(offset, last));
        mma(values + i, top.x, bottom.x, top.y, bottom.y, b.x, b.y);
        mma(values + i, top.z, bottom.z, top.w, bottom.w, b.z, b.w);
      }
    }
  }

  __device__ uint4 scaled(uint4 pairs) const {
    const auto both = [&](u32 pair) {
      return make_pair(strength * widen(pair), strength * widen(pair >> 16));
    };
    return {both(pairs.x), both(pairs.y), both(pairs.z), both(pairs.w)};
  }
};

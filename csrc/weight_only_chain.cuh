// What a product takes on as a link in a chain of kernels, such as a language model's step. The
// tiled kernel has no NORM, and joins only PAIRED weights.
//
// Defined by the host: CHAINED, WIDTHS (the outputs of each of the WEIGHTS), NORM and RESIDUAL.
// - A CHAINED kernel asks for its weights, waits for the kernel before, and then lets the next one
//   start. So at most two run at once, and none writes until all before it are done.
// - Several WEIGHTS of one decoder take the same tokens, and the blocks are dealt out among them.
// - With NORM, the tokens go through an RMSNorm. Its gains multiply them as they are loaded, and
//   its root mean square divides the sums.
// - With RESIDUAL, y is added to a tensor of its own shape.
#pragma once
#include "weight_only.cuh"

// Which weight a block of OUTPUTS outputs serves, and which of that weight's blocks it is.
template <int OUTPUTS>
struct Place {
  int weight = 0, width = N;
  u32 block = blockIdx.x;

  __device__ int n() const { return WEIGHTS > 1 ? width : N; }

  __device__ Place() {
    constexpr int widths[] = {WIDTHS}, BAND = DECODER == FROM_NVFP4 ? 128 : 1;
#pragma unroll
    for (int next = 1; next < (PAIRED ? 1 : WEIGHTS); ++next) {
      const u32 blocks = ((widths[next - 1] + BAND - 1) / BAND * BAND + OUTPUTS - 1) / OUTPUTS;
      if (weight == next - 1 && block >= blocks)
        weight = next, width = widths[next], block -= blocks;
    }
  }
};

// Eight values of x, times their gains. Their squares add up on the diagonal of x·xᵀ.
__device__ inline uint4 gained(uint4 x, uint4 gains, float (&squares)[4]) {
  mma(squares, x.x, 0, x.y, 0, x.x, x.y);
  mma(squares, x.z, 0, x.w, 0, x.z, x.w);
  return {pair_mul(x.x, gains.x), pair_mul(x.y, gains.y), pair_mul(x.z, gains.z),
          pair_mul(x.w, gains.w)};
}

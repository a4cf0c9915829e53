// No tensor cores and no shared memory: a warp owns one output, and multiplies in fp32.
//
// Lanes take the row's vectors in turn. The work grows with each of the block's TOKENS tokens, so
// this can win only where a layer is too small to be limited by anything but latency.
#include "weight_only.cuh"

__device__ inline float dot(const Octet& a, const Octet& b, float sum) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum = fmaf(widen(u16(a.pairs[i])), widen(u16(b.pairs[i])), sum);
    sum = fmaf(widen(u16(a.pairs[i] >> 16)), widen(u16(b.pairs[i] >> 16)), sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) weight_only_simt(const Arguments arguments) {
  const int lane = threadIdx.x % 32, first_token = blockIdx.y * TOKENS;
  const int output = row_in_slot(blockIdx.x * WARPS + threadIdx.x / 32);
  await_previous_kernel();
  if (output >= N) return;
  const Epilogue epilogue(arguments, output);

  float sums[TOKENS][1 + GATED] = {};
#pragma unroll 4
  for (int vector = lane; vector < VECTORS; vector += 32)
#pragma unroll
    for (int part = 0; part <= GATED; ++part) {
      const int row = output + part * N;
      const uint4 codes = load_once(arguments.codes + u64(row) * ROW_BYTES + vector * 16);
      const u32 scales = decode_block_scales(scale_bytes_of(arguments, row, vector));
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const Octet weights = decode(codes, scales, octet);
#pragma unroll
        for (int i = 0; i < TOKENS; ++i) {
          const u16* token = arguments.x + u64(min(first_token + i, arguments.m - 1)) * K;
          const uint4 x = reinterpret_cast<const uint4*>(token)[vector * OCTETS + octet];
          sums[i][part] = dot(weights, pair_like_weights(x), sums[i][part]);
        }
      }
    }

#pragma unroll
  for (int i = 0; i < TOKENS; ++i) {
#pragma unroll
    for (int part = 0; part <= GATED; ++part)
#pragma unroll
      for (int distance = 16; distance; distance /= 2)
        sums[i][part] += __shfl_xor_sync(~0u, sums[i][part], distance);
    if (lane == 0 && first_token + i < arguments.m)
      arguments.y[u64(first_token + i) * N + output] = epilogue(sums[i][0], sums[i][GATED]);
  }
}

// No tensor cores and no shared memory: a warp owns one output, and multiplies in fp32.
//
// Lanes take the row's runs in turn. The work grows with each of the block's TOKENS tokens, so
// this can win only where a layer is too small to be limited by anything but latency.
#include "weight_only.cuh"

__device__ inline float dot(u32 a, u32 b, float sum) {
  return fmaf(widen(u16(a >> 16)), widen(u16(b >> 16)), fmaf(widen(u16(a)), widen(u16(b)), sum));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    weight_only_simt(const __grid_constant__ Operands operands) {
  const Arguments& arguments = operands.weights[0];
  const int lane = threadIdx.x % 32, first_token = blockIdx.y * TOKENS;
  const int output = row_in_slot(blockIdx.x * WARPS + threadIdx.x / 32);
  await_previous_kernel();
  if (output >= N) return;
  const Epilogue epilogue(arguments, output);

  float sums[TOKENS][1 + GATED] = {};
#pragma unroll 4
  for (int run = lane; run < RUNS; run += 32)
#pragma unroll
    for (int part = 0; part <= GATED; ++part) {
      const int row = output + part * N;
      u32 codes[RUN_CODES];
      load_codes(codes, arguments.codes + u64(row) * ROW_BYTES, run * RUN_CODES);
      const Scales scales(load_scales(arguments.group_scales + scale_offset_of_row(row) +
                                      scale_offset_of_column(run * RUN)));
#pragma unroll
      for (int word = 0; word < RUN_WORDS; word += 4) {
        const uint2 low = decode<1>(codes, scales, word, 0);
        const uint2 high = decode<1>(codes, scales, word + 2, 0);
#pragma unroll
        for (int i = 0; i < TOKENS; ++i) {
          const u8* token = arguments.x + u64(min(first_token + i, arguments.m - 1)) * (2 * K);
          const uint4 x = reinterpret_cast<const uint4*>(token)[(run * RUN_WORDS + word) / 4];
          float& sum = sums[i][part];
          sum = dot(high.y, x.w, dot(high.x, x.z, dot(low.y, x.y, dot(low.x, x.x, sum))));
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
      store_output(arguments.y, u64(first_token + i) * N + output,
                   epilogue(sums[i][0], sums[i][GATED], 1.f));
  }
}

// Writes the whole (N, K) weight to `y`, each value rounded once. A thread takes eight columns in
// each of PASSES passes, so that a warp's stores are contiguous. K is a multiple of 16.
#include "weight_only.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    weight_only_decode(const __grid_constant__ Operands operands) {
  const Arguments& arguments = operands.weights[0];
  const u64 index = u64(blockIdx.x) * (32 * WARPS * PASSES) + threadIdx.x;
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u64 at = index + pass * 32 * WARPS;
    if (at >= u64(N) * (K / 8)) return;
    const int row = at / (K / 8), column = at % (K / 8) * 8;
    u32 codes[BITS / 4];
#pragma unroll
    for (int i = 0; i < BITS / 4; ++i)
      codes[i] = __ldg(reinterpret_cast<const u32*>(arguments.codes) + at * (BITS / 4) + i);
    const u8* scales =
        arguments.group_scales + scale_offset_of_row(row) + scale_offset_of_column(column);
    const u32 bytes = SCALE_BYTES ? __ldg(reinterpret_cast<const u16*>(scales)) : 0;

    // int4's scale is kept out of the decoder, which would round the product.
    const Scales exact(GROUP ? 0x3C00 : bytes >> column / 16 % 2 * 8);
    const float* row_scale = static_cast<const float*>(arguments.row_scales) + row;
    const float scale =
        GROUP ? element<FLOAT16>(bytes) : __ldg(BITS == 4 ? arguments.scale : row_scale);
    const uint2 low = decode<1>(codes, exact, 0, 0), high = decode<1>(codes, exact, 2, 0);
    const u32 words[] = {low.x, low.y, high.x, high.y};
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = widen(u16(words[i / 2] >> i % 2 * 16)) * SHORTFALL * scale;
    if (OUT_TYPE == FLOAT32) {
      float4* to = static_cast<float4*>(arguments.y) + 2 * at;
      to[0] = {values[0], values[1], values[2], values[3]};
      to[1] = {values[4], values[5], values[6], values[7]};
    } else {
      static_cast<uint4*>(arguments.y)[at] = {
          make_pair(values[0], values[1]), make_pair(values[2], values[3]),
          make_pair(values[4], values[5]), make_pair(values[6], values[7])};
    }
  }
}

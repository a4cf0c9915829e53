// Writes the whole (N, K) weight to `y`, in 16 bits or FP32, each value rounded once. A thread
// takes one octet in each of PASSES passes, so that a warp's stores are contiguous. K is a
// multiple of 16.
#include "weight_only.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) weight_only_decode(const Arguments arguments) {
  const u64 index = u64(blockIdx.x) * (32 * WARPS * PASSES) + threadIdx.x;
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u64 at = index + pass * 32 * WARPS;
    if (at >= u64(N) * (K / 8)) return;
    const int row = at / (K / 8), column = at % (K / 8);
    Octet octet;
    const u32 bytes = scale_bytes_of(arguments, row, column / 4);
    if (BITS == 4) {
      const u32 word = __ldg(reinterpret_cast<const u32*>(arguments.codes) + at);
      const u32 pair = __byte_perm(decode_block_scales(bytes), 0, column % 4 < 2 ? 0x1010 : 0x3232);
      octet = GROUP ? decode_int4(word) : decode_e2m1(word, pair);
    } else {
      const uint2 words = __ldg(reinterpret_cast<const uint2*>(arguments.codes) + at);
      octet = decode_int8(words.x, words.y);
    }
    const float scale =
        GROUP ? element<FLOAT16>(bytes) : __ldg(arguments.scales + (BITS == 8 ? row : 0));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {  // back into the order of the columns
      const int pair = BITS == 4 ? i % 4 : i / 4 * 2 + i % 2, half = BITS == 4 ? i / 4 : i / 2 % 2;
      values[i] = widen(u16(octet.pairs[pair] >> 16 * half)) * SHORTFALL * scale;
    }
    if (FP32) {
      float4* to = reinterpret_cast<float4*>(arguments.y) + 2 * at;
      to[0] = {values[0], values[1], values[2], values[3]};
      to[1] = {values[4], values[5], values[6], values[7]};
    } else {
      reinterpret_cast<uint4*>(arguments.y)[at] = {
          make_pair(values[0], values[1]), make_pair(values[2], values[3]),
          make_pair(values[4], values[5]), make_pair(values[6], values[7])};
    }
  }
}

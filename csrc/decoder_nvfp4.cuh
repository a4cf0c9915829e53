// NVFP4: E2M1 codes, and an E4M3 scale for each 16 columns, in the 128×4 swizzle.
//
// With E2M1's sign in the sign bit, and its other bits astride the exponent's low end, a bf16 reads
// as the value times 2⁻¹²⁶ and an fp16 times 2⁻¹⁴. One multiply then scales it, exactly.
#pragma once
#include "codes.cuh"

constexpr int SCALE_BYTES = 2, SCALED = 32, SPAN = 64;
constexpr float SHORTFALL = 128.f;  // so that the largest scale's gain is finite

__device__ inline u64 scale_offset_of_row(u32 row) {
  return u64(row / 128) * (512 * ((K + 63) / 64)) + row % 32 * 16 + row % 128 / 32 * 4;
}
__device__ inline u32 scale_offset_of_column(u32 column) {
  return column / 64 * 512 + column / 32 % 2 * 2;
}

// Of two blocks, which are never negative. Moved to the foot of a bf16, an E4M3 reads as its value
// times 2⁻¹²⁰, and in an fp16 times 2⁻⁸.
struct Scales {
  u32 gains;

  __device__ Scales(u32 bytes = 0) {
    const u32 tiny = __byte_perm(bytes, 0, 0x4140) << (BF16 ? 4 : 7);
    gains = BF16 ? pair_mul(pair_mul(tiny, 0x7F007F00u), 0x77807780u)  // 2¹²⁷, 2¹¹²
                 : pair_mul(tiny, 0x78007800u);                        // 2¹⁵
  }
};

// Each half takes a byte whose high nibble is its code, under a byte of copies of that code's sign.
template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales& scales, int first, u32 member) {
  const auto word = [&](int index) {
    const u32 eight = codes[index / 4], selectors = 0xC480 + 0x1111 * (index % 4 + member);
    const u32 halves = select_bytes(eight << 4, eight, selectors);
    const u32 tiny = BF16 ? halves << 2 & 0x81C081C0u : halves << 5 & 0x8E008E00u;
    return pair_mul(tiny, twice(scales.gains, first / 8));
  };
  return {word(first), word(first + APART)};
}

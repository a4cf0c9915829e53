// Uniform int4: codes offset by 8, and an fp16 scale for each GROUP columns. Unlike NVFP4's, the
// product of the two is rounded.
#pragma once
#include "codes.cuh"

constexpr int SCALE_BYTES = 2, SCALED = GROUP, SPAN = GROUP;
constexpr float SHORTFALL = BF16 ? 0x1p24f : 1.f;  // so that the largest scale's gain is finite

__device__ inline u64 scale_offset_of_row(u32 row) { return u64(row) * (K / GROUP * 2); }
__device__ inline u32 scale_offset_of_column(u32 column) { return column / GROUP * 2; }

struct Scales {
  u32 gains, offsets;

  __device__ Scales(u32 bytes = 0) {
    const u32 both = make_pair(element<FLOAT16>(bytes), element<FLOAT16>(bytes));
    gains = BF16 ? pair_mul(both, 0x74007600u) : both;  // 2¹⁰⁹ for a low nibble, and 2¹⁰⁵
    offsets = pair_mul(both, 0xB500B500u);              // −8·2⁻²⁴
  }
};

// The byte goes to both halves, and each keeps one nibble where it lies. As a bf16, a lone byte is
// its value times 2⁻¹³³. An fp16 has too little range for that, but room to plant it in 1024.
template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales& scales, int first, u32 member) {
  const auto word = [&](int index) {
    const u32 bytes = select_bytes(codes[index / 4], 0, 0x4040 + 0x0101 * (index % 4 + member));
    if (BF16) return pair_fma(bytes & 0x00F0000Fu, scales.gains, scales.offsets);
    const u32 planted = masked_or(bytes, 0x00F0000Fu, 0x64006400u);
    const u32 values = pair_fma(planted, 0x2C003C00u, 0xD480E408u);  // 1, ¹⁄₁₆; −1032, −72
    return pair_mul(values, scales.gains);
  };
  return {word(first), word(first + APART)};
}

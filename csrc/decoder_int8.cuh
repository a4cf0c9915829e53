// int8 weights as 16-bit floats. Their only scale is the row's.
#pragma once
#include "codes.cuh"

constexpr int SCALE_BYTES = 0, SCALED = 32, SPAN = 32;
constexpr float SHORTFALL = BF16 ? 64.f : 512.f;

// With its sign flipped a byte is 128 too large, and alone in a float it is a subnormal's fraction.
template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales&, int first, u32 member) {
  const auto word = [&](int index) {
    const u32* eight = codes + index / 4 * 2;
    u32 bytes = select_bytes(eight[0], eight[1], 0x0100 + 0x0202 * (index % 4 + member));
    asm("lop3.b32 %0, %0, 0x00800080, 0x00FF00FF, 0x28;" : "+r"(bytes));  // (a ^ b) & c
    return BF16 ? pair_fma(bytes, 0x7F007F00u, 0xC000C000u)   // 2¹²⁷, −2
                : pair_fma(bytes, 0x78007800u, 0xB400B400u);  // 2¹⁵, −¼
  };
  return {word(first), word(first + APART)};
}

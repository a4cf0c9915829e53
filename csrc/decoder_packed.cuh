// Packed integers as int8. A code is q + OFFSET. With a GROUP, each that many columns have an fp32
// ratio, which is not negative, and the int8 value is rne(q·ratio).
//
// Up to four bits, a group's few values are worked out once, and byte permutes look them up.
// TERNARY rows hold five base-3 digits a byte, and are spread to two bits each as they are loaded.
#pragma once
#include "codes.cuh"
#include "grids.cuh"

constexpr int SCALE_BYTES = GROUP ? 4 : 0, SCALED = GROUP ? GROUP : 32, SPAN = SCALED;
constexpr float SHORTFALL = 1.f;

#if GROUP
__device__ inline u64 scale_offset_of_row(u32 row) { return u64(row) * (K / GROUP * 4); }
__device__ inline u32 scale_offset_of_column(u32 column) { return column / GROUP * 4; }
#endif

struct Scales {
  float ratio;
  u32 table[2];  // by code; or with four bits, for q = 1 … 8

  __device__ Scales(u32 bits = 0) : ratio(GROUP ? __uint_as_float(bits) : 1.f) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = __fmul_rn(BITS == 4 ? i + 1 : i - OFFSET, ratio);
    values[7] = fminf(values[7], 127.f);
    table[0] = encode_int8(values), table[1] = BITS > 2 ? encode_int8(values + 4) : 0;
  }
};

template <int APART>
__device__ inline u32 decode_word(const u32* codes, const Scales& scales, int index, u32 member) {
  constexpr u32 MASK = (1 << BITS) - 1, TWO = (1 << 2 * BITS) - 1;
  const u32 four = codes_of<APART>(codes, index, member);
  const auto [low, high] = scales.table;
  if constexpr (BITS == 8) {
    return OFFSET ? __vsub4(four, OFFSET * 0x01010101u) : four;
  } else if constexpr (BITS < 4) {
    const u32 twos = (four & TWO) | (four << (8 - 2 * BITS) & TWO << 8);
    return select_bytes(low, high, (twos & MASK * 0x0101) | (twos << (4 - BITS) & MASK * 0x1010));
  } else if constexpr (BITS == 4) {
    // A table gives zero for a code whose top bit is set. Starting from 128, no byte borrows.
    const u32 below =
        select_bytes(__byte_perm(low, high, 0x3456), __byte_perm(low, 0, 0x4012), four);
    // The factor is 1, unknown to the compiler: a multiply takes another pipe than the permutes.
    const u32 lifted = 0x80808080u - below * blockDim.z;
    return lifted ^ 0x80808080u | select_bytes(low, high, four ^ 0x8888);
  } else {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A code planted in the fraction of a power of two reads as a number, with no conversion.
      const int place = i % 2 * BITS;
      const u32 planted = masked_or(four >> i / 2 * 2 * BITS, MASK << place, 150 - place << 23);
      values[i] =
          __fmul_rn(__uint_as_float(planted) - float((1 << 23 - place) + OFFSET), scales.ratio);
    }
    return encode_int8(values);
  }
}

template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales& scales, int first, u32 member) {
  return {decode_word<APART>(codes, scales, first, member),
          decode_word<APART>(codes, scales, first + APART, member)};
}

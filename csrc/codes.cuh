// What all the decoders share. A row of weights is a stream of BITS-wide codes, low bit first, and
// a decoder turns it into "words" as tensor cores read them: two 16-bit floats, or four int8.
//
// Defined by the host: K, BITS, GROUP (the columns that share a scale, or 0), BF16, and INTEGER
// (the words hold int8).
//
// A decoder provides:
// - `decode<APART>(codes, scales, first, member)`: words first + member and first + member + APART
//   of the 32 columns that `codes` starts with. A thread that owns them all takes APART = 1 and
//   member = 0. Where a quad shares them, APART = 4, as an mma's fragments lie.
// - `Scales`, made from SCALE_BYTES bytes, for SCALED columns. Those bytes are at the sum of
//   `scale_offset_of_row` and `scale_offset_of_column`. An aligned word serves SPAN columns.
// - SHORTFALL, by which a sum must be multiplied. That saves a multiply for each word.
#pragma once
#include "types.cuh"

constexpr int OPERAND_BYTES = INTEGER ? 1 : 2, WORD_COLUMNS = 4 / OPERAND_BYTES;

// Unlike `__byte_perm`, a selector's top bit counts: the byte then holds copies of its sign.
__device__ inline u32 select_bytes(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// COUNT codes of word `first + member`, from its `column` on, at bit LIFT. Other bits hold
// anything. All but `member`, which is below APART, are constants, so `codes` stays in registers.
template <int APART, int COUNT = WORD_COLUMNS, int LIFT = 0>
__device__ inline u32 codes_of(const u32* codes, int first, u32 member, int column = 0) {
  const int bit = (first * WORD_COLUMNS + column) * BITS;
  const int reach = bit % 32 + ((APART - 1) * WORD_COLUMNS + COUNT) * BITS;
  const u32 start = bit % 32 + member * WORD_COLUMNS * BITS;
  codes += bit / 32;
  if (APART == 1 && reach <= 32)
    return start < LIFT ? codes[0] << (LIFT - start) : codes[0] >> (start - LIFT);
  if (APART == 1 || reach <= 32) return __funnelshift_r(codes[0], codes[reach > 32], start - LIFT);
  u32 low = codes[0], high = codes[1], shift = start;
#pragma unroll
  for (int i = 1; 32 * (i + 1) < reach; ++i)
    if (start >= 32 * i) low = codes[i], high = codes[i + 1], shift = start - 32 * i;
  return u32((u64(high) << 32 | low) >> shift) << LIFT;
}

// Packed integer weights as int8, in runs of 16.
//
// Defined by the host: K, BITS, OFFSET, TERNARY and GROUP. A row is an LSB-first stream of
// q + OFFSET or, if TERNARY, five base-3 digits a byte. With a GROUP above 0, each that many
// columns have an fp32 ratio, and the int8 value is rne(q·ratio). An odd BITS needs K a multiple
// of 32, so that rows are whole words.
#pragma once
#include "grids.cuh"

constexpr u32 RUNS = K / 16;  // in a row
constexpr int ROW_BYTES = TERNARY ? (K + 4) / 5 : K * BITS / 8;
constexpr int WORDS = TERNARY ? 4 : (BITS + 1) / 2;

// Five base-3 digits, spread to two bits each.
struct SpreadDigits {
  u16 of[256] = {};

  __device__ constexpr SpreadDigits() {
    for (int byte = 0; byte < 256; ++byte)
      for (int place = 0, rest = byte; place < 5; ++place, rest /= 3)
        of[byte] |= rest % 3 << 2 * place;
  }
};
__device__ const SpreadDigits SPREAD_DIGITS;

struct Packed {
  const u8* codes;
  const float* ratios;
};

struct Run {
  alignas(16) u32 words[WORDS];
  float ratio;

  __device__ void load(const Packed& packed, u64 row, u32 run) {
    const u8* from = packed.codes + row * ROW_BYTES + (TERNARY ? run * 16 / 5 : run * BITS / 2 * 4);
    if constexpr (TERNARY) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] = from[i];
    } else if constexpr (BITS == 8) {
      *reinterpret_cast<uint4*>(words) = *reinterpret_cast<const uint4*>(from);
    } else if constexpr (BITS == 4) {
      *reinterpret_cast<uint2*>(words) = *reinterpret_cast<const uint2*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] = reinterpret_cast<const u32*>(from)[i];
    }
#if GROUP
    ratio = packed.ratios[row * (K / GROUP) + run / (GROUP / 16)];
#endif
  }

  __device__ uint4 decode(u32 run) const {
    if constexpr (BITS == 8) {
      const auto centred = [&](int i) {
        return OFFSET ? __vsub4(words[i], OFFSET * 0x01010101u) : words[i];
      };
      return {centred(0), centred(1), centred(2), centred(3)};
    }
    u32 stream[WORDS + 1] = {};
    align(stream, run);
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      // A code planted in the fraction of a power of two reads as a number, with no conversion.
      const int first = i * BITS / 16 * 16, place = i * BITS - first;
      const u32 bits = __funnelshift_r(stream[first / 32], stream[first / 32 + 1], first % 32);
      const float planted =
          __uint_as_float(masked_or(bits, (1 << BITS) - 1 << place, 150 - place << 23));
      values[i] = planted - float((1 << 23 - place) + OFFSET);
      if (GROUP) values[i] = __fmul_rn(values[i], ratio);
    }
    return {encode_int8(values), encode_int8(values + 4), encode_int8(values + 8),
            encode_int8(values + 12)};
  }

 private:
  // The run's codes, from bit 0 on.
  __device__ void align(u32 (&stream)[WORDS + 1], u32 run) const {
    if constexpr (TERNARY) {
      u64 digits = 0;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) digits |= u64(SPREAD_DIGITS.of[words[i]]) << 10 * i;
      stream[0] = digits >> run % 5 * 2;
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        stream[i] =
            __funnelshift_r(words[i], i + 1 < WORDS ? words[i + 1] : 0, run * BITS % 2 * 16);
    }
  }
};

// A row of an integer weight as int8: its packed codes spread to a byte each, and then folded onto
// int8 by their group's ratio. A packed row has a multiple of 16 columns, and so has a group.
#pragma once
#include "cpu.h"
#include "int8_cpu_dot.h"

enum Encoding { PLAIN, PACKED, TERNARY };

// To nearest, ties to even, within ±127. Adding 1.5·2²³ leaves the integer in the low bits.
inline int8_t to_code(float value) {
  const float rounded = value + 12582912.f;
  return std::min(std::max(int32_t(load<uint32_t>(&rounded) - 0x4B400000), -127), 127);
}

// The codes of the numbers from −`offset` on, times `ratio`.
inline Bytes table_of(int offset, float ratio) {
#ifdef __AVX2__
  const auto eight = [=](float first) {
    return _mm256_cvtps_epi32((_mm256_setr_ps(0, 1, 2, 3, 8, 9, 10, 11) + first) * ratio);
  };
  const __m256i words = _mm256_packs_epi32(eight(-offset), eight(4 - offset));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  return Bytes(_mm_max_epi8(bytes, _mm_set1_epi8(-127)));
#else
  int8_t table[16];
  for (int i = 0; i < 16; ++i) table[i] = to_code(float(i - offset) * ratio);
  return load<Bytes>(table);
#endif
}

template <int BITS> void spread(const uint8_t* from, int64_t count, uint8_t* __restrict to) {
  if constexpr (8 % BITS == 0) {
    for (int64_t i = 0; i < count * BITS / 8; ++i)
      for (int j = 0; j < 8 / BITS; ++j) to[i * (8 / BITS) + j] = (from[i] >> j * BITS) % (1 << BITS);
  } else {  // eight codes in a word are pulled apart in halves, in quarters, and in eighths
    constexpr uint64_t FOUR = (1ull << 4 * BITS) - 1, TWO = ((1ull << 2 * BITS) - 1) * 0x100000001;
    constexpr uint64_t ONE = ((1ull << BITS) - 1) * 0x1000100010001;
    for (int64_t i = 0; i < count / 8; ++i) {
      uint64_t word = 0;  // little-endian, as is every machine that torch is built for
      if (i * BITS + 8 <= count * BITS / 8) memcpy(&word, from + i * BITS, 8);
      else memcpy(&word, from + i * BITS, BITS);
      word = (word & FOUR) | (word >> 4 * BITS & FOUR) << 32;
      word = (word & TWO) | (word >> 2 * BITS & TWO) << 16;
      word = (word & ONE) | (word >> BITS & ONE) << 8;
      memcpy(to + 8 * i, &word, 8);
    }
  }
}

// The five base-3 digits of each byte.
constexpr struct Digits {
  uint8_t of[256][8] = {};

  constexpr Digits() {
    for (int byte = 0; byte < 256; ++byte)
      for (int place = 0, rest = byte; place < 5; ++place, rest /= 3) of[byte][place] = rest % 3;
  }
} DIGITS;

inline void spread_trits(const uint8_t* from, int64_t count, uint8_t* to) {
  int64_t done = 0;
  for (; done + 8 <= count; done += 5) memcpy(to + done, DIGITS.of[*from++], 8);
  for (; done < count; done += 5)
    memcpy(to + done, DIGITS.of[*from++], std::min<int64_t>(5, count - done));
}

struct Weight {
  const uint8_t* codes;
  const float* ratios;  // or null
  int64_t n, k, encoding, bits, groups;

  int64_t row_bytes() const { return encoding == TERNARY ? ceil_div(k, 5) : k * bits / 8; }

  void unpack(int64_t row, int8_t* to) const {
    constexpr decltype(&spread<2>) BY_WIDTH[] = {spread<2>, spread<3>, spread<4>, spread<5>,
                                                 spread<6>, spread<7>, spread<8>};
    const uint8_t* from = codes + row * row_bytes();
    uint8_t* bytes = reinterpret_cast<uint8_t*>(to);
    const int64_t count = ratios ? groups : 1, size = k / count;
    const int width = bits, offset = encoding == PLAIN ? 0 : (1 << (width - 1)) - 1;
    const float* own = ratios ? ratios + row * groups : nullptr;
    if (width == 4 && size % NIBBLES == 0) {  // in one pass
      for (int64_t group = 0; group < count; ++group) {
        const Bytes table = table_of(offset, own ? own[group] : 1.f);
        for (int64_t i = 0; i < size; i += NIBBLES, from += NIBBLES / 2, bytes += NIBBLES) {
          __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + 4096));
          look_up_nibbles(table, from, bytes);
        }
      }
      return;
    }
    (encoding == TERNARY ? spread_trits : BY_WIDTH[width - 2])(from, k, bytes);
    for (int64_t group = 0; offset && group < count; ++group, bytes += size) {
      const float ratio = own ? own[group] : 1.f;
      if (!own) {
        for (int64_t i = 0; i < size; ++i) bytes[i] -= offset;
      } else if (width <= 4) {
        const Bytes table = table_of(offset, ratio);
        for (int64_t i = 0; i < size; i += 16) {
          const Bytes folded = look_up(table, load<Bytes>(bytes + i));
          memcpy(bytes + i, &folded, 16);
        }
      } else {
        for (int64_t i = 0; i < size; ++i) bytes[i] = to_code(float(bytes[i] - offset) * ratio);
      }
    }
  }
};

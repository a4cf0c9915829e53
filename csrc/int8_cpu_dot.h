// Exact products of int8 weights and tokens, STEP columns at a time, in the instruction set that the
// file is compiled for. A tile of ROWS weight rows by TOKENS tokens fills the registers with sums.
//
// `dot` adds OFFSET to each weight, so a token's sum times OFFSET has to be taken off again. Sums
// may wrap on the way, and are right whenever the result fits 32 bits.
#pragma once
#include <cstdint>
#include <cstring>

constexpr int ROWS = 4;
using Totals = uint32_t __attribute__((vector_size(16)));  // one for each row
using Bytes = uint8_t __attribute__((vector_size(16)));

template <class Value> inline Value load(const void* from) {
  Value value;
  memcpy(&value, from, sizeof value);
  return value;
}

#if defined(__AVX2__)
#include <immintrin.h>

inline Bytes look_up(Bytes table, Bytes at) {
  return Bytes(_mm_shuffle_epi8(__m128i(table), __m128i(at)));
}

#if defined(__AVX512VNNI__)

constexpr int STEP = 64, TOKENS = 6, NIBBLES = 64;
constexpr int OFFSET = 128;  // the instruction wants one operand unsigned
using Token = int8_t;
using Sums = long long __attribute__((vector_size(64)));  // __m512i may alias, and stays in memory
using Operand = Sums;

inline Operand weights_at(const int8_t* from) { return load<Operand>(from) ^ _mm512_set1_epi8(-128); }

// Around the intrinsic, GCC copies each of the sums.
inline Sums dot(Sums sums, Operand weights, Operand tokens) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(tokens));
  return sums;
}

// NIBBLES of them, the low one first, looked up in a table.
inline void look_up_nibbles(Bytes table, const uint8_t* from, uint8_t* to) {
  const __m512i pairs = _mm512_cvtepu8_epi16(load<__m256i>(from));
  const __m512i at = (pairs | _mm512_slli_epi16(pairs, 4)) & _mm512_set1_epi8(15);
  _mm512_storeu_si512(to, _mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), at));
}

inline __m256i narrowed(Sums sums) {
  return _mm256_add_epi32(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1));
}

#else

// Both sides are widened to 16 bits. vpmaddubsw would saturate, and avoiding that costs as much.
constexpr int STEP = 16, TOKENS = 2, NIBBLES = 32, OFFSET = 0;
using Token = int16_t;
using Sums = long long __attribute__((vector_size(32)));
using Operand = Sums;

inline Operand weights_at(const int8_t* from) { return _mm256_cvtepi8_epi16(load<__m128i>(from)); }

inline Sums dot(Sums sums, Operand weights, Operand tokens) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(weights, tokens)));
  return sums;
}

inline void look_up_nibbles(Bytes table, const uint8_t* from, uint8_t* to) {
  const __m256i pairs = _mm256_cvtepu8_epi16(load<__m128i>(from));
  const __m256i at = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
  const __m256i found = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), at);
  memcpy(to, &found, sizeof found);
}

inline __m256i narrowed(Sums sums) { return sums; }

#endif

inline Totals totals(Sums a, Sums b, Sums c, Sums d) {
  const __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32(narrowed(a), narrowed(b)),
                                           _mm256_hadd_epi32(narrowed(c), narrowed(d)));
  return Totals(_mm256_castsi256_si128(halves)) + Totals(_mm256_extracti128_si256(halves, 1));
}

#elif defined(__aarch64__)
#include <arm_neon.h>

constexpr int STEP = 16, TOKENS = 5, OFFSET = 0;
using Token = int8_t;
using Sums = int32x4_t;
using Operand = int8x16_t;

inline Bytes look_up(Bytes table, Bytes at) {
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(at)));
}

inline Operand weights_at(const int8_t* from) { return vld1q_s8(from); }

inline Sums dot(Sums sums, Operand weights, Operand tokens) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sums, weights, tokens);
#else  // one product fits 16 bits, and two might not
  sums = vpadalq_s16(sums, vmull_s8(vget_low_s8(weights), vget_low_s8(tokens)));
  return vpadalq_s16(sums, vmull_high_s8(weights, tokens));
#endif
}

inline Totals totals(Sums a, Sums b, Sums c, Sums d) {
  return Totals(vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)));
}

#else

constexpr int STEP = 64, TOKENS = 1, OFFSET = 0;
using Token = int16_t;
using Sums = uint32_t;
struct Operand {
  int16_t values[STEP];
};

inline Bytes look_up(Bytes table, Bytes at) {
  for (int i = 0; i < 16; ++i) at[i] = table[at[i]];
  return at;
}

inline Operand weights_at(const int8_t* from) {
  Operand widened;
  for (int i = 0; i < STEP; ++i) widened.values[i] = from[i];
  return widened;
}

inline Sums dot(Sums sums, const Operand& weights, const Operand& tokens) {
  int32_t sum = 0;
  for (int i = 0; i < STEP; ++i) sum += weights.values[i] * tokens.values[i];
  return sums + sum;
}

inline Totals totals(Sums a, Sums b, Sums c, Sums d) { return Totals{a, b, c, d}; }

#endif

#ifndef __AVX2__
constexpr int NIBBLES = 16;

inline void look_up_nibbles(Bytes table, const uint8_t* from, uint8_t* to) {
  using Pairs = uint16_t __attribute__((vector_size(16)));
  using Half = uint8_t __attribute__((vector_size(8)));
  const Pairs pairs = __builtin_convertvector(load<Half>(from), Pairs);
  const Bytes found = look_up(table, Bytes(pairs | pairs << 4) & 15);
  memcpy(to, &found, sizeof found);
}
#endif

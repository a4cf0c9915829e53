// Turning a "run" of 32 packed indices into their fp32 centroids, exactly, in the instruction set
// that the file is compiled for. A decoder may read OVERREAD bytes beyond its run.
#pragma once
#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int RUN = 32, RUN_VECTORS = RUN / LANES, OVERREAD = 16;

using Vector = float __attribute__((vector_size(4 * LANES)));
using Run = Vector[RUN_VECTORS];

// Where a decoder leaves each of a vector's columns.
template <int BITS> constexpr int lane_of(int column) {
  return LANES == 8 && BITS == 4 ? column % 2 * 4 + column / 2 : column;
}

// A run of signed bytes as they are.
inline void widen(const uint8_t* from, Run& run) {
  for (int i = 0; i < RUN_VECTORS; ++i, from += LANES) {
#if defined(__AVX512BW__)
    run[i] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)));
#elif defined(__AVX2__)
    run[i] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
    for (int lane = 0; lane < LANES; ++lane) run[i][lane] = int8_t(from[lane]);
#endif
  }
}

#if defined(__AVX512BW__)

// Each lane picks the two bytes around its index and shifts it down. Up to 64 centroids lie in
// registers, where a permutation looks them up.
template <int BITS> class Decoder {
  const float* centroids;
  __m512i picks, shifts;
  __m512 tables[4];

 public:
  explicit Decoder(const float* centroids) : centroids(centroids) {
    int32_t pick[16], shift[16];
    float repeated[64];  // so that the bits above an index do not matter
    for (int i = 0; i < 16; ++i) pick[i] = i * BITS / 8 * 0x101 + 0x100, shift[i] = i * BITS % 8;
    for (int i = 0; i < 64; ++i) repeated[i] = centroids[i % (1 << BITS)];
    picks = _mm512_loadu_si512(pick), shifts = _mm512_loadu_si512(shift);
    for (int i = 0; i < 4; ++i) tables[i] = _mm512_loadu_ps(repeated + 16 * i);
  }

  void operator()(const uint8_t* from, Run& run) const {
    for (int i = 0; i < RUN_VECTORS; ++i) {
      const auto bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * BITS * i));
      run[i] = look_up(
          _mm512_srlv_epi32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytes), picks), shifts));
    }
  }

 private:
  __m512 look_up(__m512i indices) const {
    if (BITS <= 4) return _mm512_permutexvar_ps(indices, tables[0]);
    if (BITS > 6)
      return _mm512_i32gather_ps(indices & _mm512_set1_epi32((1 << BITS) - 1), centroids, 4);
    const __m512 low = _mm512_permutex2var_ps(tables[0], indices, tables[1]);
    if (BITS == 5) return low;
    const __mmask16 is_high = _mm512_test_epi32_mask(indices, _mm512_set1_epi32(32));
    return _mm512_mask_blend_ps(is_high, low,
                                _mm512_permutex2var_ps(tables[2], indices, tables[3]));
  }
};

#elif defined(__AVX2__)

// The indices are spread to a byte each. A byte shuffle then looks all 32 up in a table of 16, once
// for each of a float's four bytes; that is several times faster than a gather, up to four tables.
template <int BITS> class Decoder {
  static constexpr int TABLES = BITS <= 4 ? 1 : BITS <= 6 ? 1 << (BITS - 4) : 0;
  const float* centroids;
  __m256i picks[2], lifts[2], planes[4][4];

 public:
  explicit Decoder(const float* centroids) : centroids(centroids) {
    for (int half = 0; half < 2; ++half) {
      uint16_t pick[16], lift[16];
      for (int i = 0; i < 16; ++i) {
        const int bit = (8 * half + i % 8) * BITS;
        pick[i] = bit / 8 * 0x101 + 0x100, lift[i] = 1 << (16 - BITS - bit % 8);
      }
      memcpy(&picks[half], pick, 32), memcpy(&lifts[half], lift, 32);
    }
    for (int table = 0; table < TABLES; ++table)
      for (int byte = 0; byte < 4; ++byte) {
        uint8_t plane[32];
        for (int i = 0; i < 32; ++i)
          plane[i] = reinterpret_cast<const uint8_t*>(centroids +
                                                      (16 * table + i % 16) % (1 << BITS))[byte];
        memcpy(&planes[table][byte], plane, 32);
      }
  }

  void operator()(const uint8_t* from, Run& run) const {
    if (TABLES == 0) {
      uint8_t indices[RUN];
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(indices), spread(from));
      for (int i = 0; i < RUN_VECTORS; ++i) {
        const auto eight = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(indices + 8 * i));
        run[i] = _mm256_i32gather_ps(centroids, _mm256_cvtepu8_epi32(eight), 4);
      }
      return;
    }
    const __m256i indices = dealt(from);
    __m256i bytes[4] = {};
    for (int table = 0; table < TABLES; ++table) {
      // Another table's index gets its top bit set, for which the shuffle gives zero.
      const __m256i own = TABLES == 1 ? indices
          : _mm256_adds_epu8(indices ^ _mm256_set1_epi8(16 * table), _mm256_set1_epi8(0x70));
      for (int byte = 0; byte < 4; ++byte)
        bytes[byte] |= _mm256_shuffle_epi8(planes[table][byte], own);
    }
    for (int half = 0; half < 2; ++half) {
      const auto zip = [&](__m256i a, __m256i b) {
        return half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
      };
      const __m256i low = zip(bytes[0], bytes[1]), high = zip(bytes[2], bytes[3]);
      run[2 * half] = Vector(_mm256_unpacklo_epi16(low, high));
      run[2 * half + 1] = Vector(_mm256_unpackhi_epi16(low, high));
    }
  }

 private:
  // A byte for each index. Multiplying lifts an index to the top of the two bytes around it.
  __m256i spread(const uint8_t* from) const {
    const __m256i packed = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + 2 * BITS),
                                               reinterpret_cast<const __m128i*>(from));
    if (BITS == 8) return packed;
    const auto eight = [&](int half) {
      return _mm256_srli_epi16(
          _mm256_mullo_epi16(_mm256_shuffle_epi8(packed, picks[half]), lifts[half]), 16 - BITS);
    };
    return _mm256_packus_epi16(eight(0), eight(1));
  }

  // The same, dealt in fours to the register's halves, which zipping keeps apart. Nibbles are
  // simply dealt low and high.
  __m256i dealt(const uint8_t* from) const {
    if (BITS != 4)
      return _mm256_permutevar8x32_epi32(spread(from), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    const __m256i packed =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    return _mm256_srlv_epi32(packed, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) &
           _mm256_set1_epi8(15);
  }
};

#else

template <int BITS> class Decoder {
  const float* centroids;

 public:
  explicit Decoder(const float* centroids) : centroids(centroids) {}

  void operator()(const uint8_t* from, Run& run) const {
    for (int octet = 0; octet < RUN / 8; ++octet) {
      uint64_t bits;  // little-endian, as is every machine that torch is built for
      memcpy(&bits, from + octet * BITS, sizeof bits);
      const auto at = [&](int i) { return centroids[(bits >> i * BITS) % (1 << BITS)]; };
      run[2 * octet] = Vector{at(0), at(1), at(2), at(3)};
      run[2 * octet + 1] = Vector{at(4), at(5), at(6), at(7)};
    }
  }
};

#endif

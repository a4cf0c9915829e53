// The host's DECODER, with nothing in place of the scales or the table that it does without; and
// how its codes are loaded. codes.cuh says what a decoder is.
#pragma once
#include "codes.cuh"
#include "streaming.cuh"

#define FROM_NVFP4 1
#define FROM_INT4 2
#define FROM_INT8 3
#define FROM_CODEBOOK 4
#define FROM_PACKED 5
#define FROM_DENSE 6

#if DECODER == FROM_INT8 || DECODER == FROM_CODEBOOK || DECODER == FROM_DENSE
struct Scales {
  __device__ Scales(u32 = 0) {}
};
#endif

#if DECODER == FROM_NVFP4
#include "decoder_nvfp4.cuh"
#elif DECODER == FROM_INT4
#include "decoder_int4.cuh"
#elif DECODER == FROM_INT8
#include "decoder_int8.cuh"
#elif DECODER == FROM_CODEBOOK
#include "decoder_codebook.cuh"
#elif DECODER == FROM_DENSE
#include "decoder_dense.cuh"
#else
#include "decoder_packed.cuh"
#endif

#if DECODER != FROM_NVFP4 && !GROUP
__device__ inline u64 scale_offset_of_row(u32) { return 0; }
__device__ inline u32 scale_offset_of_column(u32) { return 0; }
#endif

#if DECODER != FROM_CODEBOOK
constexpr int TABLE_BYTES = 0;

struct TableWriter {
  __device__ explicit TableWriter(const void*) {}
  __device__ float write() const { return 1.f; }
};
#endif

constexpr int ROW_BYTES = TERNARY ? (K + 4) / 5 : K * BITS / 8;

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

// Word `index` of a TERNARY row, had it two bits a code.
__device__ inline u32 ternary_word(const u8* row, u32 index) {
  u64 digits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) digits |= u64(SPREAD_DIGITS.of[row[index * 16 / 5 + i]]) << 10 * i;
  return digits >> index % 5 * 2;
}

// The WORDS words of a row from word `first`, a multiple of WORDS. Where they take several loads,
// those share sectors, and so go through L1.
template <int WORDS>
__device__ inline void load_codes(u32 (&codes)[WORDS], const u8* row, u32 first) {
  const u32* from = reinterpret_cast<const u32*>(row) + first;
#pragma unroll
  for (int i = 0; i < WORDS; i += TERNARY || WORDS % 2 ? 1 : WORDS == 4 ? 4 : 2)
    if constexpr (TERNARY) {
      codes[i] = ternary_word(row, first + i);
    } else if constexpr (WORDS == 4) {
      const uint4 four = load_once(from);
      codes[0] = four.x, codes[1] = four.y, codes[2] = four.z, codes[3] = four.w;
    } else if constexpr (WORDS % 2 == 0) {
      asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(codes[i]), "=r"(codes[i + 1]) : "l"(from + i));
    } else {
      asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(codes[i]) : "l"(from + i));
    }
}

// For `Scales`.
__device__ inline u32 load_scales(const u8* from) {
  u32 bytes = 0;
  if (SCALE_BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(bytes) : "l"(from));
  if (SCALE_BYTES == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(bytes) : "l"(from));
  return bytes;
}

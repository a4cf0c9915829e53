// A warpgroup's two products in attention.cu: 64 queries by a tile of keys, and their weights by
// that tile's values. Eight rows of ones follow the values, so the weights are summed there too.
#pragma once
#include "wgmma.cuh"

constexpr int TILE = 128;  // keys
// A thread's scores, the words that hold its weights, and its sums without and with the ones'.
constexpr int SCORES = TILE / 2, WORDS = SCORES / (FP8 ? 4 : 2);
constexpr int CHANNELS = D / 2, MIXED = CHANNELS + 4;
constexpr int BOXES = FP8 ? 1 : 2, BOX_BYTES = (D + 8) * 128;  // of a tile of values
constexpr u32 ONES = FP8 ? 0x38383838 : 0x3F803F80;

// As `matrix_in`, for rows of D bytes in the copy engine's swizzle of that width.
__device__ inline u64 head_matrix_in(u32 vector) {
  return D == 128 ? matrix_in(vector) : u64(0x80000000u | 512 / 16) << 32 | vector;
}

__device__ inline void start_scores(int (&scores)[SCORES], u32 queries, u32 keys) {
  open_batch();
#pragma unroll
  for (int i = 0; i < D / 32; ++i)
    wgmma<TILE>(scores, head_matrix_in(queries + 2 * i), head_matrix_in(keys + 2 * i), i);
  close_batch();
}

#if FP8
#define MIX_TYPES "k32.f32.e4m3.e4m3"
#define MIX_OPTIONS "1, 1"
#else
#define MIX_TYPES "k16.f32.bf16.bf16"
#define MIX_OPTIONS "1, 1, 0"
#endif
#define MIX_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MIX_16(i) MIX_4(i), MIX_4(i + 4), MIX_4(i + 8), MIX_4(i + 12)
// The lists of wgmma.cuh start at %3, so the sums do here, and the rest of them follow the list.
#define MIX(columns, list, last, ...)                                                       \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %0, 0;\n"                              \
               "wgmma.mma_async.sync.aligned.m64n" #columns MIX_TYPES " {" list ", " last   \
               ", %1, adds, " MIX_OPTIONS "; }"                                             \
               : "+r"(adds), "+l"(b), "+r"(a[0]), __VA_ARGS__ : "r"(a[1]), "r"(a[2]), "r"(a[3]))

// Starts sums = a·bᵀ, or sums += a·bᵀ, over 32 bytes of keys.
__device__ inline void mix(float (&sums)[MIXED], u32* a, u64 b, u32 adds) {
#if D == 64
  MIX(72, SUMS_64, "%35, %36, %37, %38}, {%2, %39, %40, %41}", MIX_16(0), MIX_16(16), MIX_4(32));
#else
  MIX(136, SUMS_128, "%67, %68, %69, %70}, {%2, %71, %72, %73}", MIX_16(0), MIX_16(16), MIX_16(32),
      MIX_16(48), MIX_4(64));
#endif
}

// FP8's sums keep too few bits to run across tiles, so each tile's start from zero.
__device__ inline void start_mixing(float (&sums)[MIXED], u32 (&weights)[WORDS], u32 values) {
  open_batch();
#pragma unroll
  for (int i = 0; i < WORDS / 4; ++i)
    mix(sums, weights + 4 * i, matrix_in(values + i / 4 * (BOX_BYTES / 16) + i % 4 * 2), i || !FP8);
  close_batch();
}

template <int COUNT>
__device__ inline void settle(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i]) : : "memory");
}

// Indices of centroids, which are looked up in shared memory: two at a time up to four bits. Each
// lane has its own copy of the table, in its own bank. With INTEGER the centroids are int8, and
// else fp32.
#pragma once
#include "codes.cuh"

constexpr int SCALE_BYTES = 0, SCALED = 32, SPAN = 32;
constexpr float SHORTFALL = 1.f;
constexpr int ENTRIES = 1 << BITS, KEY_CODES = BITS <= 4 ? 2 : 1, KEYS = 1 << KEY_CODES * BITS;
constexpr int TABLE_BYTES = KEYS * 128;

// The table comes first in a kernel's dynamic shared memory.
extern __shared__ __align__(1024) uint4 table[][8];

// The first KEYS threads each write one entry. Made early, so that its loads come first.
struct TableWriter {
  u32 low, high;
  u32 exponent = 1 << 23;  // of the largest of this lane's share of the centroids

  __device__ explicit TableWriter(const void* centroids) {
    const auto bits_of = [&](u32 index) -> u32 {
      if (INTEGER) return static_cast<const u8*>(centroids)[index % ENTRIES];
      return static_cast<const u32*>(centroids)[index % ENTRIES];
    };
    low = bits_of(threadIdx.x), high = bits_of(threadIdx.x / ENTRIES);
#pragma unroll
    for (int first = 0; first < ENTRIES; first += 32)
      exponent = max(exponent, bits_of(first + threadIdx.x % 32) & 0x7F800000);
  }

  // Centroids can have any size, which fp16 cannot. It holds them in the unit that this returns.
  __device__ float write() const {
    const float unit = BF16 || INTEGER ? 1.f : __uint_as_float(__reduce_max_sync(~0u, exponent));
    const u32 entry = INTEGER ? low | high << 8
                              : make_pair(__fdividef(__uint_as_float(low), unit),
                                          __fdividef(__uint_as_float(high), unit));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (threadIdx.x < KEYS)
        table[threadIdx.x][(threadIdx.x + i) % 8] = {entry, entry, entry, entry};
    return unit;
  }
};

template <int APART>
__device__ inline uint2 decode(const u32* codes, const Scales&, int first, u32 member) {
  const auto look_up = [&](int index, int column) {
    const u32 placed = codes_of<APART, KEY_CODES, 7>(codes, index, member, column);
    const u32 offset = masked_or(placed, (KEYS - 1) << 7, threadIdx.x % 32 * 4);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(table) + offset);
  };
  const auto word = [&](int index) {
    if (KEY_CODES == WORD_COLUMNS) return look_up(index, 0);
    return __byte_perm(look_up(index, 0), look_up(index, KEY_CODES), 0x5410);
  };
  static_assert(2 * KEY_CODES >= WORD_COLUMNS, "int8 centroids have at most four bits");
  return {word(first), word(first + APART)};
}

// Centroids as tensor cores read them, looked up in shared memory: two at a time up to four bits.
// Each lane has its own copy of the table, in its own bank.
#pragma once
#include "codebook.cuh"

constexpr bool PAIRED = BITS <= 4;
constexpr int KEY_BITS = PAIRED ? 2 * BITS : BITS, KEYS = 1 << KEY_BITS;

struct Table {
  uint4 entries[KEYS][8];

  // For the key in the bits of `placed` from 7 up. A mask makes that an address.
  __device__ u32 operator[](u32 placed) const {
    const u32 offset = masked_or(placed, (KEYS - 1) << 7, threadIdx.x % 32 * 4);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(entries) + offset);
  }
};

// The first KEYS threads each write one entry. Made early, so that its loads come first.
struct TableWriter {
  Centroid low, high;
  u32 exponent = 1 << 23;  // of the largest of this lane's share of the centroids

  __device__ explicit TableWriter(const Centroid* centroids)
      : low(centroids[threadIdx.x % ENTRIES]), high(centroids[threadIdx.x / ENTRIES % ENTRIES]) {
#pragma unroll
    for (int first = 0; first < ENTRIES; first += 32)
      exponent = max(exponent,
                     __float_as_uint(centroids[(first + threadIdx.x % 32) % ENTRIES]) & 0x7F800000);
  }

  // Centroids can have any size, which fp16 cannot. It holds them in the unit that this returns.
  __device__ float write(Table& table) const {
    const float unit =
        SAME<INPUT, float16> ? __uint_as_float(__reduce_max_sync(~0u, exponent)) : 1.f;
    const u32 entry = INTEGER ? __byte_perm(int(low), int(high), 0x40)
                              : make_pair(__fdividef(low, unit), __fdividef(high, unit));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (threadIdx.x < KEYS)
        table.entries[threadIdx.x][(threadIdx.x + i) % 8] = {entry, entry, entry, entry};
    return unit;
  }
};

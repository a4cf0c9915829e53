// Hopper's copy engine, its barriers and its clusters. Shared memory is addressed by offset.
#pragma once
#include "streaming.cuh"

// As `TensorMap` in runtime/kernel.py. Coordinates are a byte within the row, and a row.
struct alignas(64) TensorMap {
  u8 opaque[128];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" : : "l"(this)); }
};

// Completes a phase when all have arrived, and all the bytes that were expected have been copied.
struct Barrier {
  u32 address;

  __device__ void reset(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 : : "r"(address), "r"(bytes) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  // At this barrier's twin in block `rank` of the cluster. Predicated, so as not to split the warp.
  __device__ void arrive_in(u32 rank, bool condition) const {
    asm volatile("{ .reg .pred go; .reg .b32 remote;\n"
                 "setp.ne.u32 go, %2, 0;\n"
                 "@go mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "@go mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 : : "r"(address), "r"(rank), "r"(u32(condition)) : "memory");
  }

  __device__ void wait(u32 parity) const {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }"
                 : : "r"(address), "r"(parity) : "memory");
  }
};

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" : : : "memory");
}

// The same, and what each block has written to its shared memory is then seen by the others.
__device__ inline void publish_to_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" : : : "memory");
}

// The same place in the shared memory of block `rank` of the cluster.
template <class T>
__device__ inline const T* in_block(u32 rank, const T* pointer) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

// The copy engine is many times slower at rows beyond the matrix. So the last tile is moved back to
// end with the matrix, and some outputs are written twice, alike.
__device__ inline int moved_inside(int first, int tile_rows, int rows) {
  return max(min(first, rows - tile_rows), 0);
}

// And boxes are no higher than they need be, as `box_rows` in runtime/kernel.py. The rest of a
// buffer gives sums that go unread.
template <int BLOCKS>
__device__ inline int box_rows(int tile_rows, int rows) {
  return min(BLOCKS == 1 ? rows : (rows + 15) / 16 * 8, tile_rows / BLOCKS);
}

// Copies a box to the same place in each of the cluster's first BLOCKS blocks.
template <int BLOCKS>
__device__ inline void load_box(u32 to, const TensorMap& map, int byte, int row, Barrier barrier) {
#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (BLOCKS == 1) {
    asm volatile(LOAD_BOX " [%0], [%1, {%2, %3}], [%4];"
                 : : "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address) : "memory");
  } else {
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 : : "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address),
                     "h"(u16((1 << BLOCKS) - 1)) : "memory");
  }
}

// A warp sends off a box that it has written. What lies beyond the matrix is dropped.
__device__ inline void store_box(const TensorMap& map, int byte, int row, u32 from) {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  __syncwarp();
  asm volatile("{ .reg .pred go;\n"
               "setp.eq.u32 go, %4, 0;\n"
               "@go cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
               "cp.async.bulk.commit_group; }"
               : : "l"(&map), "r"(byte), "r"(row), "r"(from), "r"(threadIdx.x % 32) : "memory");
}

// Returns when all but the warp's last PENDING boxes have been read, and may be overwritten.
template <int PENDING>
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
  __syncwarp();
}

// Four 8×8 tiles of accumulator pairs. Each lane gives the address of one row of 16 bytes.
__device__ inline void store_tiles(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

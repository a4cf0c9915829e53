// How weight_only_tiled.cu divides its work, and its shared memory.
//
// Defined by the host: TOKENS, TEAM_WARPS, REPEATS, TEAMS, SPLIT, SHARE, CHUNK, RING, SLICES,
// STAGE_COLUMNS, STAGES and ROOM (in bytes). `Tiling` in ops/decoding/tiling.py describes them.
#pragma once
#include "hopper.cuh"
#include "weight_only_chain.cuh"

constexpr int MULTIPLIERS = TEAMS * TEAM_WARPS, TEAM_THREADS = 32 * TEAM_WARPS;
constexpr int PARTS = TEAMS * SPLIT, CLUSTER = SPLIT * SHARE;  // of K; in blocks
constexpr int WARP_ROWS = 16 * REPEATS, WARP_OUTPUTS = WARP_ROWS / (1 + GATED);
constexpr int OUTPUTS = TEAM_WARPS * WARP_OUTPUTS;
constexpr int ACROSS = (N + OUTPUTS * SHARE - 1) / (OUTPUTS * SHARE) * SHARE;  // tiles
constexpr int TURNS = (K + CHUNK * PARTS - 1) / (CHUNK * PARTS);
constexpr bool RAGGED = K % (CHUNK * PARTS);

// The columns of a "batch" of mmas. Each takes a slice of 32 bytes of x.
constexpr int BATCH = 32 * SLICES / OPERAND_BYTES;
// A stage of x is boxes of 128 bytes a token, in the copy engine's swizzle.
constexpr int BOX_BYTES = 128 * TOKENS, BOXES = STAGE_COLUMNS * OPERAND_BYTES / 128;
constexpr int CHUNK_BYTES = CHUNK * BITS / 8, SCALE_WORDS = SCALE_BYTES ? CHUNK / SPAN : 1;

constexpr int PITCH = CHUNK_BYTES / 16 | 1;  // odd, against bank conflicts

// A chunk of a warp's rows.
struct Slot {
  uint4 codes[WARP_ROWS][PITCH];
  u32 scales[WARP_ROWS][SCALE_WORDS];
};

// A thread's sums in a 16×8 tile: of rows quad and quad + 8, for tokens 2·member and 2·member + 1.
struct alignas(16) Four {
  Sum of[4];
};

struct Shared {
  union {
    struct {
      u8 tokens[TEAMS][STAGES][BOXES * BOX_BYTES];
      Slot rings[MULTIPLIERS][RING];
    };
    Four traded[PARTS > 1 ? TEAMS : 1][PARTS > 1 ? TOKENS / 8 : 1][REPEATS][TEAM_THREADS];
  };
  u64 barriers[TEAMS][STAGES][2];
};
constexpr int SHARED_AT = (TABLE_BYTES + 1023) / 1024 * 1024;
static_assert(SHARED_AT + sizeof(Shared) <= ROOM, "the host has miscounted");

extern __shared__ __align__(1024) u8 memory[];
__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(memory + SHARED_AT); }
__device__ inline u32 offset_of(const void* place) {
  return shared_address(place) - shared_address(memory);
}

// The compiler would rather work out an address again in each turn than keep it in a register.
__device__ inline u32 kept(u32 address) {
  asm volatile("" : "+r"(address));
  return address;
}
__device__ inline const u8* kept(const u8* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A block's tiles, outputs first. Those of a cluster have the same tokens.
struct Tile {
  u32 index = blockIdx.x / SPLIT;

  __device__ u32 first_output() const { return index % ACROSS * OUTPUTS; }

#if ROUTING
  const Routing& routing;
  Group group = routing[index / ACROSS];

  __device__ explicit Tile(const Operands& operands) : routing(operands.routing) {}
  __device__ int first_token(int) const { return group.first_token; }

  __device__ bool advance(int) {
    if (PARTS > 1) return false;
    index += gridDim.x, group = routing[index / ACROSS];
    return !group.is_empty();
  }
#else
  __device__ explicit Tile(const Operands&) {}
  __device__ int first_token(int m) const {
    return moved_inside(index / ACROSS * TOKENS, TOKENS, m);
  }

  __device__ bool advance(int m) {
    index += gridDim.x;
    return PARTS == 1 && index / ACROSS * TOKENS < m;
  }
#endif
};

// The chunk of K that a team takes in a turn. Beyond the matrix, x is zeros.
__device__ inline u32 chunk_in(u32 turn, u32 team) {
  return (blockIdx.x % SPLIT * TURNS + turn) * TEAMS + team;
}

// Which of a warp's outputs is in its `row`. Transposed, this order gives a thread neighbours.
__device__ inline u32 output_in(u32 row) {
  return GATED ? row / 16 * 8 + row % 8
               : row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
}

// Barrier 0 is `__syncthreads`.
template <int THREADS>
__device__ inline void sync_threads(u32 barrier) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "n"(THREADS) : "memory");
}

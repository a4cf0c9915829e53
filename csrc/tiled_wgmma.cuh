// The tokens of weight_only_tiled.cu on Hopper. For each team, one thread of a further warpgroup
// keeps the copy engine filling a ring of stages, and wgmma reads them there. Blocks that SHARE
// their tokens each fetch half, for both.
//
// The host also defines SUMS, as SUM(5), SUM(6) … SUM(TOKENS/2 + 4).
#pragma once
#include "tiled.cuh"
#include "wgmma.cuh"

constexpr int THREADS = 32 * MULTIPLIERS + 128;
// Of a multiplier. Threads start with equal shares of 64K, and the fetchers give up all but 32.
constexpr int REGISTERS = (65536 / THREADS / 8 * 8 * THREADS - 128 * 32) / (THREADS - 128) / 8 * 8;
static_assert(REPEATS == 1 && TEAM_WARPS % 4 == 0 && TEAMS <= 4 && (SPLIT == 1 || SHARE == 1));
static_assert(REGISTERS < 256 && SHARE <= 2);

struct TiledArguments {
  TensorMap x;
  Operands operands;
};

#define SPELL(...) #__VA_ARGS__
#define SPELLED(...) SPELL(__VA_ARGS__)
#if INTEGER
#define SLICE_TYPES "k32.s32.s8.s8"
#define SLICE_OPTIONS "1"
#define SUM_BINDING "+r"
#else
#define SLICE_TYPES "k16.f32." HALF "." HALF
#define SLICE_OPTIONS "1, 1, 1, 0"
#define SUM_BINDING "+f"
#endif

// Starts sums += a·bᵀ.
__device__ inline void wgmma(Sum (&sums)[TOKENS / 2], u32 (&a)[4], u64 b) {
#define SUM(i) %i
  asm volatile("wgmma.mma_async.sync.aligned.m64n" SPELLED(TOKENS) SLICE_TYPES
               " {" SPELLED(SUMS) "}, {%0, %1, %2, %3}, %4, " SLICE_OPTIONS ";"
#undef SUM
#define SUM(i) SUM_BINDING(sums[i - 5])
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), SUMS);
}

// A place in a team's ring.
struct Stage {
  u32 buffers, barriers;  // the first stage's; the buffer's in units of 16 bytes
  u32 index = 0, parity = 0;

  __device__ explicit Stage(u32 team, u32 index = 0)
      : buffers(kept(shared_address(shared().tokens[team]) % (1 << 18) / 16)),
        barriers(kept(shared_address(shared().barriers[team]))),
        index(index) {}

  __device__ u64 matrix(int byte) const {
    return matrix_in(buffers + index * (BOXES * BOX_BYTES / 16) + byte / 16);
  }
  __device__ Barrier full() const { return {barriers + 16 * index}; }
  __device__ Barrier empty() const { return {full().address + 8}; }

  __device__ void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

__device__ inline void fetch_tokens(const TiledArguments& arguments, u32 team) {
  const int m = arguments.operands.weights[0].m, rows = box_rows<SHARE>(TOKENS, m);
  const int part = blockIdx.x % SHARE * rows;
  Stage stage{team};
  Tile tile(arguments.operands);
  await_previous_kernel();
  if (CHAINED) release_next_kernel();
  do {
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn)
#pragma unroll 1
      for (int column = 0; column < CHUNK; column += STAGE_COLUMNS, stage.advance()) {
        const int byte = (chunk_in(turn, team) * CHUNK + column) * OPERAND_BYTES;
        stage.empty().wait(stage.parity ^ 1);
        stage.full().arrive_expecting(BOXES * SHARE * 128 * rows);
#pragma unroll
        for (int box = 0; box < BOXES; ++box)
          load_box<SHARE>(
              shared_address(shared().tokens[team][stage.index]) + box * BOX_BYTES + 128 * part,
              arguments.x, byte + 128 * box, tile.first_token(m) + part, stage.full());
      }
  } while (tile.advance(m));
}

// A multiplying warp's side of the ring. One batch runs while the warp decodes the next.
struct Tokens {
  Stage stage;
  Barrier last_read = {};

  __device__ Tokens(const Arguments&, u32 team) : stage{team} {}
  __device__ void ask_for(const Tile&, u32, u32) const {}
  __device__ void sync() const { __syncwarp(); }

  __device__ void release(bool condition) const {
    const u32 lane = threadIdx.x % 32;
    if (SHARE > 1) last_read.arrive_in(lane, condition && lane < SHARE);
    if (SHARE == 1 && condition && lane == 0) last_read.arrive();
  }

  __device__ void multiply(Sum (&sums)[1][TOKENS / 2], u32 (&weights)[1][SLICES][4], u32 turn, u32,
                           int batch) {
    const int column = batch * BATCH % STAGE_COLUMNS;
    if (column == 0) stage.full().wait(stage.parity);
    open_batch();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const int byte = column * OPERAND_BYTES + 32 * slice;
      wgmma(sums[0], weights[0][slice], stage.matrix(byte / 128 * BOX_BYTES + byte % 128));
    }
    close_batch();
    await_batches<1>();
    if (column == 0) release(turn || batch);
    if (column + BATCH == STAGE_COLUMNS) last_read = stage.empty(), stage.advance();
  }

  __device__ void finish(Sum (&sums)[1][TOKENS / 2]) const {
    await_batches<0>();
#pragma unroll
    for (Sum& sum : sums[0]) asm volatile("" : SUM_BINDING(sum) : : "memory");  // not read sooner
    release(true);
  }
};

// Whether this warp multiplies. The others fetch before they return, and give up their registers.
__device__ inline bool take_role(const TiledArguments& arguments, u32 warp) {
  if (warp == MULTIPLIERS && threadIdx.x % 32 < TEAMS * STAGES) {
    const Stage stage{threadIdx.x % 32 / STAGES, threadIdx.x % 32 % STAGES};
    arguments.x.prefetch();
    stage.full().reset(1), stage.empty().reset(TEAM_WARPS * SHARE);
    publish_barriers();
  }
  __syncthreads();
  if (SHARE > 1) sync_cluster();
  if (warp < MULTIPLIERS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
    return true;
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
  if (threadIdx.x % 32 == 0 && warp - MULTIPLIERS < TEAMS)
    fetch_tokens(arguments, warp - MULTIPLIERS);
  __syncwarp();
  return false;
}

// A few tokens through tensor cores, with indices going from memory straight into registers.
//
// Weights are the 16-row operand of the mma and tokens the 8-column one. A block serves TOKENS
// tokens (8, 16 or 32) and owns TILES tiles of eight rows, a grain fine enough to load all the
// multiprocessors evenly. Its WARPS warps split K, each keeping DEPTH steps of loads in flight, and
// their sums meet in shared memory in a fixed order. In a step, each thread of a quad takes a "run"
// of 32 columns of one row a tile, which is BITS whole words; so K is a multiple of 32. The order
// of K inside an mma is free, so runs are used as they lie in memory.
#include "codebook_table.cuh"

using Sum = Either<INTEGER, int, float>::Type;

constexpr int THREADS = 32 * WARPS, OUTPUTS = 8 * TILES, GROUPS = TOKENS / 8;
constexpr int RUNS = K / 32;                   // in a row
constexpr int RUN_WORDS = 8 * sizeof(INPUT);  // of either operand
constexpr int STEPS = (RUNS + 4 * WARPS - 1) / (4 * WARPS);
constexpr int STAGES = DEPTH < STEPS ? DEPTH : STEPS;
static_assert(KEYS <= THREADS && 8 * OUTPUTS <= THREADS, "too few threads to fill or to sum");

struct Stage {
  u32 indices[TILES][BITS];
  uint4 x[GROUPS][RUN_WORDS / 4];
};

union Shared {
  Table table;
  Sum partial[WARPS][GROUPS][OUTPUTS][8];
};

// Where a run takes several loads they share sectors, and so go through L1.
__device__ inline void load_run(u32 (&words)[BITS], const u32* from) {
  if constexpr (BITS % 4 == 0) {
#pragma unroll
    for (int i = 0; i < BITS; i += 4) {
      const uint4 four = BITS == 4 ? load_once(from) : load_cached(from + i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  } else if constexpr (BITS % 2 == 0) {
#pragma unroll
    for (int i = 0; i < BITS; i += 2)
      asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(words[i]), "=r"(words[i + 1]) : "l"(from + i));
  } else {
#pragma unroll
    for (int i = 0; i < BITS; ++i)
      asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(words[i]) : "l"(from + i));
  }
}

// The table's entry for key `index` of a run.
__device__ inline u32 look_up(const Table& table, const u32 (&words)[BITS], int index) {
  const int word = index * KEY_BITS / 32, bit = index * KEY_BITS % 32;
  if (bit + KEY_BITS > 32)
    return table[__funnelshift_r(words[word], words[(word + 1) % BITS], bit - 7)];
  return table[bit < 7 ? words[word] << (7 - bit) : words[word] >> (bit - 7)];
}

// Word `index` of a run's weights: two 16-bit floats, or four int8.
__device__ inline u32 weights_word(const Table& table, const u32 (&words)[BITS], int index) {
  if (PAIRED && !INTEGER) return look_up(table, words, index);
  return __byte_perm(look_up(table, words, 2 * index), look_up(table, words, 2 * index + 1),
                     0x5410);
}

__device__ inline void mma(int (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

extern "C" __global__ void __launch_bounds__(THREADS) codebook_mma(const Arguments arguments) {
  __shared__ Shared shared;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int first_run = warp * 4 + member, first_token = blockIdx.y * TOKENS;
  const int tokens = min(TOKENS, arguments.m - first_token);

  const u32* rows[TILES];  // beyond the matrix, any valid one
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u64 row = min(blockIdx.x * OUTPUTS + 8 * tile + quad, N - 1u);
    rows[tile] = arguments.indices + (row * RUNS + first_run) * BITS;
  }
  const INPUT* x = arguments.x + u64(first_token + quad) * K + first_run * 32;

  const auto inside = [&](int step) {
    return RUNS % (4 * WARPS) ? first_run + step * 4 * WARPS < RUNS : step < STEPS;
  };
  const auto load = [&](Stage& stage, int step) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      load_run(stage.indices[tile], rows[tile] + step * 4 * WARPS * BITS);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
      for (int i = 0; i < RUN_WORDS / 4; ++i)
        if (8 * group + quad < tokens)
          stage.x[group][i] =
              load_cached(x + u64(8 * group) * K + step * 128 * WARPS + i * 16 / sizeof(INPUT));
  };

  // The centroids are asked for first, so that the table is filled while the indices travel.
  Stage stages[STAGES] = {};
  await_previous_kernel();
  const TableWriter writer(arguments.centroids);
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (inside(step)) load(stages[step], step);
  const int slot = threadIdx.x / 8 % OUTPUTS, output = blockIdx.x * OUTPUTS + slot;
  const Epilogue epilogue(arguments, min(output, N - 1));
  __syncthreads();  // or ptxas would move the loads below the wait for the centroids
  const float unit = writer.write(shared.table);
  __syncthreads();

  Sum sums[(TILES + 1) / 2][GROUPS][4] = {};
  const auto multiply = [&](const Stage& stage) {
#pragma unroll
    for (int word = 0; word < RUN_WORDS; word += 2)
#pragma unroll
      for (int tile = 0; tile < TILES; tile += 2) {
        u32 a[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (tile + i % 2 < TILES)
            a[i] = weights_word(shared.table, stage.indices[tile + i % 2], word + i / 2);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          const uint4 b = stage.x[group][word / 4];
          mma(sums[tile / 2][group], a[0], a[1], a[2], a[3], word % 4 ? b.z : b.x,
              word % 4 ? b.w : b.y);
        }
      }
  };
#pragma unroll 1  // unrolled, ptxas moves the loads down to their uses
  for (int first = 0; first < STEPS; first += STAGES)
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      const int step = first + i;
      if (step >= STEPS) break;
      multiply(stages[i]);
      if (inside(step + STAGES)) {
        load(stages[i], step + STAGES);
      } else if (RUNS % (4 * WARPS)) {
        stages[i] = {};  // the last step is ragged, and zeros in x add nothing
      }
    }
  __syncthreads();  // the sums take the table's place

  // A thread holds row `quad` of each tile, for tokens 2·member and 2·member + 1 of each group.
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i)
      shared.partial[warp][i / 2][8 * tile + quad][2 * member + i % 2] =
          sums[tile / 2][i / 2][tile % 2 * 2 + i % 2];
  __syncthreads();

  if (output >= N || threadIdx.x >= 8 * OUTPUTS) return;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const int token = first_token + 8 * group + threadIdx.x % 8;
    if (token >= arguments.m) return;
    const float token_scale = INTEGER ? arguments.scales[token] : unit;
    Sum sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; ++from)
      sum += shared.partial[from][group][slot][threadIdx.x % 8];
    arguments.y[u64(token) * N + output] = from_float<OUTPUT>(epilogue(sum, token_scale));
  }
}

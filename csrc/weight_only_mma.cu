// A few tokens through tensor cores, with weights going from memory straight into registers.
//
// Weights are the 16-row operand of mma.m16n8k16 and tokens the 8-column one. A block owns TILES
// tiles of 16 rows; in a gated tile, eight are gate rows and eight their up rows. Its WARPS warps
// split K, each keeping DEPTH steps of loads in flight, and their sums meet in shared memory in a
// fixed order. In a step, each thread of a quad takes one vector of two rows a tile. The order of
// K inside an mma is free, so those vectors are used as they lie in memory.
//
// A block serves TOKENS tokens (2, 4, 8, 16 or 32). Below eight, the spare columns hold further
// octets of the same tokens, so that one load of x feeds several mmas. Each of those has its own
// accumulator, in which only its own columns mean anything.
#include "weight_only.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int TILE_OUTPUTS = GATED ? 8 : 16, OUTPUTS = TILES * TILE_OUTPUTS;
constexpr int SPARE = TOKENS < 8 ? 8 / TOKENS : 1;
constexpr int SPLIT = SPARE < OCTETS ? SPARE : OCTETS;  // octets side by side in the columns
constexpr int COLUMNS = 8 / SPLIT;                      // of each
constexpr int PANELS = (TOKENS + 7) / 8;                // of eight columns
constexpr int STEPS = (VECTORS + 4 * WARPS - 1) / (4 * WARPS);
constexpr int STAGES = DEPTH < STEPS ? DEPTH : STEPS;

struct Stage {
  uint4 codes[TILES][2];
  u32 scales[TILES][2];
  uint4 x[PANELS][OCTETS / SPLIT];
};

// The row of weights behind row `index` of the block's tiles. Beyond the matrix, any valid one.
__device__ inline u32 weight_row(u32 index) {
  const u32 slot = GATED ? index / 16 * 8 + index % 8 : index;
  const u32 output = min(row_in_slot(blockIdx.x * OUTPUTS + slot), N - 1u);
  return GATED && index % 16 >= 8 ? N + output : output;
}

extern "C" __global__ void __launch_bounds__(THREADS) weight_only_mma(const Arguments arguments) {
  const u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const u32 first_vector = warp * 4 + member;
  const int first_token = blockIdx.y * TOKENS;

  const u8 *codes[TILES][2], *scales[TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    const u32 row = weight_row(8 * i + quad);
    codes[i / 2][i % 2] = arguments.codes + u64(row) * ROW_BYTES + first_vector * 16;
    scales[i / 2][i % 2] =
        arguments.block_scales + scale_offset_of_row(row) + scale_offset_of_vector(first_vector);
  }
  const u16* x[PANELS];
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const int token = min(first_token + 8 * panel + int(quad % COLUMNS), arguments.m - 1);
    x[panel] = arguments.x + u64(token) * K + (first_vector * OCTETS + quad / COLUMNS) * 8;
  }

  const auto inside = [&](int step) {
    return VECTORS % (4 * WARPS) ? first_vector + step * 4 * WARPS < VECTORS : step < STEPS;
  };
  const auto load = [&](Stage& stage, int step) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      stage.codes[i / 2][i % 2] = load_once(codes[i / 2][i % 2] + step * 64 * WARPS);
      if (BITS == 4)
        stage.scales[i / 2][i % 2] =
            load_two_bytes(scales[i / 2][i % 2] + step * int(scale_offset_of_vector(4 * WARPS)));
    }
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
      for (int i = 0; i < OCTETS / SPLIT; ++i)
        stage.x[panel][i] = load_cached(x[panel] + (step * 4 * WARPS * OCTETS + i * SPLIT) * 8);
  };

  Stage stages[STAGES] = {};
  await_previous_kernel();
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (inside(step)) load(stages[step], step);
  const int slot = threadIdx.x % OUTPUTS, output = row_in_slot(blockIdx.x * OUTPUTS + slot);
  const Epilogue epilogue(arguments, min(output, N - 1));

  float sums[TILES][PANELS][SPLIT][4] = {};
  const auto multiply = [&](const Stage& stage) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const u32 top_scales = decode_block_scales(stage.scales[tile][0]);
      const u32 bottom_scales = decode_block_scales(stage.scales[tile][1]);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const Octet top = decode(stage.codes[tile][0], top_scales, octet);
        const Octet bottom = decode(stage.codes[tile][1], bottom_scales, octet);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          const Octet b = pair_like_weights(stage.x[panel][octet / SPLIT]);
#pragma unroll
          for (int i = 0; i < 4; i += 2)
            mma(sums[tile][panel][octet % SPLIT], top.pairs[i], bottom.pairs[i], top.pairs[i + 1],
                bottom.pairs[i + 1], b.pairs[i], b.pairs[i + 1]);
        }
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
      } else if (VECTORS % (4 * WARPS)) {
        stages[i] = {};  // the last step is ragged, and zeros add nothing
      }
    }

  // A thread holds columns 2·member and 2·member + 1, of rows quad and quad + 8.
  __shared__ float partial[WARPS][PANELS * COLUMNS][16 * TILES + 4];  // padded against conflicts
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float sum = sums[tile][panel][0][i];
#pragma unroll
        for (int part = 1; part < SPLIT; ++part)
          if (2 * member / COLUMNS == part) sum = sums[tile][panel][part][i];
#pragma unroll
        for (int distance = 2; 2 * distance >= COLUMNS; distance /= 2)
          sum += __shfl_xor_sync(~0u, sum, distance);
        if (2 * member < COLUMNS)
          partial[warp][8 * panel + 2 * member + i % 2][16 * tile + i / 2 * 8 + quad] = sum;
      }
  __syncthreads();

  const int row = slot / TILE_OUTPUTS * 16 + slot % TILE_OUTPUTS;
  const int tokens = output < N ? min(TOKENS, arguments.m - first_token) : 0;
#pragma unroll 1
  for (int token = threadIdx.x / OUTPUTS; token < tokens; token += THREADS / OUTPUTS) {
    float sum = 0.f, up_sum = 0.f;
#pragma unroll
    for (int from = 0; from < WARPS; ++from) {
      sum += partial[from][token][row];
      if (GATED) up_sum += partial[from][token][row + 8];
    }
    arguments.y[u64(first_token + token) * N + output] = epilogue(sum, up_sum);
  }
}

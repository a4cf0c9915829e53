// A few tokens through tensor cores, with weights going straight into registers. K is whole runs.
//
// Weights are the 16-row operand of mma.sync and tokens the 8-column one. A block owns STRIPS
// strips of eight rows, two to an mma; with a gated activation, one of gate rows and one of their
// up rows. Its WARPS warps split K, each keeping DEPTH steps of loads in flight, and their sums
// meet in shared memory in a fixed order. In a step, each thread of a quad takes one run of one row
// a strip. The order of K inside an mma is free, so runs are used as they lie in memory.
//
// A block serves TOKENS tokens (2, 4, 8, 16 or 32). Below eight, the spare columns hold further
// vectors of the same tokens, so that one load of x feeds several mmas. Each of those has its own
// accumulator, in which only its own columns mean anything.
#include "weight_only_chain.cuh"

constexpr int THREADS = 32 * WARPS, TILES = (STRIPS + 1) / 2, OUTPUTS = 8 * STRIPS / (1 + GATED);
constexpr int VECTORS = RUN_WORDS / 4;  // of 16 bytes, in a run of x
constexpr int SPARE = TOKENS < 8 ? 8 / TOKENS : 1;
constexpr int SPLIT = SPARE < VECTORS ? SPARE : VECTORS;  // vectors side by side in the columns
constexpr int COLUMNS = 8 / SPLIT;                        // of each
constexpr int PANELS = (TOKENS + 7) / 8;                  // of eight columns
constexpr int K_WARPS = ROUTING == MIXED ? WARPS / TOP_K : WARPS;  // that share a row of weights
constexpr int FANOUT = ROUTING == EACH ? TOP_K : 1;                // rows of y, for one of x
constexpr int STEP = 4 * K_WARPS, STEPS = (RUNS + STEP - 1) / STEP;  // in runs
constexpr int STAGES = DEPTH < STEPS ? DEPTH : STEPS;
static_assert(TABLE_BYTES / 128 <= THREADS && OUTPUTS <= THREADS, "too few threads");
static_assert(!NORM || (PANELS == 1 && !INTEGER), "the norm takes one panel of floats");

// In the table's place, if there is one. Padded against conflicts; a norm's squares go there.
extern __shared__ __align__(1024) Sum partial[][PANELS * COLUMNS][16 * TILES + 4];

struct Stage {
  u32 codes[STRIPS][RUN_CODES], scales[STRIPS];
  uint4 x[PANELS][VECTORS / SPLIT];
#if NORM
  uint4 gains[VECTORS / SPLIT];
#endif
};

// The row of weights behind row `index` of the block's strips. Beyond the matrix, any valid one.
__device__ inline u32 weight_row(const Place<OUTPUTS>& place, u32 index, u32 expert) {
  const u32 slot = GATED ? index / 16 * 8 + index % 8 : index;
  const u32 output = min(row_in_slot(place.block * OUTPUTS + slot), place.n() - 1u);
  const u32 row = ROW_OF(expert, output);
  return GATED && !PAIRED && index % 16 >= 8 ? UP_ROW + row : row;
}

__device__ inline void multiply(Sum (&sums)[TILES][PANELS][SPLIT][4], const Stage& stage) {
#pragma unroll
  for (int top = 0; top < STRIPS; top += 2) {
    const int bottom = top + 1 < STRIPS ? top + 1 : top;  // whose sums then go unread
    const Scales top_scales(stage.scales[top]), bottom_scales(stage.scales[bottom]);
#pragma unroll
    for (int word = 0; word < RUN_WORDS; word += 2) {
      const uint2 upper = decode<1>(stage.codes[top], top_scales, word, 0);
      const uint2 lower =
          top == bottom ? uint2{} : decode<1>(stage.codes[bottom], bottom_scales, word, 0);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const uint4 x = stage.x[panel][word / 4 / SPLIT];
        mma(sums[top / 2][panel][word / 4 % SPLIT], upper.x, lower.x, upper.y, lower.y,
            word % 4 ? x.z : x.x, word % 4 ? x.w : x.y);
      }
    }
  }
}

// Where kernels overlap, a short one gains by leaving room for the next one's blocks. NVFP4's takes
// just over 64 registers, and is held to 64 in the shapes where that was faster.
constexpr bool IS_HELD = __CUDA_ARCH__ >= 900 && DECODER == FROM_NVFP4 && !CHAINED && !ROUTING &&
                         STAGES == STEPS && (STEPS == 3 ? TOKENS <= 4 : STEPS < 3 && TOKENS == 2);

extern "C" __global__ void __launch_bounds__(THREADS, IS_HELD ? 1024 / THREADS : 0)
    weight_only_mma(const __grid_constant__ Operands operands) {
  const Place<OUTPUTS> place;
  const Arguments& arguments = operands.weights[place.weight];
  const Link link = operands.link;
  const u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const u32 first_run = (ROUTING == MIXED ? warp % K_WARPS : warp) * 4 + member;
#if ROUTING
  if (!BESIDE) await_previous_kernel();
  const u32 index = ROUTING == MIXED ? blockIdx.y * TOP_K + warp / K_WARPS : blockIdx.y;
  const Group group = operands.routing[index];
  if (ROUTING != MIXED && group.is_empty()) return await_previous_kernel();
  const int first_token = group.first_token, end = ROUTING == MIXED ? first_token + 1 : group.end;
  const u32 expert = group.expert;
#else
  const int first_token = blockIdx.y * TOKENS;
  constexpr u32 expert = 0;
#endif

  const u8 *codes[STRIPS], *scales[STRIPS], *x[PANELS];
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) {
    const u32 row = weight_row(place, 8 * strip + quad, expert);
    const Arguments& own = (&arguments)[PAIRED * strip % 2];
    codes[strip] = own.codes + u64(row) * ROW_BYTES + (TERNARY ? 0 : first_run * RUN_CODES * 4);
    scales[strip] =
        own.group_scales + scale_offset_of_row(row) + scale_offset_of_column(first_run * RUN);
  }
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const int token = min(first_token + 8 * panel + int(quad % COLUMNS), END - 1) / FANOUT;
    x[panel] = arguments.x + u64(token) * (K * OPERAND_BYTES) +
               (first_run * VECTORS + quad / COLUMNS) * 16;
  }
  const u8* gains = link.gains + (first_run * VECTORS + quad / COLUMNS) * 16;

  const auto inside = [&](int step) {
    return RUNS % STEP ? first_run + step * STEP < RUNS : step < STEPS;
  };
  const auto load_weights = [&](Stage& stage, int step) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      load_codes(stage.codes[strip], codes[strip],
                 ((TERNARY ? first_run : 0) + step * STEP) * RUN_CODES);
      stage.scales[strip] =
          load_scales(scales[strip] + step * int(scale_offset_of_column(STEP * RUN)));
    }
#if NORM
#pragma unroll
    for (int i = 0; i < VECTORS / SPLIT; ++i)
      stage.gains[i] = load_cached(gains + (step * STEP * VECTORS + i * SPLIT) * 16);
#endif
  };
  const auto load_tokens = [&](Stage& stage, int step) {
    if (TABLE_BYTES && first_token + int(quad) >= END) return;  // it serves one token too
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
      for (int i = 0; i < VECTORS / SPLIT; ++i)
        stage.x[panel][i] = load_cached(x[panel] + (step * STEP * VECTORS + i * SPLIT) * 16);
  };

  // The centroids are asked for first, so that the table is filled while the codes travel.
  Stage stages[STAGES] = {};
  if (!BESIDE) await_previous_kernel();
  const TableWriter writer(arguments.centroids);
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (inside(step)) {
      load_weights(stages[step], step);
      if (!BESIDE) load_tokens(stages[step], step);
    }
  const int slot = threadIdx.x % OUTPUTS, output = row_in_slot(place.block * OUTPUTS + slot);
  const Epilogue epilogue(arguments, ROW_OF(expert, min(output, place.n() - 1)));
  if (TABLE_BYTES) __syncthreads();  // or ptxas would wait for the centroids before those loads
  const float unit = writer.write();
  if (BESIDE) await_previous_kernel();
  if (CHAINED) release_next_kernel();
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (BESIDE && inside(step)) load_tokens(stages[step], step);
  if (TABLE_BYTES) __syncthreads();
  const auto load_residual = [&](int token) {
    const u64 at = u64(min(first_token + token, arguments.m - 1)) * N + min(output, N - 1);
    return load_bits<OUT_TYPE>(link.residual, at);
  };
#if ROUTING == MIXED
  const u32 residual =
      RESIDUAL ? load_bits<OUT_TYPE>(link.residual, u64(blockIdx.y) * N + min(output, N - 1)) : 0;
  const float share = element<SHARE_TYPE>(load_bits<SHARE_TYPE>(operands.routing.shares, index));
  const float pair_scale = INTEGER ? arguments.token_scales[index] : unit;
#else
  u32 residual = RESIDUAL ? load_residual(threadIdx.x / OUTPUTS) : 0;
#endif

  Sum sums[TILES][PANELS][SPLIT][4] = {};
  float squares[4] = {};
#pragma unroll 1  // unrolled, ptxas moves the loads down to their uses
  for (int first = 0; first < STEPS; first += STAGES)
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      const int step = first + i;
      if (step >= STEPS) break;
#if NORM
#pragma unroll
      for (int j = 0; j < VECTORS / SPLIT; ++j)
        stages[i].x[0][j] = gained(stages[i].x[0][j], stages[i].gains[j], squares);
#endif
      multiply(sums, stages[i]);
      if (inside(step + STAGES)) {
        load_weights(stages[i], step + STAGES);
        load_tokens(stages[i], step + STAGES);
      } else if (RUNS % STEP) {
        stages[i] = {};  // the last step is ragged, and zeros in x add nothing
      }
    }
  if (TABLE_BYTES) __syncthreads();

  // A thread holds columns 2·member and 2·member + 1, of rows quad and quad + 8.
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum sum = sums[tile][panel][0][i];
#pragma unroll
        for (int part = 1; part < SPLIT; ++part)
          if (2 * member / COLUMNS == part) sum = sums[tile][panel][part][i];
#pragma unroll
        for (int distance = 2; 2 * distance >= COLUMNS; distance /= 2)
          sum += __shfl_xor_sync(~0u, sum, distance);
        if (2 * member < COLUMNS)
          partial[warp][8 * panel + 2 * member + i % 2][16 * tile + i / 2 * 8 + quad] = sum;
      }
  if (NORM && member == quad / 2)
    partial[warp][quad % COLUMNS][16 * TILES + quad / COLUMNS] = quad % 2 ? squares[1] : squares[0];
  __syncthreads();

#if ROUTING == MIXED
  // Each pair's first warp leaves its results where a second token's sums would be.
  static_assert(32 % OUTPUTS == 0 && !GATED && !NORM, "a warp holds each output's epilogue");
  const auto result = [&](u32 warp) { return reinterpret_cast<float*>(&partial[warp][1][slot]); };
  if (warp % K_WARPS == 0 && threadIdx.x % 32 < OUTPUTS) {
    Sum sum = 0;
#pragma unroll
    for (int from = 0; from < K_WARPS; ++from) sum += partial[warp + from][0][slot];
    *result(warp) = group.is_empty() ? 0.f : share * epilogue(sum, 0, pair_scale);
  }
  __syncthreads();
  if (threadIdx.x >= OUTPUTS || output >= N) return;
  float y = 0;
#pragma unroll
  for (int choice = 0; choice < TOP_K; ++choice) y += *result(choice * K_WARPS);
  store_output(arguments.y, u64(blockIdx.y) * N + output, y + element<OUT_TYPE>(residual));
#else
  const int row = GATED ? slot / 8 * 16 + slot % 8 : slot;
  const bool stores = output < place.n() && threadIdx.x / OUTPUTS < THREADS / OUTPUTS;
  const int tokens = stores ? min(TOKENS, END - first_token) : 0;
#pragma unroll 1
  for (int token = threadIdx.x / OUTPUTS; token < tokens; token += THREADS / OUTPUTS) {
    float token_scale = INTEGER ? arguments.token_scales[(first_token + token) / FANOUT] : unit;
    Sum sum = 0, up_sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; ++from) {
      sum += partial[from][token][row];
      if (GATED) up_sum += partial[from][token][row + 8];
    }
    if (NORM) {
      float square = 0;
#pragma unroll
      for (int i = 0; i < WARPS * SPLIT; ++i)
        square += partial[i / SPLIT][token][16 * TILES + i % SPLIT];
      token_scale *= rsqrtf(square / K + link.eps);
    }
    const u64 at = u64(first_token + token) * place.n() + output;
    const float y = epilogue(sum, up_sum, token_scale);
    store_output(arguments.y, at, RESIDUAL ? y + element<OUT_TYPE>(residual) : y);
    if (RESIDUAL && TOKENS > THREADS / OUTPUTS) residual = load_residual(token + THREADS / OUTPUTS);
  }
#endif
}

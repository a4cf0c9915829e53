// softmax(q·kᵀ)·v on Hopper, from a `Quantized` of ops/attention/reference.py.
//
// A job is 64 queries of one head for each of GROUPS warpgroups, and a block takes its jobs in
// turn. One thread of a further warpgroup keeps the copy engine filling three rings: of queries, of
// tiles of keys, and of tiles of values.
//
// A tile's exponentials take as long as its two products, so they must run side by side. With FP8,
// three groups do that by falling out of step. With bf16 there are registers for only two, so each
// also starts a tile's scores AHEAD of its product with the last values.
#include "attention_softmax.cuh"
#include "hopper.cuh"
#include "types.cuh"

constexpr int WARPS = 4 * GROUPS, ROWS = 64 * GROUPS;  // that multiply
constexpr int REGISTERS = GROUPS == 2 ? 240 : 160, FETCHER_REGISTERS = GROUPS == 2 ? 24 : 32;
constexpr bool AHEAD = GROUPS == 2;
static_assert(GROUPS == 2 || GROUPS == 3);
extern __shared__ __align__(1024) u8 memory[];

struct Arguments {
  TensorMap q, k, v;
  const float* q_scales;
  const float4* k_scales;
  const float* biases;
  const u8* is_biased;
  const float* v_exponents;
  u8* y;  // (B, length, heads, D)
  u32 jobs, heads, served, length, tiles;  // `served` heads share their keys
};

__device__ inline Barrier barrier(u32 index) { return {shared_address(memory) + 8 * index}; }

// COUNT buffers of SIZE bytes from AT, which are known by a running number. Each has two barriers
// in the first KB.
template <int AT, int SIZE, int COUNT, int INDEX>
struct Ring {
  static constexpr int END = AT + COUNT * SIZE;
  static_assert(COUNT <= 8);

  __device__ static Barrier full(u32 n) { return barrier(16 * INDEX + n % COUNT * 2); }
  __device__ static Barrier empty(u32 n) { return {full(n).address + 8}; }
  __device__ static u32 buffer(u32 n) { return shared_address(memory) + AT + n % COUNT * SIZE; }

  __device__ static void reset() {
    for (int n = 0; n < COUNT; ++n) full(n).reset(1), empty(n).reset(WARPS);
  }

  __device__ static void claim(u32 n, u32 bytes) {
    empty(n).wait(n / COUNT % 2 ^ 1);
    full(n).arrive_expecting(bytes);
  }

  // The buffer's address as the tensor cores take it, in units of 16 bytes.
  __device__ static u32 await(u32 n) {
    full(n).wait(n / COUNT % 2);
    return shared_address(memory) % (1 << 18) / 16 + AT / 16 + n % COUNT * (SIZE / 16);
  }

  __device__ static void release(u32 n) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty(n).arrive();
  }
};

using Queries = Ring<2048, ROWS * D, 2, 0>;
using Keys = Ring<Queries::END, TILE * D, STAGES, 1>;
using Values = Ring<Keys::END, BOXES * BOX_BYTES, STAGES, 2>;

// What the fetcher says of a tile before it sends its keys. The second KB holds two pages of notes.
// Every thread reads them, so each arrives at a barrier when it has turned a page. Arriving so for
// every tile would cost 6%.
struct Note {
  float4 k_scales;
  u32 is_biased;
  float v_factor, v_scale;  // from the last tile's units, and to the true ones

  static constexpr int PAGE = 16, HELD = 2 * PAGE;
  __device__ static Note& of(u32 n) { return reinterpret_cast<Note*>(memory + 1024)[n % HELD]; }
  __device__ static Barrier turned() { return barrier(48); }

  __device__ void write(u32 n) const {
    if (n % PAGE == 0) turned().wait(n / PAGE % 2 ^ 1);
    of(n) = *this;
  }

  __device__ static void release_before(u32 n) {
    if (n % PAGE == 0) turned().arrive();
  }
};

// A head's jobs run from its last queries to its first, which is longest first if CAUSAL. And a job
// starts with its last tile, so that the diagonal is done with before its main loop.
struct Job {
  u32 head, row;          // among all the batch's heads, and in that head
  u32 first_tile, tiles;  // among all the heads' tiles

  __device__ Job(const Arguments& arguments, u32 index) {
    const u32 each = (arguments.length - 1) / ROWS + 1;
    head = index / each, row = (each - 1 - index % each) * ROWS;
    first_tile = head / arguments.served * arguments.tiles;
    tiles = CAUSAL ? min(arguments.tiles, (row + ROWS - 1) / TILE + 1) : arguments.tiles;
  }

  // Of a group's first query, among all the padded ones. Beyond its head, it repeats other rows.
  __device__ u32 query(const Arguments& arguments, u32 group) const {
    const u32 padded = (arguments.length + TILE - 1) / TILE * TILE;
    return head * padded + min(row + 64 * group, padded - 64);
  }
};

__device__ inline void fetch(const Arguments& arguments) {
  u32 done = 0, n = 0;  // jobs and tiles
  for (u32 index = blockIdx.x; index < arguments.jobs; index += gridDim.x, ++done) {
    const Job job(arguments, index);
    Queries::claim(done, ROWS * D);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
      load_box<1>(Queries::buffer(done) + group * 64 * D, arguments.q, 0,
                  job.query(arguments, group), Queries::full(done));
    Level magnitude;
#pragma unroll 1
    for (u32 tile = job.first_tile + job.tiles; tile-- > job.first_tile; ++n) {
      const float factor = magnitude.move_to(arguments.v_exponents[tile]);
      const float scale = power_of_two(magnitude.most - magnitude.depth);
      Note{arguments.k_scales[tile], arguments.is_biased[tile], factor, scale}.write(n);
      Keys::claim(n, TILE * D);
      load_box<1>(Keys::buffer(n), arguments.k, 0, tile * TILE, Keys::full(n));
      Values::claim(n, BOXES * D * 128);
#pragma unroll
      for (int box = 0; box < BOXES; ++box)
        load_box<1>(Values::buffer(n) + box * BOX_BYTES, arguments.v, 128 * box, tile * D,
                    Values::full(n));
    }
  }
}

// A warp's 16 queries, through one job. `n` is the number of the job's first tile in the rings.
struct Rows {
  const Arguments& arguments;
  const Job job;
  const u32 warp, queries, n;
  float q_scales[2];
  int scores[SCORES];
  Logits logits;
  u32 weights[WORDS];
  float tile_sums[MIXED];
  Sums sums;

  __device__ u32 first_row() const { return job.row + 16 * warp + threadIdx.x % 32 / 4; }

  __device__ void score(u32 step) {
    start_scores(scores, queries, Keys::await(n + step));
  }

  // With no product PENDING, the last weights have been read, and this also weighs. It does so in
  // each branch, so that scores become floats between the exponentials and not before them.
  template <int PENDING>
  __device__ void take(u32 step) {
    const float k_scale = (&Note::of(n + step).k_scales.x)[threadIdx.x % 4];
    const bool is_biased = Note::of(n + step).is_biased;
    await_batches<PENDING>();
    settle(scores);
    Keys::release(n + step);
    const float scales[2] = {q_scales[0] * k_scale, q_scales[1] * k_scale};
    constexpr bool CUT = CAUSAL && (!PENDING || ROWS > TILE);  // may this be on the diagonal?
    const u32 tile = job.tiles - 1 - step;
    const float* biases = arguments.biases + (job.first_tile + tile) * TILE;
    if (is_biased || (CUT && tile * TILE + TILE > job.row + warp / 4 * 64)) {
      logits.take<CUT>(scores, scales, biases, first_row() - tile * TILE);
      if (!PENDING) weigh();
    } else {
      logits.take(scores, scales);
      if (!PENDING) weigh();
    }
  }

  __device__ void weigh() { logits.weigh(weights); }

  __device__ void mix(u32 step) {
    const u32 values = Values::await(n + step);
    sums.move_to(logits.peaks, Note::of(n + step).v_factor);
    if (!FP8) sums.rescale();
    start_mixing(FP8 ? tile_sums : sums.values, weights, values);
  }

  __device__ void finish(u32 step) {
    await_batches<0>();
    settle(FP8 ? tile_sums : sums.values);
    Values::release(n + step), Note::release_before(n + step);
    if (FP8) sums.add(tile_sums);
  }

  __device__ void attend() {
    const u32 query = job.query(arguments, warp / 4) + warp % 4 * 16 + threadIdx.x % 32 / 4;
    q_scales[0] = arguments.q_scales[query], q_scales[1] = arguments.q_scales[query + 8];
    if (AHEAD) score(0), take<0>(0);
#pragma unroll 1
    for (u32 step = AHEAD; step < job.tiles; ++step) {
      if (AHEAD) score(step), mix(step - 1), take<1>(step), finish(step - 1), weigh();
      else score(step), take<0>(step), mix(step), finish(step);
    }
    if (AHEAD) mix(job.tiles - 1), finish(job.tiles - 1);
  }

  __device__ void store() const {
    const u32 batch = job.head / arguments.heads, head = job.head % arguments.heads;
    const float v_scale = Note::of(n + job.tiles - 1).v_scale;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 token = first_row() + 8 * row;
      if (token >= arguments.length) continue;
      const u64 first = ((u64(batch) * arguments.length + token) * arguments.heads + head) * D;
      float fours[D / 16][4];
      sums.result(row, v_scale, fours);
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        const auto [a, b, c, d] = fours[i];
        u8* to = arguments.y + (first + 16 * i + threadIdx.x % 4 * 4) * BYTES<OUT_TYPE>;
        if (OUT_TYPE == FLOAT32) *reinterpret_cast<float4*>(to) = {a, b, c, d};
        else *reinterpret_cast<uint2*>(to) = {make_pair(a, b), make_pair(c, d)};
      }
    }
  }
};

__device__ inline void multiply(const Arguments& arguments, u32 warp) {
  u32 done = 0, n = 0;
  for (u32 index = blockIdx.x; index < arguments.jobs; index += gridDim.x, ++done) {
    const u32 queries = Queries::await(done) + warp / 4 * (64 * D / 16);
    Rows rows{arguments, {arguments, index}, warp, queries, n};
    rows.attend();
    Queries::release(done);
    rows.store();
    n += rows.job.tiles;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    attention(const __grid_constant__ Arguments arguments) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 32 * WARPS) {
    arguments.q.prefetch(), arguments.k.prefetch(), arguments.v.prefetch();
    Queries::reset(), Keys::reset(), Values::reset(), Note::turned().reset(32 * WARPS);
    publish_barriers();
  }
  if (threadIdx.x < 256) {  // the eight rows of ones under each box, where no copy lands
#pragma unroll
    for (int box = 1; box <= STAGES * BOXES; ++box)
      reinterpret_cast<u32*>(memory + Keys::END + box * BOX_BYTES - 1024)[threadIdx.x] = ONES;
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  }
  __syncthreads();
  await_previous_kernel();

  if (warp < WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
    multiply(arguments, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(FETCHER_REGISTERS));
    if (threadIdx.x == 32 * WARPS) fetch(arguments);
  }
}

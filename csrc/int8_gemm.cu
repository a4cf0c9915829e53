// y = (a·bᵀ)·(a_scales ⊗ b_scales) + bias on Hopper, for int8 a (M, K) and b (N, K).
//
// Blocks are persistent, one a multiprocessor, and walk over tiles of TILE_M×TILE_N. One thread
// keeps the copy engine filling a ring of STAGES buffers, each 128 bytes of K deep. Each of the
// other warpgroups multiplies 64 rows. A cluster of two blocks takes neighbouring tiles, and each
// block fetches half of the operand that they share, for both.
//
// Two things keep the tensor cores busy between tiles. Finished sums are only scaled and packed,
// and leave in boxes during the first steps of the next tile. And the first warpgroup is given a
// lead of one step, so that each of them packs while the other multiplies.
//
// A launch takes PRODUCTS of these, which share K. Their tiles form one queue, so a short product
// leaves no multiprocessor idle. With room for ADAPTERS, each may add some to its sums. An ENDING
// works on the boxes as they leave, while the tensor cores go on.
//
// K is a multiple of 16. With BOXED, which an ending needs, y is 16-bit and N a multiple of 8. With
// a ROTATION above 1, the rows of y are rounded and then rotated.
#include "int8_outbox.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = TILE_M / 64, WARPS = 4 * GROUPS;  // that multiply
constexpr int REGISTERS = ADAPTERS || HAS_TERMS ? 240 : 232;  // of their threads, in two groups
constexpr int STEP = 128, A_BYTES = TILE_M * STEP, STAGE_BYTES = (TILE_M + TILE_N) * STEP;

// Shared memory: the ring, two boxes for each warp, and the barriers.
constexpr int BOXES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = BOXES_AT + WARPS * 2 * BOX_BYTES;

// A place in the ring.
struct Stage {
  u32 index = 0, parity = 0;

  __device__ u32 buffer() const { return shared_address(memory) + index * STAGE_BYTES; }
  __device__ Barrier full() const { return {shared_address(memory) + BARRIERS_AT + 16 * index}; }
  __device__ Barrier empty() const { return {full().address + 8}; }

  __device__ void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

__device__ inline void fetch(const Arguments& arguments) {
  int a_rows = box_rows<CLUSTER_N>(TILE_M, arguments[0].m);
  int a_part = blockIdx.x % CLUSTER_N * a_rows;
  const int b_part = blockIdx.x % CLUSTER_M * (TILE_N / CLUSTER_M);
  Stage stage;
  await_previous_kernel();
  for (Tiles tiles(arguments); tiles.next();) {
    const Product& product = tiles.product();
    if (PRODUCTS > 1) {
      a_rows = box_rows<CLUSTER_N>(TILE_M, product.m);
      a_part = blockIdx.x % CLUSTER_N * a_rows;
    }
    for (int byte = 0; byte < product.k; byte += STEP, stage.advance()) {
      stage.empty().wait(stage.parity ^ 1);
      stage.full().arrive_expecting((CLUSTER_N * a_rows + TILE_N) * STEP);
      const u32 a = stage.buffer() + a_part * STEP, b = stage.buffer() + A_BYTES + b_part * STEP;
      load_box<CLUSTER_N>(a, product.a, byte, tiles.row + a_part, stage.full());
      const TensorMap& weights = tiles.product(SPAN > 1 ? b_part / WIDTH : 0).b;
      load_box<CLUSTER_M>(b, weights, byte, tiles.column + (SPAN > 1 ? 0 : b_part), stage.full());
      if (SPAN > CLUSTER_M)
        load_box<1>(b + WIDTH * STEP, tiles.product(1).b, byte, tiles.column, stage.full());
    }
  }
}

__device__ inline void multiply(const Arguments& arguments, u32 warp) {
  const int steps = (arguments[0].k - 1) / STEP + 1, group = warp / 4;
  // On a short K, the first group could lap the second.
  const bool staggers = GROUPS == 2 && steps > STAGES + SENDS + 1;
  Outbox outbox{arguments, warp, BOXES_AT + warp * 2 * BOX_BYTES};
  Stage stage;
  Barrier last_read;
  int sums[SUMS];

  const auto release = [&] {
    if (CLUSTER > 1) last_read.arrive_in(outbox.lane, outbox.lane < CLUSTER);
    if (CLUSTER == 1 && outbox.lane == 0) last_read.arrive();
  };
  const auto start = [&](int step) {
    stage.full().wait(stage.parity);
    open_batch();
    const u64 a = matrix_at(stage.buffer() + group * 64 * STEP);
    const u64 b = matrix_at(stage.buffer() + A_BYTES);
#pragma unroll
    for (int i = 0; i < STEP / 32; ++i) wgmma<TILE_N>(sums, a + 2 * i, b + 2 * i, step || i);
    close_batch();
    if (step) {
      await_batches<1>();
      release();
    }
    last_read = stage.empty();
    stage.advance();
  };

  await_previous_kernel();
  for (Tiles tile(arguments); tile.next();) {
#pragma unroll
    for (int step = 0; step < SENDS; ++step) {
      const Loaded loaded = outbox.load(step);
      if (step == 0 || step < steps) start(step);
      outbox.send(step, loaded);
    }
    outbox.load_scales(tile);
#pragma unroll 1
    for (int step = SENDS; step < steps; ++step) {
      if (staggers && group == 1 && step == steps - 1) asm volatile("bar.sync 1, 256;");
      start(step);
    }
    if (staggers && group == 0) asm volatile("bar.arrive 1, 256;");
    outbox.prepare(tile);
    await_batches<0>();
    settle(sums);
    release();
    outbox.take(sums, tile);
  }
  outbox.flush();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1) __cluster_dims__(CLUSTER, 1, 1)
    int8_gemm(const __grid_constant__ Arguments arguments) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    for (const Product& product : arguments.products) {
      product.a.prefetch(), product.b.prefetch();
      if (BOXED) product.y_boxes.prefetch();
    }
    for (Stage stage; !stage.parity; stage.advance())
      stage.full().reset(1), stage.empty().reset(WARPS * CLUSTER);
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1) sync_cluster();

  if (warp < WARPS) {
    if (GROUPS == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
    multiply(arguments, warp);
  } else {
    if (GROUPS == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(504 - 2 * REGISTERS));
    if (threadIdx.x == 32 * WARPS) fetch(arguments);
    __syncwarp();
  }
  if (CLUSTER > 1) sync_cluster();  // a block must outlive its partner's arrivals at its barriers
}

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
// leaves no multiprocessor idle. With room for ADAPTERS, each may add some to its sums. With
// RESIDUAL, each box is added to a stream on its way out, while the tensor cores go on.
//
// K is a multiple of 16. With BOXED, y is 16-bit and N a multiple of 8. With a ROTATION above 1,
// the rows of y are rounded and then rotated.
#include "epilogue.cuh"
#include "hopper.cuh"
#include "int8_adapters.cuh"
#include "int8_residual.cuh"
#include "rotation.cuh"
#include "streaming.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = TILE_M / 64, WARPS = 4 * GROUPS;  // that multiply
constexpr int REGISTERS = ADAPTERS ? 240 : 232;  // of each of their threads, if there are two groups
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int STEP = 128, A_BYTES = TILE_M * STEP, STAGE_BYTES = (TILE_M + TILE_N) * STEP;
constexpr int SUMS = TILE_N / 2, CHANNELS = (TILE_N + 31) / 32;  // of a thread
constexpr int BOXES = (TILE_N + 63) / 64, BOX_BYTES = 2048;  // of a warp: 16 rows by 64 columns
constexpr int TURNS = RESIDUAL ? 2 : 1, SENDS = BOXES * TURNS;  // the steps that they take to leave

// Shared memory: the ring, two boxes for each warp, and the barriers.
constexpr int BOXES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = BOXES_AT + WARPS * 2 * BOX_BYTES;
extern __shared__ __align__(1024) u8 memory[];

struct Product {
  TensorMap a, b, y_boxes;
  const float *a_scales, *b_scales;  // null b_scales stand for 1
  const void* bias;
  void* y;
  int m, n, k;
  int band;  // tiles go down bands of this many clusters, so that operands stay in L2
  int first_adapter, end_adapter;
};

struct Arguments {
  Product products[PRODUCTS];
#if ADAPTERS
  Adapter adapters[ADAPTERS];
#endif
#if RESIDUAL
  Residual residuals[PRODUCTS];
#endif

  __device__ const Product& operator[](u32 part) const { return products[PRODUCTS > 1 ? part : 0]; }
};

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

// A block's tiles. At the matrix's edges they overlap.
struct Tiles {
  const Arguments& arguments;
  u32 part = 0, down, across, index;
  int row, column;

  __device__ explicit Tiles(const Arguments& arguments) : arguments(arguments) {
    count();
    index = blockIdx.x / CLUSTER;
  }

  __device__ const Product& product() const { return arguments[part]; }

  __device__ void count() {
    down = (product().m - 1u) / (TILE_M * CLUSTER_M) + 1;
    across = (product().n - 1u) / (TILE_N * CLUSTER_N) + 1;
  }

  __device__ bool next() {
    for (; PRODUCTS > 1 && part + 1 < PRODUCTS && index >= down * across; count())
      index -= down * across, ++part;
    if (index >= down * across) return false;
    const u32 band = product().band;
    const u32 top = index / (band * across) * band, within = index - top * across;
    const u32 height = min(band, down - top);
    row = ((top + within % height) * CLUSTER_M + blockIdx.x % CLUSTER_M) * TILE_M;
    column = (within / height * CLUSTER_N + blockIdx.x % CLUSTER_N) * TILE_N;
    row = moved_inside(row, TILE_M, product().m);
    column = moved_inside(column, TILE_N, product().n);
    index += gridDim.x / CLUSTER;
    return true;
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
      load_box<CLUSTER_M>(b, product.b, byte, tiles.column + b_part, stage.full());
    }
  }
}

// A warp's 16 rows of a tile, from their sums to memory.
struct Outbox {
  const Arguments& arguments;
  const u32 warp, lane = threadIdx.x % 32;
  const u32 boxes_at = BOXES_AT + warp * 2 * BOX_BYTES;
  u32 pairs[SUMS / 2];
  int part = 0, row = -1, column;  // of `pairs`
  Channel channels[CHANNELS];
  float token_scales[2];

  __device__ void load_scales(const Tiles& tile) {
    const Product& product = tile.product();
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      const int index = min(tile.column + 32 * i + int(lane), product.n - 1);
      channels[i] = load_channel(product.b_scales, product.bias, index);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      token_scales[i] =
          product.a_scales[min(tile.row + 16 * warp + 8 * i + lane / 4, product.m - 1u)];
  }

  __device__ void fetch_ahead(const Tiles& tile) const {
    const Product& product = tile.product();
    const int first = tile.row + 16 * warp;
#if RESIDUAL
    if (!NO_FETCH) arguments.residuals[tile.part].fetch_ahead(first, tile.column, product.m, product.n);
#endif
#if ADAPTERS
#pragma unroll 1
    for (int i = product.first_adapter; i < product.end_adapter; ++i)
      if (!NO_WARM) arguments.adapters[i].fetch_ahead(first, tile.column, product.m, product.n);
#endif
  }

  // Every thread needs a quarter of the channels. They borrow the room of a box.
  __device__ Channel* shared_channels() const {
    return reinterpret_cast<Channel*>(memory + boxes_at);
  }

  __device__ void share_scales() {
    await_stores<0>();
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) shared_channels()[32 * i + lane] = channels[i];
    __syncwarp();
  }

  __device__ void take(int (&sums)[SUMS], const Tiles& tile) {
    const Product& product = tile.product();
    part = tile.part, row = tile.row + 16 * warp, column = tile.column;
    float values[SUMS];
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      struct alignas(16) Neighbours { Channel both[2]; };
      const Neighbours two = reinterpret_cast<Neighbours*>(shared_channels())[i + lane % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = two.both[j % 2](sums[i + j], token_scales[j / 2]);
    }
#if ADAPTERS
#pragma unroll 1
    for (int i = product.first_adapter; i < product.end_adapter; ++i)
      arguments.adapters[i].add_to(values, row, column, product.m, product.n);
    // Otherwise the old sums, which the next wgmma names, would keep registers of their own.
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] = __float_as_int(values[i]);
#endif
#if ROTATION > 1
    rotate_accumulators(values);
#endif
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const int y_row = row + i / 2 % 2 * 8 + lane / 4;
      const int y_column = column + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (BOXED && i % 2) pairs[i / 2] = make_pair(values[i - 1], values[i]);
      if (!BOXED && y_row < product.m && y_column < product.n)
        store_output(product.y, u64(y_row) * product.n + y_column, values[i]);
    }
  }

  // The last box overlaps the one before it, unless TILE_N is a multiple of 64.
  __device__ void send(int step) {
    if (!BOXED || row < 0) return;
    const int box = step / TURNS, turn = step % TURNS, first = min(64 * box, TILE_N - 64);
    const u32 at = boxes_at + box % 2 * BOX_BYTES, buffer = shared_address(memory) + at;
    if (turn == 0) {
      await_stores<1>();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_tiles(buffer + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16,
                    pairs + first / 4 + 4 * i);
    }
#if RESIDUAL
    add_to_stream(reinterpret_cast<uint4*>(memory + at), 8 * turn, column + first);
#endif
    if (turn == TURNS - 1) store_box(arguments[part].y_boxes, 2 * (column + first), row, buffer);
  }

#if RESIDUAL
  // Eight rows of a box, from `top` on. More at once would spill. Each eight lanes take a row.
  __device__ void add_to_stream(uint4* box, u32 top, u32 left) const {
    const u32 m = arguments[part].m, n = arguments[part].n, own = min(left + lane % 8 * 8, n - 8);
    Residual::Terms terms[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      terms[i] = arguments.residuals[part].load(min(row + top + 4 * i + lane / 8, m - 1), own, n);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 line = top + 4 * i + lane / 8;
      uint4& y = box[8 * line + (lane ^ line) % 8];
      y = terms[i](y);
    }
  }
#endif
};

__device__ inline void multiply(const Arguments& arguments, u32 warp) {
  const int steps = (arguments[0].k - 1) / STEP + 1, group = warp / 4;
  // On a short K, the first group could lap the second.
  const bool staggers = GROUPS == 2 && steps > STAGES + SENDS + 1;
  Outbox outbox{arguments, warp};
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
      if (step == 0 || step < steps) start(step);
      outbox.send(step);
    }
    outbox.load_scales(tile);
#pragma unroll 1
    for (int step = SENDS; step < steps; ++step) {
      if (staggers && group == 1 && step == steps - 1) asm volatile("bar.sync 1, 256;");
      start(step);
    }
    if (staggers && group == 0) asm volatile("bar.arrive 1, 256;");
    outbox.fetch_ahead(tile);
    outbox.share_scales();
    await_batches<0>();
    settle(sums);
    release();
    outbox.take(sums, tile);
  }
#pragma unroll
  for (int step = 0; step < SENDS; ++step) outbox.send(step);
  await_stores<0>();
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

// A warp's 16 rows of a tile of int8_gemm.cu, from their sums to memory.
#pragma once
#include "epilogue.cuh"
#include "int8_tiles.cuh"
#include "rotation.cuh"

constexpr int SUMS = TILE_N / 2, CHANNELS = (TILE_N + 31) / 32;  // of a thread
// A box has 64 columns. The last overlaps the one before it, unless they divide the WIDTH.
constexpr int BOXES = (WIDTH + 63) / 64, BOX_BYTES = 2048;
// With an ending, a box leaves in two steps. More at once would spill, or stall the tensor cores.
constexpr int TURNS = ENDING == NOTHING ? 1 : 2, SENDS = BOXES * TURNS;

extern __shared__ __align__(1024) u8 memory[];

// For one turn, in which each eight lanes finish two rows.
struct Loaded {
  Ending::Terms rows[2];
};

struct Outbox {
  const Arguments& arguments;
  const u32 warp, boxes_at, lane = threadIdx.x % 32;  // it has room for two boxes there
  u32 pairs[SUMS / 2];
  int part = 0, row = -1, column;  // of `pairs`
  Channel channels[CHANNELS];
  float token_scales[2], factors[2];

  __device__ void load_scales(const Tiles& tile) {
    const Product& product = tile.product();
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      const Product& own = tile.product(32 * i / WIDTH);
      const int index = min(tile.column + 32 * i % WIDTH + int(lane), product.n - 1);
      channels[i] = load_channel(own.b_scales, own.bias, index);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      token_scales[i] =
          product.a_scales[min(tile.row + 16 * warp + 8 * i + lane / 4, product.m - 1u)];
  }

  // Every thread needs a quarter of the channels. They borrow the room of a box.
  __device__ Channel* shared_channels() const {
    return reinterpret_cast<Channel*>(memory + boxes_at);
  }

  __device__ void prepare(const Tiles& tile) {
#if ENDING == RESIDUAL
    arguments.endings[tile.part].fetch_ahead(tile.row + 16 * warp, tile.column, tile.product().m,
                                             tile.product().n);
#endif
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
#pragma unroll
    for (int side = 0; side < SPAN; ++side)
#pragma unroll 1
      for (int i = tile.product(side).first_adapter; i < tile.product(side).end_adapter; ++i)
        arguments.adapters[i].add_to<WIDTH / 2>(values + side * WIDTH / 2, row, column, product.m,
                                                product.n);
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

  __device__ static int first_column(int step) { return min(step / TURNS * 64, WIDTH - 64); }
  __device__ u32 line(int step, int i) const { return step % TURNS * 8 + 4 * i + lane / 8; }

  __device__ Loaded load(int step) const {
    Loaded loaded{};
#if HAS_TERMS
    if (row < 0 || !arguments.endings[part].applies()) return loaded;
    const u32 m = arguments[part].m, n = arguments[part].n;
    const u32 own = min(column + first_column(step) + lane % 8 * 8, n - 8);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      loaded.rows[i] = arguments.endings[part].load(min(row + line(step, i), m - 1), own, n);
#endif
    return loaded;
  }

  __device__ void send(int step, const Loaded& loaded) {
    if (!BOXED || row < 0) return;
    const int turn = step % TURNS, first = first_column(step);
    const u32 at = boxes_at + step / TURNS % 2 * BOX_BYTES, buffer = shared_address(memory) + at;
    if (turn == 0) await_stores<1>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (turn != (ENDING == SWIGLU ? i / 2 : 0)) continue;
      u32* own = pairs + first / 4 + 4 * i;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (ENDING == SWIGLU) own[j] = swiglu(own[j], own[WIDTH / 4 + j]);
      store_tiles(buffer + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16, own);
    }
#if HAS_TERMS
    if (arguments.endings[part].applies()) finish(step, loaded, reinterpret_cast<uint4*>(memory + at));
#endif
    if (turn == TURNS - 1) store_box(arguments[part].y_boxes, 2 * (column + first), row, buffer);
  }

  // In the box, where whole rows lie together, as they do in the tensors that an ending reads.
  __device__ void finish(int step, const Loaded& loaded, uint4* box) {
    const int turn = step % TURNS, first = first_column(step);
#if ENDING == ROTARY
    if (first % HEAD == 0) factors[turn] = arguments.endings[part].factor(pairs + first / 4 + turn);
#endif
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 own = line(step, i);
      const float factor = ENDING == ROTARY ? __shfl_sync(~0u, factors[turn], own % 8 * 4) : 1;
      uint4& place = box[8 * own + (lane ^ own) % 8];
      const Vector<OUT_TYPE> y{place};
      const auto pair = [&](int at) { return loaded.rows[i].pair(y, at, factor); };
      place = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // After the last tile. The sums' registers are free, so several turns' loads go at once.
  __device__ void flush() {
    constexpr int BATCH = HAS_TERMS && SENDS % 4 == 0 ? 4 : TURNS;
#pragma unroll
    for (int first = 0; first < SENDS; first += BATCH) {
      Loaded loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) loaded[i] = load(first + i);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) send(first + i, loaded[i]);
    }
    await_stores<0>();
  }
};

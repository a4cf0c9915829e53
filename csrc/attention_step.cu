// Attention for one new token of each sequence, with its QK-norm, its rotation and its cache write.
//
// Defined by the host: D (a head's width, in 64s), HEADS, KV_HEADS, NORM, WARPS, TURNS and BF16.
//
// A block serves up to eight query heads that share a key head. Keys come in tiles of 16, straight
// from memory into registers, and the new token is a tile of its own. Tiles are dealt out to the
// warps of as many blocks of a grid row as give each warp TURNS, so a captured launch reads only as
// far as each sequence has come. Warps, and then blocks, join their sums in a fixed order.
//
// It is a link of a chain (weight_only_chain.cuh): the kernel before may write only q, k and v.
#include "attention_tile.cuh"

constexpr int THREADS = 32 * WARPS, GROUP = HEADS / KV_HEADS, TEAMS = (GROUP + 7) / 8;
constexpr int SERVED = GROUP < 8 ? GROUP : 8;  // query heads

// A softmax over some of the keys: Σ weight·value, Σ weight, and the score that weighs 1.
struct alignas(16) Partial {
  float sums[D], total, peak;
};

struct Arguments {
  const u16 *q, *k, *v;  // (B, HEADS, D), and twice (B, KV_HEADS, D)
  const u16 *q_gains, *k_gains;
  const float* turns;          // (B, D/2), cosine and sine
  u16 *keys, *values;          // (B, KV_HEADS, capacity, D)
  const int *starts, *length;  // each sequence's first column, and the new token's
  u32* arrivals;               // zeros, one for each grid row, and left as zeros
  Partial* partials;           // (grid rows, grid columns, SERVED)
  u16* y;
  int capacity, window;
  float scale, eps;
};

// Four neighbouring sums of `count` partials, which lie SERVED apart, under their common peak.
struct Joined {
  float sums[4] = {}, total = 0, peak = LOWEST;

  template <int AT_ONCE>
  __device__ void add(const Partial* from, int count, int column) {
    for (int first = 0; first < count; first += AT_ONCE) {
      float4 theirs[AT_ONCE];
      float2 weighing[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const Partial& one = from[min(first + i, count - 1) * SERVED];
        theirs[i] = *reinterpret_cast<const float4*>(one.sums + column);
        weighing[i] = *reinterpret_cast<const float2*>(&one.total);
      }
      float top = peak;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) top = fmaxf(top, weighing[i].y);
      const float kept = exp2f(peak - top);
      sums[0] *= kept, sums[1] *= kept, sums[2] *= kept, sums[3] *= kept, total *= kept, peak = top;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const float share = first + i < count ? exp2f(weighing[i].y - top) : 0.f;
        sums[0] += share * theirs[i].x, sums[1] += share * theirs[i].y;
        sums[2] += share * theirs[i].z, sums[3] += share * theirs[i].w;
        total += share * weighing[i].x;
      }
    }
  }

  __device__ void store(Partial& to, int column) const {
    *reinterpret_cast<float4*>(to.sums + column) = {sums[0], sums[1], sums[2], sums[3]};
    if (column == 0) to.total = total, to.peak = peak;
  }

  __device__ void store(u16* y) const {
    const float unit = __fdividef(1.f, total);
    *reinterpret_cast<uint2*>(y) = {make_pair(sums[0] * unit, sums[1] * unit),
                                    make_pair(sums[2] * unit, sums[3] * unit)};
  }
};

extern __shared__ Partial of_warps[][SERVED];

extern "C" __global__ void __launch_bounds__(THREADS, D > 128 ? 1 : 512 / THREADS)
    attention_step(const Arguments arguments) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int team = blockIdx.y % TEAMS, key_head = blockIdx.y / TEAMS;  // of all the sequences
  const int sequence = key_head / KV_HEADS, heads = min(GROUP - 8 * team, 8);
  const int first_head = key_head * GROUP + 8 * team;

  const int end = min(*arguments.length, arguments.capacity - 1);
  const int start = min(max(arguments.starts[sequence], max(end - arguments.window + 1, 0)), end);
  const int tiles = 1 + (end - start + 15) / 16;
  const int blocks = min((tiles + WARPS * TURNS - 1) / (WARPS * TURNS), gridDim.x);
  if (blockIdx.x >= blocks) return;

  u16* const keys = arguments.keys + u64(key_head) * arguments.capacity * D;
  u16* const values = arguments.values + u64(key_head) * arguments.capacity * D;
  const auto column_of = [&](int tile) { return start + 16 * (tile - 1); };
  const int stride = blocks * WARPS;
  int tile = warp * blocks + blockIdx.x;

  Keys tile_keys;
  Values tile_values;
  if (tile && tile < tiles) {
    tile_keys.load(keys, column_of(tile), end);
    tile_values.load(values, column_of(tile), end);
  }
  if (tile + stride < tiles) {
    prefetch_tile(keys, column_of(tile + stride), end);
    prefetch_tile(values, column_of(tile + stride), end);
  }
  const Turns turns(arguments.turns + sequence * D);
  await_previous_kernel();
  release_next_kernel();

  Head query;
  query.load(arguments.q + (first_head + min(quad, heads - 1)) * D);
  if (tile == 0) {
    tile_keys.rows[0].load(arguments.k + key_head * D);
    tile_values.load(arguments.v + key_head * D, 0, 1);
    tile_keys.rows[0].turn(turns, arguments.k_gains, arguments.eps);
    tile_keys.rows[1] = {};
    if (team == 0 && quad == 0) tile_keys.rows[0].store(keys + u64(end) * D);
    if (team == 0 && member == 0) tile_values.store_first(values + u64(end) * D);
  }
  query.turn(turns, arguments.q_gains, arguments.eps);

  Softmax softmax;
#pragma unroll 1
  for (; tile < tiles; tile += stride) {
    const int next = column_of(tile + stride);
    const uint2 weights =
        softmax.weigh(query, tile_keys, tile ? end - column_of(tile) : 1, arguments.scale);
    if (next < end) tile_keys.load(keys, next, end);
    softmax.add(weights, tile_values);
    if (next < end) tile_values.load(values, next, end);
  }
  softmax.store(of_warps[warp], heads);
  __syncthreads();

  Partial* const of_blocks = arguments.partials + u64(blockIdx.y) * gridDim.x * SERVED;
  for (int at = 4 * threadIdx.x; at < heads * D; at += 4 * THREADS) {
    Joined joined;
    joined.add<WARPS>(of_warps[0] + at / D, WARPS, at % D);
    if (blocks == 1) joined.store(arguments.y + first_head * D + at);
    else joined.store(of_blocks[blockIdx.x * SERVED + at / D], at % D);
  }
  if (blocks == 1) return;

  // The last block to arrive joins them all, and its count wraps to zero.
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(arguments.arrivals + blockIdx.y, blocks - 1) == blocks - 1;
    __threadfence();
  }
  if (!__syncthreads_or(is_last)) return;
  for (int at = 4 * threadIdx.x; at < heads * D; at += 4 * THREADS) {
    Joined joined;
    joined.add<16>(of_blocks + at / D, blocks, at % D);
    joined.store(arguments.y + first_head * D + at);
  }
}

// Makes a `Quantized` of ops/attention/reference.py. A block takes one tile of one head of V, of K
// or of Q, in that order, which leaves in L2 what attention reads first. The tile stays in
// registers, and warps share only their largest magnitudes and the keys' mean.
//
// Defined by the host: D, FP8, MASKED and IN_TYPE.
#include "attention_pieces.cuh"

constexpr int TILE = 128, WARPS = TILE / 16, SAMPLES = 32, PEAK = 8;
constexpr float HIDDEN = -0x1p100f, LOG2_E = 1.4426950408889634f;

struct Source {
  const u8* data;
  u64 per_batch, per_head, per_token;  // in bytes
  u32 heads, tokens;
};

struct Arguments {
  Source q, k, v;
  const float* mask;
  u8* q_codes;
  float* q_scales;
  u8* k_codes;
  float *k_scales, *biases;
  u8 *is_biased, *v_codes;
  float* v_exponents;
  u32 key_tiles;
  float factor;  // of the queries
};

struct Tile {
  u32 index, first, tokens;  // among all the heads' tiles; its first token; those of its head
  const u8* head;
  const float* mask;
  u64 per_token;

  __device__ Tile(const Source& source, u32 index, const float* masks)
      : index(index), tokens(source.tokens), per_token(source.per_token) {
    const u32 each = (tokens + TILE - 1) / TILE, own = index / each;
    first = index % each * TILE, mask = masks + u64(own) * tokens;
    head = source.data + own / source.heads * source.per_batch + own % source.heads * source.per_head;
  }

  __device__ float bias(u32 token) const {
    const float bias = token >= tokens ? HIDDEN : MASKED ? mask[token] * LOG2_E : 0;
    return bias < HIDDEN ? HIDDEN : bias;
  }

  __device__ Piece piece(u32 token, u32 piece, bool is_seen) const {
    return is_seen ? Piece::at(head + token * per_token, piece) : Piece{};
  }
};

__shared__ __align__(16) struct { float mean[D], sizes[WARPS][32]; } shared;

__device__ inline u32 warp() { return threadIdx.x / 32; }
__device__ inline u32 interleaved(u32 row) { return row & ~14 | (row & 6) << 1 | (row & 8) >> 2; }

// Over the lanes that differ only in the bits of AMONG.
template <u32 AMONG>
__device__ inline float largest_among(float size) {
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2)
    if (AMONG & bit) size = larger(size, __shfl_xor_sync(~0u, size, bit));
  return size;
}

// The same, and over all the warps. The other bits of a lane are neighbours.
template <u32 AMONG>
__device__ inline float largest_in_block(float size) {
  shared.sizes[warp()][threadIdx.x % 32] = largest_among<AMONG>(size);
  __syncthreads();
#pragma unroll
  for (int other = 0; other < WARPS; ++other) size = larger(size, shared.sizes[other][threadIdx.x % 32]);
  return size;
}

__device__ inline float scale_for(float size) {
  return size == 0 ? 1 : larger(size / 127, 0x1p-100f);
}

__device__ inline void quantize_queries(const Arguments& arguments, const Tile& tile) {
  Piece pieces[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 token = tile.first + 16 * warp() + i / 4 * 8 + quad();
    pieces[i / 4][i % 4] = tile.piece(token, i % 4 * 4 + member(), token < tile.tokens);
  }
  const Rotated rotated([&](int row, int part, int i) { return pieces[row][part][i]; });
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const u64 at = u64(tile.index) * TILE + 16 * warp() + 8 * row + quad();
    const float scale = scale_for(largest_among<3>(rotated.largest(row)) * fabsf(arguments.factor));
    rotated.store(row, arguments.factor / scale, arguments.q_codes + at * D);
    if (member() == 0) arguments.q_scales[at] = scale;
  }
}

// Of the sampled keys that are seen. A warp has two pieces of each, and a lane has two samples.
__device__ inline void find_mean(const Tile& tile) {
  const u32 piece = 2 * warp() + threadIdx.x % 2;
  float sums[PIECE + 1] = {};  // and their count
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u32 sample = 16 * half + threadIdx.x % 32 / 2;
    const u32 token = u64(2 * sample + 1) * tile.tokens / (2 * SAMPLES);
    const bool is_seen = tile.bias(token) != HIDDEN;
    const Piece values = tile.piece(token, piece, is_seen);
#pragma unroll
    for (int i = 0; i <= PIECE; ++i) sums[i] += i < PIECE ? values[i] : is_seen;
  }
#pragma unroll
  for (int i = 0; i < PIECE + MASKED; ++i)
#pragma unroll
    for (int bit = 2; bit < 32; bit *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], bit);
  const float count = MASKED ? max(sums[PIECE], 1.f) : SAMPLES;
#pragma unroll
  for (int i = 0; i < PIECE; ++i)
    if (threadIdx.x % 32 < 2) shared.mean[piece * PIECE + i] = sums[i] / count;
}

__device__ inline void quantize_keys(const Arguments& arguments, const Tile& tile) {
  const u64 first = u64(tile.index) * TILE + 16 * warp() + quad();
  Piece pieces[2][4];
  float biases[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const u32 place = 16 * warp() + 8 * row + quad();
    const u32 token = tile.first + (FP8 ? interleaved(place) : place);
    biases[row] = tile.bias(token);
#pragma unroll
    for (int part = 0; part < 4; ++part)
      pieces[row][part] = tile.piece(token, 4 * part + member(), biases[row] != HIDDEN);
  }
  find_mean(tile);
  const float* mean = shared.mean + member() * PIECE;
  const bool is_biased = __syncthreads_or(biases[0] != 0 || biases[1] != 0);
  const Rotated rotated([&](int row, int part, int i) {
    return fmaf(mean[4 * PIECE * part + i], biases[row] == HIDDEN ? 0 : -1, pieces[row][part][i]);
  });
  const float scale = scale_for(largest_in_block<7>(larger(rotated.largest(0), rotated.largest(1))));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    rotated.store(row, 1 / scale, arguments.k_codes + (first + 8 * row) * D);
    if (member() == 0) arguments.biases[first + 8 * row] = biases[row];
  }
  if (threadIdx.x < 32 && threadIdx.x % 8 == 0)
    arguments.k_scales[4 * tile.index + threadIdx.x / 8] = scale;
  if (threadIdx.x == 0) arguments.is_biased[tile.index] = is_biased;
}

// A thread has one piece of eight neighbouring tokens, and so transposes them by itself.
__device__ inline void quantize_values(const Arguments& arguments, const Tile& tile) {
  const u32 first = warp() % 2 * 64 + 8 * quad(), piece = warp() / 2 * 4 + member();
  Piece pieces[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    pieces[i] = tile.piece(tile.first + first + i, piece, tile.bias(tile.first + first + i) != HIDDEN);
  float size = 0;
#pragma unroll
  for (int i = 0; i < 8 * PIECE; ++i) size = larger(size, pieces[i / PIECE][i % PIECE]);
  const int exponent = max((__float_as_int(largest_in_block<31>(size)) >> 23) - 126 - PEAK, -126);
  const float factor = __int_as_float(127 - exponent << 23);
#pragma unroll
  for (int channel = 0; channel < PIECE; ++channel) {
    const auto x = [&](int token) { return pieces[token][channel] * factor; };
    const auto pair = [&](int token) { return make_pair(x(token), x(token + 1)); };
    const u32 row = interleaved(interleaved(piece * PIECE + channel));  // twice undoes once
    u8* to = arguments.v_codes + ((u64(tile.index) * D + row) * TILE + first) * (FP8 ? 1 : 2);
    if (FP8) *reinterpret_cast<uint2*>(to) = {e4m3(x(0), x(1), x(2), x(3)), e4m3(x(4), x(5), x(6), x(7))};
    else *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
  if (threadIdx.x == 0) arguments.v_exponents[tile.index] = exponent;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    attention_quantize(const __grid_constant__ Arguments arguments) {
  const u32 index = blockIdx.x, tiles = arguments.key_tiles;
  await_previous_kernel();
  release_next_kernel();
  if (index < tiles) quantize_values(arguments, {arguments.v, index, arguments.mask});
  else if (index < 2 * tiles) quantize_keys(arguments, {arguments.k, index - tiles, arguments.mask});
  else quantize_queries(arguments, {arguments.q, index - 2 * tiles, nullptr});
}

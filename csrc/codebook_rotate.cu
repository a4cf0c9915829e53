// The codebook formats' rotation: z[j] = signs[j]·x[permutation[j]], then Sylvester's Hadamard
// matrix on each BLOCK columns, in fp32. With QUANTIZE, z over the token's norm goes to the nearest
// of 16 centroids, which is written as int8. Without, z is written in the type of x.
//
// Defined by the host: K (at most 2¹⁵), BLOCK, INPUT, BF16, QUANTIZE, HELD, LEAN, BUFFERS (for
// tokens) and RESIDENT (the blocks that share a multiprocessor).
//
// A thread block takes one token after another, and keeps the permutation in registers. A token is
// copied to shared memory, and each thread gathers HELD of its values, a STRIDE apart, for the
// butterflies of the index's middle bits. After a second trip through shared memory each has pieces
// of neighbours, a SPACING apart, for the lowest and the highest bits; so a warp's stores are
// contiguous. Shuffles serve any bits that remain. The next token arrives meanwhile.
//
// LEAN is for a token that would not fit so. It is gathered from global memory, and its trip
// between the passes is made twice, with half of each value's bits.
#include "numbers.cuh"
#include "streaming.cuh"

constexpr int WORKERS = K / HELD, WARPS = (WORKERS + 31) / 32, THREADS = 32 * WARPS;
constexpr int TOKEN_BYTES = LEAN ? 0 : K * sizeof(INPUT), LEVELS = 16;
constexpr int PIECE = QUANTIZE ? 16 : 16 / sizeof(INPUT);  // the values in one store
constexpr int PIECES = HELD / PIECE, SPACING = BLOCK / PIECES;
constexpr int STRIDE = SPACING / HELD > PIECE ? SPACING / HELD
                       : BLOCK / HELD > PIECE ? PIECE
                                              : BLOCK / HELD;

// Values are placed on a line of 32 cells, in 16.16 fixed point. No cell has two boundaries.
struct Arguments {
  const INPUT* x;
  const int* permutation;
  const int8* signs;
  uint4* y;
  float* scales;
  int m;
  float gain;  // makes the sums a rotation; with QUANTIZE, also maps the line onto −½ … ½
  float step;  // the unit of `levels`
  u32 boundaries[LEVELS - 1];
  int8 levels[LEVELS];
};

// Where column j lies between the two passes. The gaps keep both of them free of bank conflicts.
__device__ constexpr int padded(int j) {
  return j + j / 32 * 4 + (STRIDE >= 4 && STRIDE < 32 ? j / (STRIDE * HELD) * STRIDE : 0);
}

// How far a thread's value `i` is from its first, in the second pass.
__device__ constexpr int spaced(int i) { return i / PIECE * SPACING + i % PIECE; }

template <bool FIRST> __device__ inline void butterflies(float (&z)[HELD]) {
#pragma unroll
  for (int distance = 1; distance < HELD; distance *= 2)
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const bool is_done = spaced(distance) >= STRIDE && spaced(distance) < STRIDE * HELD;
      if (i & distance || (!FIRST && is_done)) continue;
      const float low = z[i], high = z[i + distance];
      z[i] = low + high, z[i + distance] = low - high;
    }
}

// Each lane describes one cell: its boundary's fraction, the level above that, and the level below.
__device__ inline u32 describe_cell(const Arguments& arguments) {
  const u32 cell = threadIdx.x % 32;
  u32 entry = 0xFFFF0000 | u8(arguments.levels[0]);
#pragma unroll
  for (int i = 0; i < LEVELS - 1; ++i) {
    const u32 boundary = arguments.boundaries[i], above = u8(arguments.levels[i + 1]);
    if (boundary >> 16 < cell) entry = 0xFFFF0000 | above;
    if (boundary >> 16 == cell) entry = boundary << 16 | above << 8 | u8(entry);
  }
  return entry;
}

// In the low byte. Floats from 128 have 2⁻¹⁶ as their last place, so their bits are the position.
__device__ inline u32 nearest_level(float value, float gain, u32 cells) {
  const u32 position = __float_as_uint(fmaf(__saturatef(fmaf(value, gain, 0.5f)), 31.f, 128.f));
  const u32 entry = __shfl_sync(~0u, cells, position >> 16);
  return position << 16 > entry ? entry >> 8 : entry;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    codebook_rotate(const Arguments arguments) {
  extern __shared__ uint4 shared[];
  float* between = reinterpret_cast<float*>(shared + BUFFERS * TOKEN_BYTES / 16);
  u16* halves = reinterpret_cast<u16*>(between);
  // Each warp leaves its sum of squares in one of the gaps.
  const auto energy_of = [&](int warp) -> float& {
    return between[(padded(warp * 32) + 32) / (LEAN ? 2 : 1)];
  };

  const bool works = THREADS == WORKERS || threadIdx.x < WORKERS;  // the others only join shuffles
  const int worker = works ? threadIdx.x : 0;
  const int first_strided = worker / STRIDE * STRIDE * HELD + worker % STRIDE;
  const int first_spaced = worker * HELD / BLOCK * BLOCK + worker * PIECE % SPACING;
  const auto place_of = [&](int i) { return padded(first_spaced) + padded(spaced(i)); };

  const auto fetch = [&](u64 row, int buffer) {
    const uint4* from = reinterpret_cast<const uint4*>(arguments.x + row * K);
#pragma unroll
    for (int i = 0; i < HELD * sizeof(INPUT) / 16; ++i)
      if (const int at = worker + i * WORKERS; works && !LEAN && row < arguments.m)
        copy_async<16>(shared_address(shared + buffer * (TOKEN_BYTES / 16) + at), from + at);
    close_copies();
  };

  const u32 cells = QUANTIZE ? describe_cell(arguments) : 0;
  await_previous_kernel();
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < BUFFERS; ++i) fetch(blockIdx.x + i * gridDim.x, i);
  u32 sources[HELD / 2] = {};  // two in a word: 15 bits of column under a sign
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int j = first_strided + i * STRIDE;
    const u32 column = min(u32(arguments.permutation[j]), K - 1u);
    sources[i / 2] |= (column | (arguments.signs[j] & 0x8000)) << i % 2 * 16;
  }

  int buffer = 0;
  for (u64 row = blockIdx.x; row < arguments.m; row += gridDim.x) {
    await_copies<BUFFERS - 1>();
    __syncthreads();
    const INPUT* token =
        LEAN ? arguments.x + row * K : reinterpret_cast<const INPUT*>(shared) + buffer * K;
    float z[HELD], energy = 0.f;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      // Opaque, or the unpacking would be hoisted out of the loop, into more registers than exist.
      if (i % 2 == 0) asm volatile("" : "+r"(sources[i / 2]));
      const u32 source = sources[i / 2];
      const float value = to_float(token[(i % 2 ? source >> 16 : source) & 0x7FFF]);
      z[i] =
          __uint_as_float(__float_as_uint(value) ^ ((i % 2 ? source : source << 16) & 0x80000000));
      energy = fmaf(value, value, energy);
    }
    butterflies<true>(z);
    u32 low_halves[HELD / 2];
    if (LEAN) {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (works) halves[padded(first_strided) + padded(i * STRIDE)] = __float_as_uint(z[i]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < HELD / 2; ++i)
        low_halves[i] = *reinterpret_cast<const u32*>(halves + place_of(2 * i));
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int at = padded(first_strided) + padded(i * STRIDE);
      if (works && LEAN) halves[at] = __float_as_uint(z[i]) >> 16;
      if (works && !LEAN) between[at] = z[i];
    }
    if (QUANTIZE) {
      energy = sum_over_warp(works ? energy : 0.f);
      if (threadIdx.x % 32 == 0) energy_of(threadIdx.x / 32) = energy;
    }
    __syncthreads();
    fetch(row + BUFFERS * gridDim.x, buffer);
    buffer = (buffer + 1) % BUFFERS;

#pragma unroll
    for (int i = 0; LEAN && i < HELD; ++i) {
      const u32 high = *reinterpret_cast<const u32*>(halves + place_of(i / 2 * 2));
      z[i] = __uint_as_float(__byte_perm(low_halves[i / 2], high, i % 2 ? 0x7632 : 0x5410));
    }
#pragma unroll
    for (int i = 0; !LEAN && i < HELD; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(between + place_of(i));
      z[i] = four.x, z[i + 1] = four.y, z[i + 2] = four.z, z[i + 3] = four.w;
    }
    butterflies<false>(z);
#pragma unroll
    for (int distance = 1; distance * PIECE < STRIDE; distance *= 2)
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        z[i] = fmaf(z[i], worker & distance ? -1.f : 1.f, __shfl_xor_sync(~0u, z[i], distance));

    uint4 pieces[PIECES];
    if (QUANTIZE) {
      const int lane = threadIdx.x % 32;
      const float norm = sqrtf(sum_over_warp(lane < WARPS ? energy_of(lane) : 0.f));
      const float gain = __fdividef(arguments.gain, norm + 1e-10f);
      if (threadIdx.x == 0) arguments.scales[row] = norm * arguments.step;
      u32 levels[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) levels[i] = nearest_level(z[i], gain, cells);
#pragma unroll
      for (int i = 0; i < PIECES; ++i) pieces[i] = vector_of_bytes(levels + PIECE * i);
    } else {
#pragma unroll
      for (int i = 0; i < HELD; ++i) z[i] *= arguments.gain;
#pragma unroll
      for (int i = 0; i < PIECES; ++i) pieces[i] = vector_of<INPUT>(z + PIECE * i);
    }
    uint4* to = arguments.y + (row * K + first_spaced) / PIECE;
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      if (works) to[i * SPACING / PIECE] = pieces[i];
  }
}

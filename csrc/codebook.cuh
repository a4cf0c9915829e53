// The codebook layout: W[n, k] = norms[n]·centroids[index[n, k]].
//
// The indices are one stream of BITS-wide values over the whole row-major matrix, low bit first,
// with no padding between rows. It starts on a 16-byte boundary.
//
// Defined by the host: BITS, N, K, BF16, and the types INPUT, OUTPUT, NORM and BIAS. Where INPUT is
// int8 so are the centroids, `step` is their unit, and each token has a scale.
#pragma once
#include "numbers.cuh"
#include "streaming.cuh"

constexpr bool INTEGER = SAME<INPUT, int8>;
constexpr int ENTRIES = 1 << BITS;
constexpr u64 STREAM_BYTES = (u64(N) * K * BITS + 7) / 8;

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };
using Centroid = Either<INTEGER, int8, float>::Type;
using Offset = Either<STREAM_BYTES < (1u << 28), u32, u64>::Type;  // counts bits or weights

struct Arguments {
  const u32* indices;
  const NORM* norms;
  const Centroid* centroids;
  const float* step;
  const INPUT* x;
  float* scales;     // of the tokens; or, when decoding to int8, of the rows
  const BIAS* bias;  // or null
  OUTPUT* y;
  int m;
};

// Zero beyond the stream, whose last word may be incomplete.
__device__ inline u32 word_at(const u32* indices, Offset word) {
  if (word < STREAM_BYTES / 4) return indices[word];
  u32 rest = 0;
  if (word == STREAM_BYTES / 4)
    for (int i = 0; i < int(STREAM_BYTES % 4); ++i)
      rest |= u32(reinterpret_cast<const u8*>(indices + word)[i]) << 8 * i;
  return rest;
}

// COUNT indices from the one at `first`, which ALIGNED promises to be a multiple of COUNT.
// Whatever follows them fills the high bits.
template <int COUNT, bool ALIGNED>
__device__ inline u64 indices_at(const u32* indices, Offset first) {
  constexpr int WIDTH = COUNT * BITS, GRAIN = ALIGNED ? WIDTH & -WIDTH : BITS & -BITS;
  constexpr int REACH = WIDTH + (GRAIN < 32 ? 32 - GRAIN : 0);  // from the start of the first word
  const Offset word = first * BITS / 32;
  if (GRAIN == 64 && STREAM_BYTES % 8 == 0)
    return word < STREAM_BYTES / 4 ? *reinterpret_cast<const u64*>(indices + word) : 0;
  u32 words[3] = {};
#pragma unroll
  for (int i = 0; 32 * i < REACH; ++i) words[i] = word_at(indices, word + i);
  const u32 shift = first * BITS % 32;
  return u64(__funnelshift_r(words[1], words[2], shift)) << 32 |
         __funnelshift_r(words[0], words[1], shift);
}

// Up to 32 centroids lie one in each lane, and a shuffle looks them up; so a whole warp must ask.
struct Codebook {
  const Centroid* centroids;
  typename Either<INTEGER, int, float>::Type held;

  __device__ explicit Codebook(const Centroid* centroids)
      : centroids(centroids), held(centroids[threadIdx.x % 32 % ENTRIES]) {}

  // Of the index in the low bits.
  __device__ auto operator[](u32 bits) const {
    if constexpr (BITS <= 5) return __shfl_sync(~0u, held, bits);
    else return centroids[bits % ENTRIES];
  }
};

// Turns the sum for one output into its value. Made early, so that its loads are long done.
struct Epilogue {
  float scale, bias;

  __device__ Epilogue(const Arguments& arguments, int output)
      : scale(to_float(arguments.norms[output]) * (INTEGER ? *arguments.step : 1.f)),
        bias(arguments.bias ? to_float(arguments.bias[output]) : 0.f) {}

  __device__ float operator()(float sum, float token_scale = 1.f) const {
    return __fadd_rn(__fmul_rn(sum, token_scale * scale), bias);
  }
};

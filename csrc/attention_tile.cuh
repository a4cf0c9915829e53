// A warp's work on 16 keys in attention_step.cu.
//
// Scores are q·Kᵀ, with a head in each quad. They come out as the column operand of Vᵀ·Pᵀ needs
// them. The order of channels is free in both products, so each thread loads whole vectors.
#pragma once
#include "numbers.cuh"
#include "streaming.cuh"

constexpr float LOWEST = -1e30f, LOG2_E = 1.44269504f;  // finite, so that a difference is too

__device__ inline u32 word_of(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

__device__ inline float value_of(const uint4& vector, int index) {
  return widen(u16(word_of(vector, index / 2) >> index % 2 * 16));
}

__device__ inline float sum_over_quad(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// Brings the rows from `first` into L2: 16 of them, or up to `end`.
__device__ inline void prefetch_tile(const u16* rows, int first, int end) {
#pragma unroll
  for (int at = 0; at < 16 * D; at += 32 * 32)
    if (const int own = at + threadIdx.x % 32 * 32; first + own / D < end)
      prefetch(rows + u64(first) * D + own);
}

// The cosines and sines for a thread's channels of a `Head`. A warp holds them once: each quad an
// eighth.
struct Turns {
  float2 own[D / 64];

  __device__ explicit Turns(const float* from) {
    const int channel = threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < D / 64; ++i)
      own[i] = reinterpret_cast<const float2*>(from)[32 * i + channel];
  }

  __device__ float2 of(int vector, int index) const {
    const int lane = 4 * index + threadIdx.x % 4;
    return {__shfl_sync(~0u, own[vector].x, lane), __shfl_sync(~0u, own[vector].y, lane)};
  }
};

// A query or a key, spread over a quad: each thread has every fourth vector of eight channels.
struct Head {
  static constexpr int VECTORS = D / 32;
  uint4 vectors[VECTORS];

  __device__ void load(const u16* row) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i] = load_once(row + 32 * i + threadIdx.x % 4 * 8);
  }

  __device__ void store(u16* row) const {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      *reinterpret_cast<uint4*>(row + 32 * i + threadIdx.x % 4 * 8) = vectors[i];
  }

  // An RMSNorm if NORM, and then each channel of the first half turns with its twin in the second.
  __device__ void turn(const Turns& turns, const u16* gains_from, float eps) {
    Head gains;
    float unit = 0;
    if (NORM) {
      gains.load(gains_from);
#pragma unroll
      for (int i = 0; i < D / 4; ++i)
        unit += value_of(vectors[i / 8], i % 8) * value_of(vectors[i / 8], i % 8);
      unit = rsqrtf(sum_over_quad(unit) / D + eps);
    }
    const auto normed = [&](int vector, int i) {
      const float value = value_of(vectors[vector], i);
      return NORM ? value * unit * value_of(gains.vectors[vector], i) : value;
    };
#pragma unroll
    for (int vector = 0; vector < VECTORS / 2; ++vector) {
      float low[8], high[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float real = normed(vector, i), imaginary = normed(vector + VECTORS / 2, i);
        const float2 by = turns.of(vector, i);
        low[i] = real * by.x - imaginary * by.y, high[i] = real * by.y + imaginary * by.x;
      }
      vectors[vector] = vector_of<u16>(low), vectors[vector + VECTORS / 2] = vector_of<u16>(high);
    }
  }
};

// Keys quad and quad + 8. Here and in `Values`, the last row stands in for those from `end` on.
struct Keys {
  Head rows[2];

  __device__ void load(const u16* from, int first, int end) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows[i].load(from + u64(min(first + 8 * i + int(threadIdx.x % 32 / 4), end - 1)) * D);
  }
};

// Of rows 2·member, the next, and the two 8 further: every eighth vector of channels.
struct Values {
  static constexpr int VECTORS = D / 64;
  uint4 rows[4][VECTORS];

  __device__ static int channel_of(int vector) { return 64 * vector + threadIdx.x % 32 / 4 * 8; }

  __device__ void load(const u16* from, int first, int end) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = min(first + int(threadIdx.x % 4 * 2) + i % 2 + i / 2 * 8, end - 1);
#pragma unroll
      for (int j = 0; j < VECTORS; ++j) rows[i][j] = load_once(from + u64(row) * D + channel_of(j));
    }
  }

  __device__ void store_first(u16* row) const {
#pragma unroll
    for (int j = 0; j < VECTORS; ++j) *reinterpret_cast<uint4*>(row + channel_of(j)) = rows[0][j];
  }
};

// Over the tiles so far. The peak and the total are of the quad's head, in powers of two. Each four
// sums are two channels of heads 2·member and 2·member + 1.
struct Softmax {
  float sums[D / 16][4] = {}, total = 0, peak = LOWEST;

  // The weights of the tile's first `count` keys, and zeros for the rest.
  __device__ uint2 weigh(const Head& query, const Keys& keys, int count, float scale) {
    const int member = threadIdx.x % 4;
    // The upper rows of an mma hold the first half of a vector, and the lower rows the second.
    float upper[2][4] = {}, lower[2][4] = {}, scores[4], top = peak;
#pragma unroll
    for (int i = 0; i < 2 * Head::VECTORS; ++i) {
      const uint4 &q = query.vectors[i / 2], &k = keys.rows[i % 2].vectors[i / 2];
      mma(upper[i % 2], q.x, q.z, q.y, q.w, k.x, k.y);
      mma(lower[i % 2], q.x, q.z, q.y, q.w, k.z, k.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool counts = i / 2 * 8 + 2 * member + i % 2 < count;
      const float product = upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
      scores[i] = counts ? product * (scale * LOG2_E) : LOWEST;
      top = fmaxf(top, scores[i]);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));

    const float kept = exp2f(peak - top);
    total *= kept, peak = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) total += scores[i] = exp2f(scores[i] - top);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float theirs = __shfl_sync(~0u, kept, 8 * member + 4 * head);
#pragma unroll
      for (int i = 0; i < D / 16; ++i) sums[i][head] *= theirs, sums[i][2 + head] *= theirs;
    }
    return {make_pair(scores[0], scores[1]), make_pair(scores[2], scores[3])};
  }

  __device__ void add(uint2 weights, const Values& values) {
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const auto pair = [&](int row, u32 halves) {
        return __byte_perm(word_of(values.rows[row][i / 4], i % 4),
                           word_of(values.rows[row + 1][i / 4], i % 4), halves);
      };
      mma(sums[i], pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632), weights.x,
          weights.y);
    }
  }

  template <class Partial>
  __device__ void store(Partial* to, int heads) const {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const float whole = sum_over_quad(total);
    if (quad < heads && member == 0) to[quad].total = whole, to[quad].peak = peak;
#pragma unroll
    for (int head = 0; head < 2; ++head)
#pragma unroll
      for (int i = 0; i < D / 16; i += 2)
        if (2 * member + head < heads)
          *reinterpret_cast<float4*>(to[2 * member + head].sums + Values::channel_of(i / 4) +
                                     i % 4 * 2) = {sums[i][head], sums[i][2 + head],
                                                   sums[i + 1][head], sums[i + 1][2 + head]};
  }
};

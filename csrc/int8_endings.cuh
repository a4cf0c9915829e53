// What int8_gemm.cu may do to its rounded results on their way out. A thread takes eight columns of
// a token at a time: it loads their `Terms` one step early, and then finishes them.
//
// Needs ENDING, OUT_TYPE and GAIN_TYPE, and for ROTARY the channels of a HEAD. Rows are aligned.
#pragma once
#include "activation.cuh"
#include "streaming.cuh"
#include "types.cuh"

#define NOTHING 0
#define RESIDUAL 1
#define ROTARY 2
#define SWIGLU 3

template <Type TYPE>
struct Vector {
  uint4 parts[TYPE == FLOAT32 ? 2 : 1];

  __device__ void load(const void* row, u32 column) {
#pragma unroll
    for (int i = 0; i < BYTES<TYPE> / 2; ++i)
      parts[i] = load_cached(static_cast<const u8*>(row) + column * BYTES<TYPE> + 16 * i);
  }

  __device__ float operator[](int i) const {
    constexpr int EACH = 4 / BYTES<TYPE>;
    return TYPE == ABSENT ? 1 : element<TYPE>((&parts[0].x)[i / EACH], i % EACH);
  }
};

// x + gate·y.
struct Residual {
  const u16* x;  // (M, N)
  const u8* gate;
  u32 stride, repeat;  // the bytes from one row of the gate to the next, and the tokens that share one

  struct Terms {
    Vector<OUT_TYPE> x;
    Vector<GAIN_TYPE> gate;

    __device__ u32 pair(const Vector<OUT_TYPE>& y, int i, float) const {
      return make_pair(fmaf(gate[i], y[i], x[i]), fmaf(gate[i + 1], y[i + 1], x[i + 1]));
    }
  };

  __device__ bool applies() const { return true; }

  __device__ Terms load(u32 row, u32 column, u32 n) const {
    Terms terms{{load_once(x + u64(row) * n + column)}};
    terms.gate.load(gate + u64(row / repeat) * stride, column);
    return terms;
  }

  // A warp's 16 rows, into L2.
  __device__ void fetch_ahead(u32 row, u32 column, u32 m, u32 n) const {
    const u32 lane = threadIdx.x % 32;
    const u16* from = x + u64(min(row + lane / 2, m - 1)) * n;
#pragma unroll
    for (int i = 0; i < TILE_N; i += 128) prefetch(from + min(column + i + lane % 2 * 64, n - 1));
  }
};

#if ENDING == ROTARY
// An RMSNorm of each head, whose channels are then turned in pairs of neighbours.
struct Rotary {
  const float* turns;  // (period, HEAD): a cosine and a sine for each pair
  const void* gains;   // null for a product that stays as it is
  u32 period;
  float eps;

  struct Terms {
    Vector<FLOAT32> turns;
    Vector<GAIN_TYPE> gains;

    __device__ u32 pair(const Vector<OUT_TYPE>& y, int i, float factor) const {
      const float real = y[i] * factor * gains[i], imaginary = y[i + 1] * factor * gains[i + 1];
      return make_pair(real * turns[i] - imaginary * turns[i + 1],
                       real * turns[i + 1] + imaginary * turns[i]);
    }
  };

  __device__ bool applies() const { return gains; }

  __device__ Terms load(u32 row, u32 column, u32) const {
    Terms terms;
    terms.turns.load(turns + u64(row % period) * HEAD, column % HEAD);
    terms.gains.load(gains, column % HEAD);
    return terms;
  }

  // What normalizes the row of which a thread's accumulators gave every second one of `pairs`.
  __device__ float factor(const u32* pairs) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i) {
      const float value = element<OUT_TYPE>(pairs[i / 2 * 2], i % 2);
      sums[i % 2] = fmaf(value, value, sums[i % 2]);
    }
    float sum = sums[0] + sums[1];
    for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
    return rsqrtf(sum / HEAD + eps);
  }
};
using Ending = Rotary;
#else
using Ending = Residual;
#endif

__device__ inline u32 swiglu(u32 gates, u32 ups) {
  const auto one = [&](int i) {
    return activate(element<OUT_TYPE>(gates, i), true) * element<OUT_TYPE>(ups, i);
  };
  return make_pair(one(0), one(1));
}

// The end of a branch in the epilogue of int8_gemm.cu: x + gate·y, so that y never reaches memory.
#pragma once
#include "streaming.cuh"
#include "types.cuh"

// Needs OUT_TYPE and GATE_TYPE. Rows are aligned, and N is a multiple of 8.
struct Residual {
  const u16* x;  // (M, N)
  const u8* gate;
  u32 gate_stride, repeat;  // the bytes from one row of it to the next, and the tokens that share one

  // Of a warp's 16 rows, which it will need once the next tile has begun.
  __device__ void fetch_ahead(int row, int column, int m, int n) const {
    const u32 lane = threadIdx.x % 32;
    const u16* from = x + u64(min(row + lane / 2, m - 1u)) * n;
#pragma unroll
    for (int i = 0; i < TILE_N; i += 128) prefetch(from + min(column + i + lane % 2 * 64, n - 1u));
  }

  // Eight columns of one token, as they are loaded.
  struct Terms {
    uint4 x, gate[GATE_TYPE == FLOAT32 ? 2 : 1];

    __device__ uint4 operator()(uint4 y) const {
      const u32 *stream = &x.x, *gains = &gate[0].x, *branch = &y.x;
      const auto sum = [&](int i) {
        constexpr int EACH = 4 / BYTES<GATE_TYPE>;
        const float gain = GATE_TYPE == ABSENT ? 1 : element<GATE_TYPE>(gains[i / EACH], i % EACH);
        return fmaf(gain, element<OUT_TYPE>(branch[i / 2], i % 2),
                    element<OUT_TYPE>(stream[i / 2], i % 2));
      };
      const auto pair = [&](int i) { return make_pair(sum(i), sum(i + 1)); };
      return {pair(0), pair(2), pair(4), pair(6)};
    }
  };

  __device__ Terms load(u32 row, u32 column, u32 n) const {
    Terms terms{load_once(x + u64(row) * n + column)};
    const u8* gains = gate + u64(row / repeat) * gate_stride + column * BYTES<GATE_TYPE>;
#pragma unroll
    for (int i = 0; i < BYTES<GATE_TYPE> / 2; ++i) terms.gate[i] = load_cached(gains + 16 * i);
    return terms;
  }
};

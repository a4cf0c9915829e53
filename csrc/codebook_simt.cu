// A few tokens of any float type against any shape: a warp owns one output, and multiplies in fp32.
//
// Lanes take four columns each in turn. A block serves TOKENS tokens.
#include "codebook.cuh"

constexpr int PIECE = 4;
constexpr bool ALIGNED = K % PIECE == 0;

struct alignas(ALIGNED ? PIECE * sizeof(INPUT) : sizeof(INPUT)) Piece {
  INPUT values[PIECE];
};

// Zeros beyond the end of the token.
__device__ inline Piece piece_at(const INPUT* token, int column) {
  if (column + PIECE <= K) return *reinterpret_cast<const Piece*>(token + column);
  Piece piece = {};
#pragma unroll
  for (int i = 0; i < K % PIECE; ++i)
    if (column < K) piece.values[i] = token[column + i];
  return piece;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) codebook_simt(const Arguments arguments) {
  const int lane = threadIdx.x % 32, output = blockIdx.x * WARPS + threadIdx.x / 32;
  const int first_token = blockIdx.y * TOKENS;
  await_previous_kernel();
  if (output >= N) return;
  const Codebook codebook(arguments.centroids);
  const Epilogue epilogue(arguments, output);

  float sums[TOKENS] = {};
#pragma unroll 8
  for (int start = 0; start < K; start += 32 * PIECE) {
    const int column = start + lane * PIECE;
    const u32 indices = indices_at<PIECE, ALIGNED>(arguments.indices, Offset(output) * K + column);
    float weights[PIECE];
#pragma unroll
    for (int i = 0; i < PIECE; ++i) weights[i] = codebook[indices >> i * BITS];
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const u64 row = min(first_token + token, arguments.m - 1);
      const Piece x = piece_at(arguments.x + row * K, column);
#pragma unroll
      for (int i = 0; i < PIECE; ++i)
        sums[token] = fmaf(weights[i], to_float(x.values[i]), sums[token]);
    }
  }

#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
    const float sum = sum_over_warp(sums[token]);
    if (lane == 0 && first_token + token < arguments.m)
      arguments.y[u64(first_token + token) * N + output] = from_float<OUTPUT>(epilogue(sum));
  }
}

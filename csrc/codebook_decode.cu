// Writes the whole (N, K) weight to `y`, each value rounded once; or, for int8 centroids, those
// themselves, and each row's scale to `scales`.
//
// The matrix is taken as flat, so any shape works. A thread writes 16 bytes in each of PASSES
// passes, so that a warp's stores are contiguous.
#include "codebook.cuh"

constexpr int THREADS = 32 * WARPS, PIECE = 16 / sizeof(OUTPUT);
constexpr Offset WEIGHTS = Offset(N) * K;

extern "C" __global__ void __launch_bounds__(THREADS) codebook_decode(const Arguments arguments) {
  const auto first_in = [](int pass) {
    return ((Offset(blockIdx.x) * PASSES + pass) * THREADS + threadIdx.x) * PIECE;
  };
  const auto norm_at = [&](Offset at) {
    return INTEGER ? 1.f : to_float(arguments.norms[min(at, WEIGHTS - 1) / K]);
  };

  await_previous_kernel();
  const Codebook codebook(arguments.centroids);
  u64 indices[PASSES];
  float norms[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    indices[pass] = indices_at<PIECE, true>(arguments.indices, first_in(pass));
    norms[pass] = norm_at(first_in(pass));
  }
  if (INTEGER)
    for (u32 row = blockIdx.x * THREADS + threadIdx.x; row < N; row += gridDim.x * THREADS)
      arguments.scales[row] = to_float(arguments.norms[row]) * *arguments.step;

#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const Offset first = first_in(pass);
    float values[16];
    u32 bytes[16];
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const auto centroid = codebook[indices[pass] >> i * BITS];
      if (INTEGER) bytes[i] = centroid;
      else values[i] = centroid * (K % PIECE ? norm_at(first + i) : norms[pass]);
    }
    const uint4 piece = INTEGER ? vector_of_bytes(bytes) : vector_of<OUTPUT>(values);
    if (first + PIECE <= WEIGHTS) {
      *reinterpret_cast<uint4*>(arguments.y + first) = piece;
    } else if (first < WEIGHTS) {
#pragma unroll
      for (int i = 0; i < int(WEIGHTS % PIECE); ++i)
        arguments.y[first + i] = reinterpret_cast<const OUTPUT*>(&piece)[i];
    }
  }
}

// Adds up the rows of each token's pairs, each times its share, in the order of its choices, and
// then any residual. A block has a token, whose row is VECTORS × 8 values of OUT_TYPE.
#include "experts.cuh"

struct Arguments {
  const uint4* sorted;
  const int* places;
  const void* shares;  // of SHARE_TYPE
  const uint4* residual;
  uint4* y;
};

__device__ inline void add(float (&sums)[8], uint4 values, float share) {
  const u32 words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += share * element<OUT_TYPE>(words[i / 2], i % 2);
}

extern "C" __global__ void __launch_bounds__(THREADS) experts_sum(const Arguments arguments) {
  const u64 token = blockIdx.x;
  await_previous_kernel();
  if (arguments.residual) release_next_kernel();
  for (u32 vector = threadIdx.x; vector < VECTORS; vector += THREADS) {
    uint4 rows[TOP_K] = {};
    float shares[TOP_K], sums[8] = {};
#pragma unroll
    for (int choice = 0; choice < TOP_K; ++choice) {
      const int place = arguments.places[token * TOP_K + choice];
      const u32 bits = load_bits<SHARE_TYPE>(arguments.shares, token * TOP_K + choice);
      shares[choice] = place < 0 ? 0 : element<SHARE_TYPE>(bits);
      if (place >= 0) rows[choice] = arguments.sorted[u64(place) * VECTORS + vector];
    }
#pragma unroll
    for (int choice = 0; choice < TOP_K; ++choice) add(sums, rows[choice], shares[choice]);
    if (arguments.residual) add(sums, arguments.residual[token * VECTORS + vector], 1.f);
    arguments.y[token * VECTORS + vector] = {
        make_pair(sums[0], sums[1]), make_pair(sums[2], sums[3]), make_pair(sums[4], sums[5]),
        make_pair(sums[6], sums[7])};
  }
}

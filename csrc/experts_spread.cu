// Copies each token's row of VECTORS × 16 bytes, and its scale if it has one, to the places of its
// pairs. A block has a token, and turns its ranks into those places: −1 for no expert.
#include "experts.cuh"

struct Arguments {
  const uint4* x;
  const float* scales;
  const u64* chosen;
  const u32* starts;
  int* places;
  uint4* sorted;
  float* sorted_scales;
};

extern "C" __global__ void __launch_bounds__(THREADS) experts_spread(const Arguments arguments) {
  __shared__ int places[TOP_K];
  const u64 token = blockIdx.x;
  await_previous_kernel();
  release_next_kernel();
  if (threadIdx.x < TOP_K) {
    const u64 pair = token * TOP_K + threadIdx.x, expert = arguments.chosen[pair];
    const int place = expert < EXPERTS ? arguments.starts[expert] + arguments.places[pair] : -1;
    places[threadIdx.x] = arguments.places[pair] = place;
    if (arguments.scales && place >= 0) arguments.sorted_scales[place] = arguments.scales[token];
  }
  __syncthreads();
  for (u32 vector = threadIdx.x; vector < VECTORS; vector += THREADS) {
    const uint4 value = arguments.x[token * VECTORS + vector];
#pragma unroll
    for (int choice = 0; choice < TOP_K; ++choice)
      if (places[choice] >= 0) arguments.sorted[u64(places[choice]) * VECTORS + vector] = value;
  }
}

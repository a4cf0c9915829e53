// Finds each pair's place in the order of the experts, and cuts that into groups of up to TOKENS.
//
// A block has an expert. It counts the pairs of all of them, and so waits for no other block. The
// order of an expert's own pairs is left to chance: no result depends on a token's column.
#include "experts.cuh"

constexpr int AT_ONCE = 8;  // loads of a thread

struct Arguments {
  const u64* chosen;
  u32 *ranks, *starts;  // of a pair among its expert's; of an expert's pairs
  Group* groups;
  u32 pairs, count;  // of the groups, which is enough for any routing
};

extern "C" __global__ void __launch_bounds__(THREADS) experts_sort(const Arguments arguments) {
  __shared__ u32 counts[EXPERTS];
  const u32 own = blockIdx.x;
  for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  __syncthreads();
  await_previous_kernel();
  release_next_kernel();

  for (u32 first = threadIdx.x; first < arguments.pairs; first += AT_ONCE * THREADS) {
    u64 experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 pair = first + i * THREADS;
      experts[i] = pair < arguments.pairs ? arguments.chosen[pair] : EXPERTS;
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (experts[i] >= EXPERTS) continue;
      const u32 rank = atomicAdd(&counts[experts[i]], 1);
      if (experts[i] == own) arguments.ranks[first + i * THREADS] = rank;
    }
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  const auto groups_of = [&](u32 expert) { return (counts[expert] + TOKENS - 1) / TOKENS; };
  u32 start = 0, first_group = 0;
  for (u32 expert = threadIdx.x; expert < own; expert += 32)
    start += counts[expert], first_group += groups_of(expert);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    start += __shfl_xor_sync(~0u, start, distance);
    first_group += __shfl_xor_sync(~0u, first_group, distance);
  }
  if (threadIdx.x == 0) arguments.starts[own] = start;
  const u32 end = start + counts[own];
  const u32 written = own == EXPERTS - 1 ? arguments.count - first_group : groups_of(own);
  for (u32 i = threadIdx.x; i < written; i += 32) {
    const u32 first = min(start + i * TOKENS, end);
    arguments.groups[first_group + i] = {own, int(first), int(min(first + TOKENS, end))};
  }
}

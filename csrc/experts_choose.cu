// A router's choice: the TOP_K largest of each row's logits, the first among equals, and their
// softmax. With RENORMALIZES that is over the chosen ones, and else over all.
//
// A block has a token, and a thread has an expert, whose rank is the number of those that beat it.
#include "experts.cuh"

struct Arguments {
  const void* logits;  // of LOGIT_TYPE
  u64* chosen;
  float* shares;
};

// Floats as integers of the same order, which has a place for NaN too. Its own inverse.
__device__ inline int ordered(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

extern "C" __global__ void experts_choose(const Arguments arguments) {
  __shared__ __align__(16) int keys[2][EXPERTS];  // by expert, and by rank
  const u32 expert = min(threadIdx.x, EXPERTS - 1u);
  await_previous_kernel();
  release_next_kernel();
  const u32 bits = load_bits<LOGIT_TYPE>(arguments.logits, u64(blockIdx.x) * EXPERTS + expert);
  const int key = ordered(__float_as_int(element<LOGIT_TYPE>(bits) + 0.f));  // −0 equals 0
  if (threadIdx.x < EXPERTS) keys[0][expert] = key;
  __syncthreads();

  int rank = 0;
#pragma unroll 32
  for (u32 other = 0; other < EXPERTS; ++other)
    rank += keys[0][other] > key || (keys[0][other] == key && other < expert);
  if (threadIdx.x < EXPERTS) keys[1][rank] = key;
  __syncthreads();

  const auto weight = [&](int key) {
    return __expf(__int_as_float(ordered(key)) - __int_as_float(ordered(keys[1][0])));
  };
  float total = 0;
  for (int i = threadIdx.x % 32; i < (RENORMALIZES ? TOP_K : EXPERTS); i += 32)
    total += weight(keys[1][i]);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  if (threadIdx.x >= EXPERTS || rank >= TOP_K) return;
  arguments.chosen[u64(blockIdx.x) * TOP_K + rank] = expert;
  arguments.shares[u64(blockIdx.x) * TOP_K + rank] = weight(key) / total;
}

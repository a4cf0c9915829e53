// Packed integer weights to an int8 matrix. Each of THREADS threads takes DEPTH runs.
#include "packed_ints.cuh"
#include "streaming.cuh"

struct Arguments {
  Packed packed;
  uint4* out;
  u32 runs;  // in all
};

extern "C" __global__ void __launch_bounds__(THREADS) int8_unpack(const Arguments arguments) {
  const u32 first = blockIdx.x * DEPTH * THREADS + threadIdx.x;
  await_previous_kernel();
  release_next_kernel();
  Run runs[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    const u32 index = min(first + i * THREADS, arguments.runs - 1);
    runs[i].load(arguments.packed, index / RUNS, index % RUNS);
  }
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    const u32 index = min(first + i * THREADS, arguments.runs - 1);  // the last may be written twice
    arguments.out[index] = runs[i].decode(index % RUNS);
  }
}

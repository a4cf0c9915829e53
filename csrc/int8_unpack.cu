// Packed integer weights to an int8 matrix. Each of THREADS threads takes DEPTH runs.
#include "packed_ints.cuh"
#include "streaming.cuh"

struct Arguments {
  Packed packed;
  uint4* out;
  u32 runs;       // in all
  u32 is_beside;  // the previous kernel has waited for all before it, and shares no memory with
                  // this
};

extern "C" __global__ void __launch_bounds__(THREADS) int8_unpack(const Arguments arguments) {
  const u32 first = blockIdx.x * DEPTH * THREADS + threadIdx.x;
  if (!arguments.is_beside) await_previous_kernel();
  release_next_kernel();
  Run runs[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    const u32 index = min(first + i * THREADS, arguments.runs - 1);
    runs[i].load(arguments.packed, index / RUNS, index % RUNS);
  }
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    const u32 index =
        min(first + i * THREADS, arguments.runs - 1);  // the last may be written twice
    arguments.out[index] = runs[i].decode(index % RUNS);
  }
  // The next kernel waits for this one alone, which therefore must not end first.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}

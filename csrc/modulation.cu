// out[chunk, row, :] = parameters[row, chunk, :] + table[chunk, :], added in fp32 and rounded once.
//
// A block takes 8·THREADS·DEPTH columns of one chunk of one row. Defined by the host, beside those:
// D, CHUNKS, BF16, PARAMETERS_TYPE and TABLE_TYPE.
#include "rows.cuh"
#include "streaming.cuh"

constexpr u32 PIECES = (D - 1) / (8 * THREADS * DEPTH) + 1;

struct Arguments {
  const void *parameters, *table;
  void* out;
  u64 rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) modulation(const Arguments arguments) {
  const u32 line = blockIdx.x / PIECES, chunk = line % CHUNKS;
  const auto column = [](int i) {
    return ((blockIdx.x % PIECES * DEPTH + i) * THREADS + threadIdx.x) * 8;
  };
  Eight<PARAMETERS_TYPE> parameters[DEPTH];
  Eight<TABLE_TYPE> table[DEPTH];
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    parameters[i].load(arguments.parameters, u64(line) * D, column(i));
    table[i].load(arguments.table, chunk * D, column(i));
  }
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    const auto sum = [&](int j) { return parameters[i][j] + table[i][j]; };
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = make_pair(sum(2 * j), sum(2 * j + 1));
    store_run<16>(arguments.out, chunk * arguments.rows + line / CHUNKS, column(i), pairs);
  }
}

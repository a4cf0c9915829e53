// Rotated int8 weights to 16-bit ones in the original basis, rounded once. A block owns a row.
#include "rotation.cuh"
#include "rows.cuh"
#include "streaming.cuh"

struct Arguments {
  const void* codes;
  const float* scales;
  void* weight;
};

extern "C" __global__ void __launch_bounds__((D + 1023) / 1024 * 32)
    int8_unrotate(const Arguments arguments) {
  const u64 row = blockIdx.x;
  await_previous_kernel();
  Eight<INT8> codes[4];
#pragma unroll
  for (int run = 0; run < 4; ++run)
    codes[run].load(arguments.codes, row * D, column_before_rotation(run));
  const float scale = arguments.scales[row];

  float values[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) values[i] = codes[i / 8][i % 8];
  rotate_warp(values);

  // Threads with neighbouring runs swap a half each, so that every store fills whole sectors.
  const bool is_second = threadIdx.x / 4 % 2;
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    u32 of_first[4], of_second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* from = values + 16 * run + 2 * i;
      const u32 low = make_pair(from[0] * scale, from[1] * scale);
      const u32 high = make_pair(from[8] * scale, from[9] * scale);
      const u32 received = __shfl_xor_sync(~0u, is_second ? low : high, 4);
      of_first[i] = is_second ? received : low;
      of_second[i] = is_second ? high : received;
    }
    const int column = column_after_rotation(run) - 8 * is_second;
    store_run<16>(arguments.weight, row, column, of_first);
    store_run<16>(arguments.weight, row, column + 16, of_second);
  }
}

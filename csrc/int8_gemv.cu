// Up to 16 int8 tokens times packed integer weights, which are read once and decoded in registers.
//
// A block owns 16 rows of weights, the large operand of mma.m16n8k32; tokens come in PANELS of
// eight. Its WARPS warps split K, and in a step each thread takes DEPTH runs of two rows. The order
// of K inside an mma is free, so runs are used as they lie in memory.
#include "int8_epilogue.cuh"
#include "packed_ints.cuh"
#include "streaming.cuh"

struct Arguments {
  const uint4* a;
  Packed packed;
  const float *a_scales, *b_scales;
  const void* bias;
  void* y;
  u32 m, n;
};

__device__ inline void mma_int8(int (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) int8_gemv(const Arguments arguments) {
  const u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const auto row = [&](u32 index) { return min(blockIdx.x * 16 + index, arguments.n - 1); };
  await_previous_kernel();
  const Channel channel = load_channel(arguments.b_scales, arguments.bias, row(threadIdx.x % 16));

  int sums[PANELS][4] = {};
#pragma unroll 1
  for (u32 first = warp * 4 * DEPTH; first < RUNS; first += WARPS * 4 * DEPTH) {
    const auto inside = [&](int i) {
      return RUNS % (4 * DEPTH) == 0 || first + 4 * i + member < RUNS;
    };
    const auto run = [&](int i) { return inside(i) ? first + 4 * i + member : 0; };
    Run weights[DEPTH][2];
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; ++i)
      weights[i / 2][i % 2].load(arguments.packed, row(quad + i % 2 * 8), run(i / 2));
    __syncwarp();  // keeps the loads together, ahead of their uses
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const uint4 top = weights[i][0].decode(run(i)), bottom = weights[i][1].decode(run(i));
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const u32 token = min(8 * panel + quad, arguments.m - 1);
        const uint4 x = inside(i) ? arguments.a[token * RUNS + run(i)] : uint4{};
        mma_int8(sums[panel], top.x, bottom.x, top.y, bottom.y, x.x, x.y);
        mma_int8(sums[panel], top.z, bottom.z, top.w, bottom.w, x.z, x.w);
      }
    }
  }

  __shared__ int partial[WARPS][8 * PANELS][16 + 4];  // padded against conflicts
#pragma unroll
  for (int i = 0; i < 4 * PANELS; ++i)
    partial[warp][i / 4 * 8 + 2 * member + i % 2][quad + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();

  const u32 column = blockIdx.x * 16 + threadIdx.x % 16;
  for (u32 token = threadIdx.x / 16; token < arguments.m && column < arguments.n;
       token += 2 * WARPS) {
    int sum = 0;
#pragma unroll
    for (int from = 0; from < WARPS; ++from) sum += partial[from][token][threadIdx.x % 16];
    store_output(arguments.y, u64(token) * arguments.n + column,
                 channel(sum, arguments.a_scales[token]));
  }
}

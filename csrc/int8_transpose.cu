// Int8 weights as the backward pass needs them: transposed, since Hopper multiplies int8 only along
// rows, and with the gains that go into the gradient.
//
// N and K are multiples of 16. A block takes 128×128 bytes and a thread 16 rows of four, so that a
// warp reads and writes whole sectors with no help from shared memory.
#include "streaming.cuh"

struct Arguments {
  const u32* matrix;
  const float* scales;
  uint4* transposed;
  float* gains;
  u32 n, k;
};

// A row's scale, or 0 for a row of zeros. Those are stored with a scale of 1, so few need a look.
__device__ inline float gain_of(const Arguments& arguments, u64 row) {
  if (arguments.scales[row] != 1.f) return arguments.scales[row];
  u32 any = 0;
  for (u32 word = 0; word < arguments.k / 4; ++word)
    any |= arguments.matrix[row * (arguments.k / 4) + word];
  return any ? 1.f : 0.f;
}

extern "C" __global__ void __launch_bounds__(256) int8_transpose(const Arguments arguments) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 across = (arguments.k + 127) / 128;
  const u64 column = blockIdx.x % across * 128 + warp % 4 * 32 + lane / 4 * 4;
  const u64 row = blockIdx.x / across * 128 + warp / 4 * 64 + lane % 4 * 16;
  await_previous_kernel();
  release_next_kernel();
  if (const u64 index = u64(blockIdx.x) * 256 + threadIdx.x; index < arguments.n)
    arguments.gains[index] = gain_of(arguments, index);
  if (row >= arguments.n || column >= arguments.k) return;

  u32 words[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = arguments.matrix[((row + i) * arguments.k + column) / 4];
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
    const auto gather = [&](int i) {
      const u32 low = __byte_perm(words[i], words[i + 1], byte / 2 ? 0x7362 : 0x5140);
      const u32 high = __byte_perm(words[i + 2], words[i + 3], byte / 2 ? 0x7362 : 0x5140);
      return __byte_perm(low, high, byte % 2 ? 0x7632 : 0x5410);
    };
    arguments.transposed[((column + byte) * arguments.n + row) / 16] = {gather(0), gather(4),
                                                                        gather(8), gather(12)};
  }
}

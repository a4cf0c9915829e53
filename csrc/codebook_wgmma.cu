// Tens to hundreds of tokens on Hopper, where writing out the decoded weight would cost as much as
// the product. Weights are decoded in registers, as the 64-row operand of wgmma.
//
// A block owns 128 outputs of TOKENS tokens. One thread fetches the tokens, 64 columns to a stage.
// Each of eight warps brings in the indices of its own 16 rows, 128 columns to a "chunk", and
// decodes the next stage's weights while the tensor cores work on this one's.
//
// K is a multiple of 128, and N of 4. The host also defines SUMS: SUM(5), SUM(6) … SUM(TOKENS/2 + 4).
#include "codebook_table.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

constexpr int MULTIPLIERS = WARPS - 4, CHUNKS = K / 128, RING = 5;
constexpr int PITCH = BITS | 1;  // 16-byte vectors from row to row; odd, against bank conflicts
constexpr int STAGE_BYTES = 128 * TOKENS;

using Ring = uint4[RING][16][PITCH];
constexpr int ROOM = (SHARED_BYTES - sizeof(Table) - MULTIPLIERS * sizeof(Ring)) / (STAGE_BYTES + 16);
constexpr int STAGES = ROOM < 8 ? ROOM : 8;

struct Shared {
  u8 tokens[STAGES][STAGE_BYTES];
  Table table;
  Ring rings[MULTIPLIERS];
  u64 full[STAGES], empty[STAGES];
};
extern __shared__ __align__(1024) Shared memory[];

struct MappedArguments {
  TensorMap x;
  Arguments rest;
};

__device__ inline Barrier full(u32 step) { return {shared_address(memory->full + step % STAGES)}; }
__device__ inline Barrier empty(u32 step) { return {shared_address(memory->empty + step % STAGES)}; }
__device__ inline u32 tokens_of(u32 step) { return shared_address(memory->tokens[step % STAGES]); }

// Which of a warp's outputs is in `row` of the mma. This order leaves a thread four neighbours.
__device__ inline u32 output_in(u32 row) { return row % 8 / 2 * 4 + row / 8 * 2 + row % 2; }

#define SPELL(...) #__VA_ARGS__
#define SPELLED(...) SPELL(__VA_ARGS__)

// Starts sums += a·bᵀ.
__device__ inline void wgmma(float (&sums)[TOKENS / 2], u32 (&a)[4], u64 b) {
#define SUM(i) %i
  asm volatile("wgmma.mma_async.sync.aligned.m64n" SPELLED(TOKENS) "k16.f32." HALF "." HALF
               " {" SPELLED(SUMS) "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"
#undef SUM
#define SUM(i) "+f"(sums[i - 5])
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), SUMS);
}

// The thread's two weights among the eight of an `octet` of a chunk.
__device__ inline u32 pair_of(const u32 (&words)[4 * BITS], int octet) {
  const auto window = [&](int bit, int width) {
    const u32 first = words[bit / 32], next = words[(bit / 32 + 1) % (4 * BITS)];
    return bit % 32 + width > 32 ? __funnelshift_r(first, next, bit) : first >> bit % 32;
  };
  const auto look_up = [](u32 keys, u32 bit) { return memory->table[__funnelshift_r(keys, keys, bit - 7)]; };
  const int bit = 8 * BITS * octet, member = threadIdx.x % 4;
  if (PAIRED) return look_up(window(bit, 8 * BITS), 2 * BITS * member);
  const u32 four = member < 2 ? window(bit, 4 * BITS) : window(bit + 4 * BITS, 4 * BITS);
  const u32 first = member % 2 * 2 * BITS;
  return __byte_perm(look_up(four, first), look_up(four, first + BITS), 0x5410);
}

__device__ inline void fetch(const TensorMap& x) {
#pragma unroll 1
  for (int step = 0; step < 2 * CHUNKS; ++step) {
    if (step >= STAGES) empty(step).wait((step / STAGES - 1) % 2);
    full(step).arrive_expecting(STAGE_BYTES);
    load_box<1>(tokens_of(step), x, 128 * step, blockIdx.y * TOKENS, full(step));
  }
}

__device__ inline void multiply(const Arguments& arguments, u32 warp) {
  const u32 lane = threadIdx.x % 32, quad = lane / 4, first_output = 16 * (MULTIPLIERS * blockIdx.x + warp);
  const auto valid_output = [&](u32 row) { return min(first_output + output_in(row), N - 1u); };
  Ring& ring = memory->rings[warp];
  const auto ask_for = [&](u32 chunk) {
#pragma unroll
    for (u32 first = 0; first < 16 * BITS; first += 32) {
      const u32 row = (first + lane) / BITS, vector = (first + lane) % BITS;
      const uint4* from = reinterpret_cast<const uint4*>(arguments.indices) + u64(valid_output(row)) * CHUNKS * BITS;
      if (row < 16 && chunk < CHUNKS)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
                     : : "r"(shared_address(&ring[chunk % RING][row][vector])), "l"(from + vector + chunk * BITS) : "memory");
    }
    asm volatile("cp.async.commit_group;" : : : "memory");
  };

  const TableWriter writer(arguments.centroids);
#pragma unroll
  for (int chunk = 0; chunk < RING - 1; ++chunk) ask_for(chunk);
  const Epilogue top(arguments, valid_output(quad)), bottom(arguments, valid_output(quad + 8));
  const float unit = writer.write(memory->table);
  asm volatile("bar.sync 1, %0;" : : "n"(32 * MULTIPLIERS) : "memory");

  float sums[TOKENS / 2] = {};
#pragma unroll 1
  for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
    asm volatile("cp.async.wait_group %0;" : : "n"(RING - 2) : "memory");
    __syncwarp();
    u32 words[2][4 * BITS];
#pragma unroll
    for (int i = 0; i < 2 * BITS; ++i) {
      const uint4 four = ring[chunk % RING][quad + i % 2 * 8][i / 2];
      u32* to = words[i % 2] + i / 2 * 4;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    ask_for(chunk + RING - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 step = 2 * chunk + half;
      u32 weights[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = pair_of(words[i % 2], 8 * half + i / 2);
      full(step).wait(step / STAGES % 2);
      open_batch();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma(sums, weights[i], matrix_at(tokens_of(step)) + 2 * i);
      close_batch();
      await_batches<1>();
      empty(step - 1).arrive_in(0, lane == 0 && step > 0);
    }
  }
  await_batches<0>();
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum) : : "memory");  // not to be read any sooner

  // Transposed, each 8×8 tile has a token in each quad.
  const u32 output = first_output + lane % 4 * 4;
#pragma unroll
  for (int group = 0; group < TOKENS / 8; ++group) {
    const float* four = sums + 4 * group;
    uint2 pairs = {make_pair(top(four[0], unit), top(four[1], unit)),
                   make_pair(bottom(four[2], unit), bottom(four[3], unit))};
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;\n"
                 "movmatrix.sync.aligned.m8n8.trans.b16 %1, %1;" : "+r"(pairs.x), "+r"(pairs.y));
    const int token = blockIdx.y * TOKENS + 8 * group + quad;
    if (token < arguments.m && output < N) *reinterpret_cast<uint2*>(arguments.y + u64(token) * N + output) = pairs;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    codebook_wgmma(const __grid_constant__ MappedArguments arguments) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    arguments.x.prefetch();
    for (int stage = 0; stage < STAGES; ++stage) full(stage).reset(1), empty(stage).reset(MULTIPLIERS);
    publish_barriers();
  }
  __syncthreads();
  await_previous_kernel();
  if (warp < MULTIPLIERS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply(arguments.rest, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 32 * MULTIPLIERS) fetch(arguments.x);
  }
}

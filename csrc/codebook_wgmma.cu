// Tens to thousands of tokens on Hopper, without writing out the decoded weight, which costs as
// much as 250 tokens do. Weights are decoded in registers, as the 64-row operand of wgmma.
//
// A block owns 128 outputs of TOKENS tokens. One thread fetches the tokens, 64 columns to a stage.
// Each of a team's eight warps brings in the indices of its own 16 rows, 128 columns to a "chunk".
// With many tokens the tensor cores hide the time that a warp takes to decode a stage. With fewer,
// two TEAMS take the chunks in turn, and add up their sums at the end.
//
// BITS is at most 4, K a multiple of 128, and N of 4. The host also defines SUMS, as
// SUM(5), SUM(6) … SUM(TOKENS/2 + 4).
#include "codebook_table.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

constexpr int TEAM_WARPS = 8, MULTIPLIERS = TEAMS * TEAM_WARPS, CHUNKS = K / 128, RING = 4;
constexpr int PENDING = TEAMS == 1;  // batches that run while the same warps decode the next
constexpr int PITCH = BITS | 1;  // 16-byte vectors from row to row; odd, against bank conflicts
constexpr int STAGE_BYTES = 128 * TOKENS;

using Ring = uint4[RING][16][PITCH];
constexpr int ROOM =
    (SHARED_BYTES - sizeof(Table) - MULTIPLIERS * sizeof(Ring)) / (STAGE_BYTES + 16);
constexpr int STAGES = ROOM < 8 ? ROOM : 8;
static_assert(PAIRED && (TEAMS == 1 || STAGES == 8), "a stage must always go to the same team");

struct Shared {
  union {
    u8 tokens[STAGES][STAGE_BYTES];
    float4 traded[TOKENS / 8][32 * TEAM_WARPS];
  };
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
__device__ inline Barrier empty(u32 step) {
  return {shared_address(memory->empty + step % STAGES)};
}
__device__ inline u32 tokens_of(u32 step) { return shared_address(memory->tokens[step % STAGES]); }

__device__ inline void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" : : "n"(32 * MULTIPLIERS) : "memory");
}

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

// The thread's two weights among the eight of an `octet` of a row's chunk.
__device__ inline u32 pair_of(const u32 (&words)[4 * BITS], int octet) {
  const int word = BITS * octet / 4, bit = 8 * BITS * octet % 32;
  const bool straddles = bit + 8 * BITS > 32;
  const u32 keys =
      straddles ? __funnelshift_r(words[word], words[(word + 1) % (4 * BITS)], bit) : words[word];
  const u32 start = (straddles ? 0 : bit) + threadIdx.x % 4 * KEY_BITS;
  return memory->table[__funnelshift_r(keys, keys, start - 7)];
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
  const u32 lane = threadIdx.x % 32, quad = lane / 4, team = warp / TEAM_WARPS % TEAMS;
  const u32 first_output = 16 * (TEAM_WARPS * blockIdx.x + warp % TEAM_WARPS);
  const auto valid_output = [&](u32 row) { return min(first_output + output_in(row), N - 1u); };
  Ring& ring = memory->rings[warp];
  const auto ask_for = [&](u32 turn) {
    const u32 chunk = turn * TEAMS + team;
#pragma unroll
    for (u32 first = 0; first < 16 * BITS; first += 32) {
      const u32 row = (first + lane) / BITS, vector = (first + lane) % BITS;
      const uint4* from = reinterpret_cast<const uint4*>(arguments.indices) +
                          u64(valid_output(row)) * CHUNKS * BITS;
      if (row < 16 && chunk < CHUNKS)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
                     :
                     : "r"(shared_address(&ring[turn % RING][row][vector])),
                       "l"(from + vector + chunk * BITS)
                     : "memory");
    }
    asm volatile("cp.async.commit_group;" : : : "memory");
  };

  const TableWriter writer(arguments.centroids);
#pragma unroll
  for (int turn = 0; turn < RING - 1; ++turn) ask_for(turn);
  const Epilogue top(arguments, valid_output(quad)), bottom(arguments, valid_output(quad + 8));
  const float unit = writer.write(memory->table);
  sync_multipliers();

  float sums[TOKENS / 2] = {};
#pragma unroll 1
  for (u32 turn = 0; turn * TEAMS + team < CHUNKS; ++turn) {
    asm volatile("cp.async.wait_group %0;" : : "n"(RING - 2) : "memory");
    __syncwarp();
    ask_for(turn + RING - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 step = 2 * (turn * TEAMS + team) + half;
      u32 words[2][4 * BITS];  // the other half's are not used, and so not loaded
#pragma unroll
      for (int i = 0; i < 2 * BITS; ++i) {
        const uint4 four = ring[turn % RING][quad + i % 2 * 8][i / 2];
        u32* to = words[i % 2] + i / 2 * 4;
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      }
      u32 weights[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = pair_of(words[i % 2], 8 * half + i / 2);
      full(step).wait(step / STAGES % 2);
      open_batch();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma(sums, weights[i], matrix_at(tokens_of(step)) + 2 * i);
      close_batch();
      await_batches<PENDING>();
      empty(step - PENDING).arrive_in(0, lane == 0 && step >= PENDING);
    }
  }
  await_batches<0>();
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum) : : "memory");  // not to be read any sooner

  // The teams take the groups of eight tokens in turn, and hand each other their sums for them.
  const auto traded = [](int group) -> float4& {
    return memory->traded[group][threadIdx.x % (32 * TEAM_WARPS)];
  };
  if (TEAMS == 2) {
    sync_multipliers();
#pragma unroll
    for (int group = 0; group < TOKENS / 8; ++group)
      if (const float* four = sums + 4 * group; group % 2 != team)
        traded(group) = {four[0], four[1], four[2], four[3]};
    sync_multipliers();
  }

  // Transposed, each 8×8 tile has a token in each quad.
  const u32 output = first_output + lane % 4 * 4;
#pragma unroll
  for (int group = 0; group < TOKENS / 8; ++group) {
    if (group % TEAMS != team) continue;
    float4 four = {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]};
    if (TEAMS == 2) {
      const float4 theirs = traded(group);
      four = {four.x + theirs.x, four.y + theirs.y, four.z + theirs.z, four.w + theirs.w};
    }
    uint2 pairs = {make_pair(top(four.x, unit), top(four.y, unit)),
                   make_pair(bottom(four.z, unit), bottom(four.w, unit))};
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;\n"
                 "movmatrix.sync.aligned.m8n8.trans.b16 %1, %1;" : "+r"(pairs.x), "+r"(pairs.y));
    const int token = blockIdx.y * TOKENS + 8 * group + quad;
    if (token < arguments.m && output < N)
      *reinterpret_cast<uint2*>(arguments.y + u64(token) * N + output) = pairs;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    codebook_wgmma(const __grid_constant__ MappedArguments arguments) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    arguments.x.prefetch();
    for (int stage = 0; stage < STAGES; ++stage)
      full(stage).reset(1), empty(stage).reset(TEAM_WARPS);
    publish_barriers();
  }
  __syncthreads();
  await_previous_kernel();
  if (warp < MULTIPLIERS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(TEAMS == 1 ? 232 : 112));
    multiply(arguments.rest, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x == 32 * MULTIPLIERS) fetch(arguments.x);
  }
}

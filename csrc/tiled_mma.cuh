// The tokens of weight_only_tiled.cu on GPUs other than Hopper. A team copies a chunk of them along
// with its weights, so there is a stage for each slot of the ring, and mma.sync takes them from
// registers.
#pragma once
#include "tiled.cuh"

constexpr int THREADS = 32 * MULTIPLIERS;
static_assert(CLUSTER == 1 && STAGES == RING && STAGE_COLUMNS == CHUNK);

struct TiledArguments {
  Operands operands;
};

struct Tokens {
  const Arguments& arguments;
  const u32 team;

  // Of 16 bytes.
  __device__ u32 address_of(u32 slot, u32 token, u32 vector) const {
    const u32 stage = shared_address(shared().tokens[team][slot]);
    return stage + vector / 8 * BOX_BYTES + token * 128 + (vector % 8 ^ token % 8) * 16;
  }

  __device__ void ask_for(const Tile& tile, u32 turn, u32 slot) const {
    constexpr int VECTORS = 8 * BOXES, AT_ONCE = TEAM_THREADS / VECTORS;  // of a token; tokens
    const u32 vector = threadIdx.x % VECTORS, byte = (chunk_in(turn, team) * VECTORS + vector) * 16;
#pragma unroll
    for (int first = 0; first < TOKENS; first += AT_ONCE) {
      const int token = first + threadIdx.x % TEAM_THREADS / VECTORS;
      const int row = tile.first_token(arguments.m) + token;
      const bool inside = row < arguments.m && (!RAGGED || byte < K * OPERAND_BYTES);
      const u8* from = arguments.x + u64(row) * (K * OPERAND_BYTES) + byte;
      if (TOKENS % AT_ONCE == 0 || token < TOKENS)
        copy_async<16>(address_of(slot, token, vector), from, inside ? 16 : 0);
    }
  }

  __device__ void sync() const { sync_threads<TEAM_THREADS>(2 + team); }

  __device__ void multiply(Sum (&sums)[REPEATS][TOKENS / 2], u32 (&weights)[REPEATS][SLICES][4],
                           u32, u32 slot, int batch) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice += 2)
#pragma unroll
      for (int group = 0; group < TOKENS / 8; ++group) {
        const u32 from =
            address_of(slot, lane % 8, 2 * (batch * SLICES + slice) + lane / 8) + 1024 * group;
        u32 x[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(from));
#pragma unroll
        for (int i = 0; i < 2 * REPEATS; ++i) {
          const u32* a = weights[i % REPEATS][slice + i / REPEATS];
          mma(sums[i % REPEATS] + 4 * group, a[0], a[1], a[2], a[3], x[i / REPEATS * 2],
              x[i / REPEATS * 2 + 1]);
        }
      }
  }

  __device__ void finish(Sum (&)[REPEATS][TOKENS / 2]) const {}
};

__device__ inline bool take_role(const TiledArguments&, u32) { return true; }

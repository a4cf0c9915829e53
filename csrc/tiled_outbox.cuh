// The sums of weight_only_tiled.cu, on their way to y.
#pragma once
#include "tiled.cuh"

// From a warp's sums to memory, a 16×8 tile at a time.
struct Outbox {
  const Arguments& arguments;
  const Link& link;
  const u32 first_output;
  const int first_token;
#if ROUTING
  int end;
#endif
  Epilogue epilogues[2 * REPEATS];

  __device__ Outbox(const Operands& operands, u32 first_output, int first_token, const Tile& tile)
      : arguments(operands.weights[0]), link(operands.link), first_output(first_output),
        first_token(first_token) {
#if ROUTING
    end = tile.group.end;
#endif
#pragma unroll
    for (int strip = 0; strip < 2 * REPEATS; ++strip)
      epilogues[strip] =
          Epilogue(arguments, ROW_OF(tile.group.expert, min(output_of(strip), N - 1u)));
  }

  __device__ u32 output_of(int strip) const {
    return first_output + output_in(8 * strip + threadIdx.x % 32 / 4);
  }

  __device__ void send(const Four& sums, int repeat, int group, float unit) const {
    constexpr int STRIPS = GATED ? 1 : 2;
    constexpr bool TRANSPOSES = OUT_TYPE != FLOAT32 && N % (2 * STRIPS) == 0;
    const u32 lane = threadIdx.x % 32;
    u32 pairs[2] = {};
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = first_token + 8 * group + lane % 4 * 2 + i;
        const float token_scale =
            INTEGER ? __ldg(arguments.token_scales + min(token, END - 1)) : unit;
        values[i] =
            epilogues[2 * repeat + strip](sums.of[2 * strip + i], sums.of[2 + i], token_scale);
        const u32 output = output_of(2 * repeat + strip);
        if (!TRANSPOSES && token < END && output < N)
          store_output(arguments.y, u64(token) * N + output, values[i]);
      }
      if (TRANSPOSES)
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                     : "=r"(pairs[strip]) : "r"(make_pair(values[0], values[1])));
    }
    // Now each quad has a token.
    const int token = first_token + 8 * group + lane / 4;
    const u32 output = first_output + (4 * repeat + lane % 4) * 2 * STRIPS;
    if (!TRANSPOSES || token >= END || output >= N) return;
    u16* to = static_cast<u16*>(arguments.y) + u64(token) * N + output;
    if (RESIDUAL) {
      static_assert(!RESIDUAL || (TRANSPOSES && !GATED), "a residual is read as whole vectors");
      const u16* from = static_cast<const u16*>(link.residual);
      const uint2 added = __ldg(reinterpret_cast<const uint2*>(from + u64(token) * N + output));
      pairs[0] = pair_add(pairs[0], added.x), pairs[1] = pair_add(pairs[1], added.y);
    }
    if (GATED) *reinterpret_cast<u32*>(to) = pairs[0];
    else *reinterpret_cast<uint2*>(to) = {pairs[0], pairs[1]};
  }
};

__device__ inline Four four_of(const Sum* sums, int group) {
  return {{sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]}};
}

// The parts of K take the groups of eight tokens in turn, and each adds up the sums for its own.
__device__ inline void send_together(const Outbox& outbox, const Sum (&sums)[REPEATS][TOKENS / 2],
                                     u32 team, float unit) {
  const u32 thread = threadIdx.x % TEAM_THREADS, own_part = blockIdx.x % SPLIT * TEAMS + team;
  constexpr int GROUPS = (TOKENS / 8 + PARTS - 1) / PARTS;
  Four own[GROUPS][REPEATS] = {};
  sync_threads<32 * MULTIPLIERS>(1);  // the sums take the place of the rings
#pragma unroll
  for (int i = 0; i < TOKENS / 8 * REPEATS; ++i) {
    const int group = i / REPEATS, repeat = i % REPEATS;
    if (group % PARTS == own_part) own[group / PARTS][repeat] = four_of(sums[repeat], group);
    else shared().traded[team][group][repeat][thread] = four_of(sums[repeat], group);
  }
#if SPLIT > 1
  publish_to_cluster();
#else
  sync_threads<32 * MULTIPLIERS>(1);
#endif

  Four totals[GROUPS][REPEATS] = {};
#pragma unroll
  for (int i = 0; i < GROUPS * REPEATS; ++i)
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const u32 group = own_part + i / REPEATS * PARTS;
      if (TOKENS / 8 % PARTS && group >= TOKENS / 8) continue;
      const Four* from = &shared().traded[part % TEAMS][group][i % REPEATS][thread];
#if SPLIT > 1
      from = in_block(part / TEAMS, from);
#endif
      Four theirs = own[i / REPEATS][i % REPEATS];
      if (part != own_part) theirs = *from;
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[i / REPEATS][i % REPEATS].of[j] += theirs.of[j];
    }
#pragma unroll
  for (int i = 0; i < GROUPS * REPEATS; ++i) {
    const u32 group = own_part + i / REPEATS * PARTS;
    if (TOKENS / 8 % PARTS == 0 || group < TOKENS / 8)
      outbox.send(totals[i / REPEATS][i % REPEATS], i % REPEATS, group, unit);
  }
}

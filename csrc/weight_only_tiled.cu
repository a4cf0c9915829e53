// Tens to thousands of tokens, without writing out the decoded weight.
//
// Weights are decoded in registers, as the row operand of the tensor cores, and tokens are its
// columns. A tile is TOKENS tokens of the rows of a team's warps. Each warp copies the codes and
// scales of its own rows to a ring in shared memory, a CHUNK of columns at a time, and so waits for
// no other. A quad then reads a row's codes together, and each of its threads decodes the columns
// that the fragment gives it; so neither the weights nor the tokens are reordered.
//
// Where tiles are too few to fill the card, K is split among a block's TEAMS, and among the SPLIT
// blocks of a cluster. Their sums meet in shared memory, in a fixed order. Otherwise a block may
// walk over several tiles, and fetch for the next while it stores the last.
//
// K is whole runs.
#include "tiled_outbox.cuh"
#include "tiled_weights.cuh"
#if HOPPER
#include "tiled_wgmma.cuh"
#else
#include "tiled_mma.cuh"
#endif

// wgmma still reads one batch's registers while the next is decoded, so the loop must hold two.
constexpr int UNROLLED = HOPPER && CHUNK == BATCH ? 2 : 1;

__device__ inline void multiply(const Operands& operands, u32 warp) {
  const Arguments& arguments = operands.weights[0];
  Tile tile(operands);
  Weights weights(arguments, tile, warp);
  Tokens tokens{arguments, weights.team};
  const auto ask_for = [&](u32 turn, u32 slot) {
    if (turn < TURNS) weights.ask_for(turn, slot), tokens.ask_for(tile, turn, slot);
    close_copies();
  };

  if (!BESIDE || !HOPPER) await_previous_kernel();
  const TableWriter writer(arguments.centroids);
#pragma unroll
  for (int turn = 0; turn < RING - 1; ++turn) ask_for(turn, turn);
  const float unit = writer.write();
  if (TABLE_BYTES) sync_threads<32 * MULTIPLIERS>(1);

  for (bool goes_on = true; goes_on;) {
    const Outbox outbox(operands, weights.first_output, tile.first_token(arguments.m), tile);
    Sum sums[REPEATS][TOKENS / 2] = {};
    Scales scales[2 * REPEATS];
#pragma unroll UNROLLED
    for (u32 turn = 0, slot = 0, spent = RING - 1; turn < TURNS; ++turn) {
      await_copies<RING - 2>();
      tokens.sync();
      ask_for(turn + RING - 1, spent);
#pragma unroll
      for (int batch = 0; batch < CHUNK / BATCH; ++batch) {
        u32 fragments[REPEATS][SLICES][4];
        weights.decode_batch(fragments, scales, turn, slot, batch);
        tokens.multiply(sums, fragments, turn, slot, batch);
      }
      spent = slot, slot = slot + 1 == RING ? 0 : slot + 1;
    }
    goes_on = tile.advance(arguments.m);
    if (goes_on) {
      tokens.sync();
      weights = Weights(arguments, tile, warp);
#pragma unroll
      for (int turn = 0; turn < RING - 1; ++turn) ask_for(turn, turn);
    }
    tokens.finish(sums);

    if (BESIDE) await_previous_kernel();  // long over; for this thread's own sight of its writes
    if constexpr (PARTS > 1) {
      send_together(outbox, sums, weights.team, unit);
    } else {
#pragma unroll
      for (int i = 0; i < TOKENS / 8 * REPEATS; ++i)
        outbox.send(four_of(sums[i % REPEATS], i / REPEATS), i % REPEATS, i / REPEATS, unit);
    }
  }
#if SPLIT * SHARE > 1
  sync_cluster();  // a block must outlive the others' use of its shared memory
#endif
}

#if HOPPER
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) IN_CLUSTERS
    weight_only_tiled(const __grid_constant__ TiledArguments arguments) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
#if ROUTING
  static_assert(ROUTING == SORTED, "a tile is a group");
  if (!BESIDE) await_previous_kernel();
  if (Tile(arguments.operands).group.is_empty()) return await_previous_kernel();
#endif
  if (take_role(arguments, warp)) multiply(arguments.operands, warp);
}

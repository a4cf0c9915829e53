// The weights of weight_only_tiled.cu.
#pragma once
#include "tiled.cuh"

// A warp's rows of a tile, on their way from memory to its fragments.
struct Weights {
  // A "piece" is the bytes of one copy, and LANES lanes share a row's.
  static constexpr int PIECE = TERNARY || ROW_BYTES % 8 ? 4 : ROW_BYTES % 16 ? 8 : 16;
  static constexpr int PIECES = CHUNK_BYTES / PIECE, LANES = PIECES % 8 ? 4 : 8;
  static constexpr int SCALE_COPIES = SCALE_BYTES ? (WARP_ROWS * SCALE_WORDS + 31) / 32 : 0;

  // Where a word's codes are 16 bits, a load can pick out a thread's own, which saves a shift.
  static constexpr bool LOADS_OWN = INTEGER && BITS == 4;

  u32 team, first_output;
#if ROUTING
  u32 expert;
#endif
  // What this thread copies next, and its places in the ring's first slot.
  const u8 *codes[WARP_ROWS * LANES / 32], *scales[SCALE_COPIES + !SCALE_COPIES];
  u32 codes_to, scales_to, codes_from, scales_from;

  // Beyond the matrix, any valid one.
  __device__ u32 weight_row(u32 row) const {
    return ROW_OF(expert, min(first_output + output_in(row), N - 1u)) +
           (GATED && !PAIRED ? row / 8 % 2 * UP_ROW : 0);
  }

  __device__ static const Arguments& owner(const Arguments& first, u32 row) {
    return (&first)[PAIRED ? row / 8 % 2 : 0];
  }

  __device__ Weights(const Arguments& arguments, const Tile& tile, u32 warp)
      : team(warp / TEAM_WARPS % TEAMS),
        first_output(tile.first_output() + warp % TEAM_WARPS * WARP_OUTPUTS) {
#if ROUTING
    expert = tile.group.expert;
#endif
    const u32 lane = threadIdx.x % 32, chunk = chunk_in(0, team);
#pragma unroll
    for (int i = 0; i < WARP_ROWS * LANES / 32; ++i)
      codes[i] = owner(arguments, (32 * i + lane) / LANES).codes +
                 u64(weight_row((32 * i + lane) / LANES)) * ROW_BYTES +
                 (TERNARY ? 0 : chunk * CHUNK_BYTES + lane % LANES * PIECE);
#pragma unroll
    for (int i = 0; i < SCALE_COPIES; ++i)
      scales[i] = owner(arguments, (32 * i + lane) / SCALE_WORDS).group_scales +
                  scale_offset_of_row(weight_row((32 * i + lane) / SCALE_WORDS)) +
                  scale_offset_of_column(chunk * CHUNK + lane % SCALE_WORDS * SPAN);
    const Slot& slot = shared().rings[warp][0];
    codes_to = kept(shared_address(slot.codes[lane / LANES]) + lane % LANES * PIECE);
    scales_to = kept(shared_address(slot.scales) + 4 * lane);
    codes_from = kept(offset_of(slot.codes[lane / 4]));
    scales_from = kept(offset_of(slot.scales[lane / 4]));
  }

  // Turn after turn. Beyond the end of a row, codes are left as they are, and scales are zeros.
  __device__ void ask_for(u32 turn, u32 slot) {
    const u32 lane = threadIdx.x % 32, chunk = chunk_in(turn, team);
#pragma unroll
    for (int i = 0; i < WARP_ROWS * LANES / 32; ++i) {
#pragma unroll
      for (int first = 0; first < PIECES; first += LANES) {
        const u32 piece = first + lane % LANES, index = chunk * PIECES + piece;
        if ((PIECES % LANES && piece >= PIECES) || (RAGGED && index >= K * BITS / 8 / PIECE))
          continue;
        const u32 to = codes_to + slot * sizeof(Slot) + 32 / LANES * i * 16 * PITCH + first * PIECE;
        if constexpr (TERNARY)
          *static_cast<u32*>(__cvta_shared_to_generic(to)) = ternary_word(codes[i], index);
        else
          copy_async<PIECE>(to, codes[i] + first * PIECE);
      }
      if (!TERNARY) codes[i] = kept(codes[i] + TEAMS * CHUNK_BYTES);
    }
#pragma unroll
    for (int i = 0; i < SCALE_COPIES; ++i) {
      // A copy is an aligned word, of which a lone 16-bit scale is either half.
      const u32 skew = DECODER == FROM_INT4 ? u64(scales[i]) % 4 : 0;
      const bool inside = !RAGGED || chunk * CHUNK + lane % SCALE_WORDS * SPAN < K;
      const u32 read = !inside ? 0 : DECODER == FROM_INT4 && N * (K / SPAN) % 2 ? 2 + skew : 4;
      if (32 * i + lane < WARP_ROWS * SCALE_WORDS)
        copy_async<4>(scales_to + slot * sizeof(Slot) + 128 * i, scales[i] - skew, read);
      scales[i] = kept(scales[i] + TEAMS * scale_offset_of_column(CHUNK));
    }
  }

  // `scales` lasts from one batch to the next, as a group may.
  __device__ void decode_batch(u32 (&weights)[REPEATS][SLICES][4], Scales (&scales)[2 * REPEATS],
                               u32 turn, u32 slot, int batch) const {
    const uint4* codes = reinterpret_cast<const uint4*>(memory + codes_from + slot * sizeof(Slot));
    const u32* scale_words =
        reinterpret_cast<const u32*>(memory + scales_from + slot * sizeof(Slot));
#pragma unroll
    for (int strip = 0; strip < 2 * REPEATS; ++strip) {
      const u32 row = 8 * strip + threadIdx.x % 32 / 4;
      u32 words[CHUNK_BYTES / 4];  // other batches' are not used, and so not loaded
#pragma unroll
      for (int i = 0; i < CHUNK_BYTES / 16; ++i) {
        const uint4 four = codes[8 * strip * PITCH + i];
        words[4 * i] = four.x, words[4 * i + 1] = four.y;
        words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
      }
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        const int column = batch * BATCH + slice * 8 * WORD_COLUMNS;
        if (SCALE_BYTES && column % SCALED == 0) {
          const u32 offset = u32(scale_offset_of_row(weight_row(row))) +
                             scale_offset_of_column(column) +
                             chunk_in(turn, team) * scale_offset_of_column(CHUNK);
          scales[strip] =
              Scales(scale_words[8 * strip * SCALE_WORDS + column / SPAN] >> offset % 4 * 8);
        }
        const u16* own = reinterpret_cast<const u16*>(codes + 8 * strip * PITCH) + threadIdx.x % 4;
        const u32 halves[] = {own[column / 4], own[column / 4 + 4]};
        const uint2 two = LOADS_OWN ? decode<2>(halves, scales[strip], 0, 0)
                                    : decode<4>(words + column / 32 * BITS, scales[strip],
                                                column % 32 / WORD_COLUMNS, threadIdx.x % 4);
        weights[strip / 2][slice][strip % 2] = two.x;
        weights[strip / 2][slice][strip % 2 + 2] = two.y;
      }
    }
  }
};

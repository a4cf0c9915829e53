// Packed integer weights to an int8 matrix. Each of THREADS threads takes DEPTH pieces of 16
// columns. An odd BITS needs K a multiple of 32, so that rows are whole words.
#include "decoder.cuh"

constexpr u32 PIECES = K / 16;  // in a row
constexpr int WORDS = (BITS + 1) / 2;

struct Arguments {
  const u8 *codes, *ratios;
  uint4* out;
  u32 pieces;     // in all
  u32 is_beside;  // the previous kernel has waited for all before it, and shares no memory
};

struct Piece {
  alignas(16) u32 words[WORDS];
  u32 ratio;

  __device__ void load(const Arguments& arguments, u32 index) {
    const u32 row = index / PIECES, piece = index % PIECES;
    const u8* codes = arguments.codes + u64(row) * ROW_BYTES;
    const u32* from = reinterpret_cast<const u32*>(codes) + piece * BITS / 2;
    if constexpr (TERNARY) {
      words[0] = ternary_word(codes, piece);
    } else if constexpr (BITS == 8) {
      *reinterpret_cast<uint4*>(words) = *reinterpret_cast<const uint4*>(from);
    } else if constexpr (BITS == 4) {
      *reinterpret_cast<uint2*>(words) = *reinterpret_cast<const uint2*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] = from[i];
    }
    const u8* ratios =
        arguments.ratios + scale_offset_of_row(row) + scale_offset_of_column(16 * piece);
    ratio = GROUP ? *reinterpret_cast<const u32*>(ratios) : 0;
  }

  // With an odd BITS, every other piece starts in the middle of a word.
  __device__ uint4 decoded(u32 index) const {
    u32 codes[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      codes[i] = __funnelshift_r(words[i], i + 1 < WORDS ? words[i + 1] : 0, index * BITS % 2 * 16);
    const Scales scales(ratio);
    const uint2 low = decode<1>(codes, scales, 0, 0), high = decode<1>(codes, scales, 2, 0);
    return {low.x, low.y, high.x, high.y};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) int8_unpack(const Arguments arguments) {
  const auto index = [&](int i) {  // the last may be written twice
    return min((blockIdx.x * DEPTH + i) * THREADS + threadIdx.x, arguments.pieces - 1);
  };
  if (!arguments.is_beside) await_previous_kernel();
  release_next_kernel();
  Piece pieces[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) pieces[i].load(arguments, index(i));
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) arguments.out[index(i)] = pieces[i].decoded(index(i));
  // The next kernel waits for this one alone, which therefore must not end first.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}

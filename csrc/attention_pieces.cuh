// How attention_quantize.cu holds tokens in registers, and rotates them. A token of D channels is
// sixteen pieces, and a quad has two tokens, as an mma's rows lie.
#pragma once
#include "attention_e4m3.cuh"
#include "streaming.cuh"
#include "types.cuh"

constexpr int PIECE = D / 16;  // channels

__device__ inline u32 quad() { return threadIdx.x % 32 / 4; }
__device__ inline u32 member() { return threadIdx.x % 4; }

// Of two magnitudes. A NaN wins.
__device__ inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

struct alignas(PIECE * BYTES<IN_TYPE> < 16 ? 8 : 16) Piece {
  static constexpr int PER_WORD = 4 / BYTES<IN_TYPE>;
  u32 words[PIECE / PER_WORD];

  __device__ static Piece at(const u8* token, u32 index) {
    return reinterpret_cast<const Piece*>(token)[index];
  }

  __device__ float operator[](int i) const {
    return element<IN_TYPE>(words[i / PER_WORD], i % PER_WORD);
  }
};

// ConvRot's rotation of 64 has a factor for each base-4 digit, which is negative where the digits
// of a row and a column are opposite. Tensor cores take the low two, and a thread takes the top one.
// With 128 channels, the sums of neighbours are rotated by themselves, and so are their differences.
struct Rotated {
  static constexpr int WAYS = D / 64;
  float values[2][4][PIECE];  // by token and by quarter, of which a thread has one piece

  // `x(token, quarter, i)` gives the thread's values in that order too.
  template <class Values>
  __device__ explicit Rotated(const Values& x) {
#pragma unroll
    for (int part = 0; part < 4; ++part)
#pragma unroll
      for (int way = 0; way < WAYS; ++way) {
        const auto one = [&](int row, int i) {
          if (WAYS == 1) return x(row, part, i);
          return x(row, part, 2 * i) + (way ? -1 : 1) * x(row, part, 2 * i + 1);
        };
        const auto pair = [&](int row, int i) { return make_pair(one(row, i), one(row, i + 1)); };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float sums[4] = {};
          mma(sums, pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2), entries(0, half), entries(2, half));
#pragma unroll
          for (int i = 0; i < 4; ++i) values[i / 2][part][(2 * half + i % 2) * WAYS + way] = sums[i];
        }
      }
#pragma unroll
    for (int i = 0; i < 2 * PIECE; ++i) {
      const auto at = [&](int part) -> float& { return values[i / PIECE][part][i % PIECE]; };
      const float outer = at(0) + at(3), inner = at(1) + at(2);
      const float first = at(0) - at(3), second = at(1) - at(2);
      at(0) = inner + first, at(3) = inner - first, at(1) = outer + second, at(2) = outer - second;
    }
  }

  // Two of ±1/8, for a thread's inputs `i` and the next. A thread gets the outputs of its own piece.
  __device__ static u32 entries(u32 i, u32 half) {
    const u32 digit = 2 * half + quad() % 2, flips = (member() ^ quad() / 2) == 3;
    return 0x3E003E00 | (flips ^ (i ^ digit) == 3) << 15 | (flips ^ (i + 1 ^ digit) == 3) << 31;
  }

  __device__ float largest(int row) const {
    float size = 0;
#pragma unroll
    for (int i = 0; i < 4 * PIECE; ++i) size = larger(size, values[row][i / PIECE][i % PIECE]);
    return size;
  }

  // As int8. Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits.
  __device__ void store(int row, float factor, u8* token) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      struct alignas(PIECE) { u32 words[PIECE / 4]; } codes;
      const auto code = [&](int i) {
        return __float_as_uint(fmaf(values[row][part][i], factor, 0x1.8p23f));
      };
#pragma unroll
      for (int i = 0; i < PIECE; i += 4)
        codes.words[i / 4] = __byte_perm(__byte_perm(code(i), code(i + 1), 0x40),
                                         __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
      reinterpret_cast<decltype(codes)*>(token)[4 * part + member()] = codes;
    }
  }
};

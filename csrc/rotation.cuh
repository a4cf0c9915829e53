// ConvRot's rotation in blocks of ROTATION (16, 64 or 256), exact up to fp32 sums.
//
// It is one 4×4 matrix applied to each base-4 digit of the column. The tensor cores take two
// digits, while the inputs are still 16-bit; the other two are mixed in fp32 within a thread.
#pragma once
#include "half.cuh"

// Entry (i, j) of the 16×16 matrix that rotates in blocks of `size`: 1, 4 or 16.
__device__ inline float rotation_entry(u32 i, u32 j, int size) {
  const auto factor = [](u32 a, u32 b, bool mixes) {
    return mixes ? (a + b == 3 ? -0.5f : 0.5f) : float(a == b);
  };
  return factor(i % 4, j % 4, size >= 4) * factor(i / 4, j / 4, size >= 16);
}

// Rotates the digit of the index whose place value is STRIDE.
template <int STRIDE, int COUNT>
__device__ inline void rotate_digit(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (i / STRIDE % 4) continue;
    float &a = values[i], &b = values[i + STRIDE];
    float &c = values[i + 2 * STRIDE], &d = values[i + 3 * STRIDE];
    const float sum = (a + b) + (c + d), old_a = a, old_b = b;
    a = fmaf(sum, 0.5f, -d), b = fmaf(sum, 0.5f, -c);
    c = fmaf(sum, 0.5f, -old_b), d = fmaf(sum, 0.5f, -old_a);
  }
}

// A warp rotates 1024 columns. Going in, a thread holds four runs of eight, and each eight lanes
// cover a line of memory. Coming out, it holds two runs of sixteen: the product transposes.
__device__ inline int column_before_rotation(int run, u32 thread = threadIdx.x) {
  return thread / 8 * 256 + run * 64 + thread % 4 * 16 + thread / 4 % 2 * 8;
}
__device__ inline int column_after_rotation(int run, u32 thread = threadIdx.x) {
  return thread / 32 * 1024 + thread % 4 * 256 + run * 128 + thread % 32 / 4 * 16;
}

// Rounds `values` to 16 bits first.
__device__ inline void rotate_warp(float (&values)[32]) {
  const u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  u32 matrix[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 to = quad + i % 2 * 8, from = member + i / 2 * 8;
    matrix[i] = make_pair(rotation_entry(to, from, ROTATION / 16),
                          rotation_entry(to, from + 4, ROTATION / 16));
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float sums[4] = {};
    mma(sums, matrix[0], matrix[1], matrix[2], matrix[3], make_pair(values[i], values[8 + i]),
        make_pair(values[16 + i], values[24 + i]));
#pragma unroll
    for (int part = 0; part < 4; ++part) values[8 * part + i] = sums[part];
  }
  rotate_digit<1>(values);
  rotate_digit<4>(values);
}

// Rotates the 16 rows of a warp's mma accumulators, which keep their layout. Rounds them first.
template <int COUNT>
__device__ inline void rotate_accumulators(float (&values)[COUNT]) {
  const u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  u32 matrix[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 to = quad + i / 2 * 8, from = 2 * member + i % 2 * 8;
    matrix[i] = make_pair(rotation_entry(to, from, 16), rotation_entry(to, from + 1, 16));
  }
#pragma unroll
  for (int first = 0; first < COUNT; first += 8) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = make_pair(values[first + 2 * i], values[first + 2 * i + 1]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      mma(sums, pairs[0], pairs[1], pairs[2], pairs[3], matrix[2 * half], matrix[2 * half + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[first + 4 * half + i] = sums[i];
    }
  }
  if constexpr (ROTATION >= 64) rotate_digit<8>(values);
  if constexpr (ROTATION == 256) rotate_digit<32>(values);
}

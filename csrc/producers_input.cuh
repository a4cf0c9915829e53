// The arguments of producers.cu, and which of their columns each thread reads and writes.
#pragma once
#include "rotation.cuh"
#include "rows.cuh"

enum Source { PLAIN, LAYER, RMS, GELU, SWIGLU };
enum Sharing { BY_ALL, BY_SOME, BY_NONE };  // of a scale or shift, among the rows
enum Output { TO_FLOAT, TO_INT8, TO_INT4, TO_E4M3, TO_NVFP4 };

constexpr int THREADS = 32 * WARPS, VALUES = 8 * VECTORS;
constexpr int RUN = ROTATION > 1 || OUTPUT == TO_NVFP4 ? 16 : 8;  // consecutive outputs of a thread

// A scale or a shift is its values times `factor`, or plus `table`.
struct TermParts {
  const void *values, *table;
  const float* factor;
};

struct TermRows {
  u64 stride;
  u32 repeat;  // how many rows of x share one of the term
};

struct Arguments {
  const void *x, *up, *gains;
  const float* given_scale;  // or null, for `fixed_scale`
  const void* weight;
  TermParts scale, shift;
  void* codes;
  float* scales;
  u8* block_scales;
  u64 x_stride, up_stride;
  TermRows scale_rows, shift_rows;
  u32 rows;
  float eps, fixed_scale;
  const void* passed;  // of the type of x
  u64 passed_stride;
};

// A producer starts with the rows that the kernel before it wrote last, which may still be in L2.
// Swizzled scales lose more by that than it gains.
constexpr bool BACKWARDS = !LEADS && !SWIZZLED;
__device__ inline u32 own_row() { return BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

__device__ inline int output_column(int run, u32 thread = threadIdx.x) {
  return ROTATION > 1 ? column_after_rotation(run, thread) : (run * THREADS + thread) * RUN;
}

__device__ inline int input_column(int vector, u32 thread = threadIdx.x) {
  if (ROTATION > 1) return column_before_rotation(vector, thread);
  return output_column(vector / (RUN / 8), thread) + vector % (RUN / 8) * 8;
}

// A thread's share of one operand's row.
template <Type TYPE>
struct Share {
  Eight<TYPE> vectors[VECTORS];

  __device__ void load(const void* tensor, u64 start = 0) {
    int first = input_column(0);
    asm("" : "+r"(first));  // opaque, so that the loads share one address and differ by constants
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const int column = first + (input_column(i, 0) - input_column(0, 0));
      __builtin_assume(THREADS * VALUES > D || column < D);
      vectors[i].load(tensor, start, column);
    }
  }

  // The first PASSED columns come from `left`, unless it is null, and the rest from `right`.
  __device__ void load_beside(const void* left, u64 left_at, const void* right, u64 right_at) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const int column = input_column(i);
      const bool is_left = column < PASSED;
      if (left || !is_left)
        vectors[i].load(is_left ? left : right, is_left ? left_at : right_at - PASSED, column);
    }
  }

  __device__ float operator[](int i) const { return vectors[i / 8][i % 8]; }
};

template <Type TYPE, Type TABLE, Sharing SHARING>
struct TermShare {
  Share<TYPE> values;
  Share<TABLE> table;
  float factor;

  __device__ void load(const TermParts& parts, const TermRows& rows) {
    const u32 row = SHARING == BY_SOME ? own_row() / rows.repeat : own_row();
    values.load(parts.values, SHARING == BY_ALL ? 0 : row * rows.stride);
    table.load(parts.table);
    if (TYPE == FLOAT8_E4M3FN) factor = *parts.factor;
  }

  __device__ float operator[](int i) const {
    if (TYPE == FLOAT8_E4M3FN) return __fmul_rn(values[i], factor);
    return TABLE == ABSENT ? values[i] : values[i] + table[i];
  }
};

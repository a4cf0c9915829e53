// From a row of activations to a GEMM's input in one pass: a norm or an activation, modulation,
// channel gains, the rotation and quantization, each of them optional.
//
// A block owns one row and holds it in registers, VECTORS runs of eight a thread.
//
// Defined by the host: D, BF16, SOURCE, GRID, ROTATION, STATIC (the row scale is given), SWIZZLED,
// a type for each operand, and the tuning: WARPS, VECTORS, REGISTERS, EARLY and AHEAD.
#include "grids.cuh"
#include "rotation.cuh"
#include "rows.cuh"
#include "streaming.cuh"

enum Source { PLAIN, LAYER, RMS, GELU, SWIGLU };
enum Grid { TO_FLOAT, TO_INT8, TO_INT4, TO_E4M3, TO_NVFP4 };

constexpr int THREADS = 32 * WARPS, VALUES = 8 * VECTORS;
constexpr int RUN = ROTATION > 1 || GRID == TO_NVFP4 ? 16 : 8;  // consecutive outputs of a thread
constexpr float LIMIT = GRID == TO_INT8 ? 127 : GRID == TO_INT4 ? 7 : GRID == TO_E4M3 ? 448 : 2688;

// A scale or a shift is values·factor + table.
struct Term {
  const void *values, *table;
  const float* factor;
};

struct TermRows {
  u64 stride;
  u32 repeat;  // how many rows of x share one of the term
};

struct Arguments {
  const void *x, *up, *weight;
  Term scale, shift;
  const void* gains;
  const float* given_scale;  // or null, for `fixed_scale`
  void* codes;
  float* scales;
  u8* block_scales;
  u64 x_stride, up_stride;
  TermRows scale_rows, shift_rows;
  u32 rows;
  float eps, fixed_scale;
};

__device__ inline int output_column(int run) {
  return ROTATION > 1 ? column_after_rotation(run) : (run * THREADS + threadIdx.x) * RUN;
}

__device__ inline int input_column(int vector) {
  if (ROTATION > 1) return column_before_rotation(vector);
  return output_column(vector / (RUN / 8)) + vector % (RUN / 8) * 8;
}

// A thread's share of one operand's row.
template <Type TYPE>
struct Share {
  Eight<TYPE> vectors[VECTORS];

  __device__ void load(const void* tensor, u64 start = 0) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      __builtin_assume(THREADS * VALUES > D || input_column(i) < D);
      vectors[i].load(tensor, start, input_column(i));
    }
  }

  __device__ float operator[](int i) const { return vectors[i / 8][i % 8]; }
};

template <Type TYPE, Type TABLE>
struct TermShare {
  Share<TYPE> values;
  Share<TABLE> table;
  float factor;

  __device__ void load(const Term& term, const TermRows& rows) {
    values.load(term.values, rows.stride ? blockIdx.x / rows.repeat * rows.stride : 0);
    table.load(term.table);
    if (TYPE == FLOAT8_E4M3FN) factor = *term.factor;
  }

  __device__ float operator[](int i) const {
    if (TYPE == FLOAT8_E4M3FN) return __fmul_rn(values[i], factor);
    return TABLE == ABSENT ? values[i] : values[i] + table[i];
  }
};

// Rotation can lift a value past the top of fp16. Such a value stays unrounded.
__device__ inline float rounded(float value) {
  if (BF16) return __uint_as_float(make_pair(0.f, value));
  const float result = widen(narrow(value));
  return ROTATION > 1 && isinf(result) ? value : result;
}

template <class Summand>
__device__ inline float row_mean(float (&partials)[WARPS], Summand summand) {
  float sums[4] = {};  // independent chains
#pragma unroll
  for (int i = 0; i < VALUES; ++i) sums[i % 4] += summand(i);
  const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return Divisor(D)(reduce_block(sum, partials, [](float a, float b) { return a + b; }));
}

__device__ inline void normalize(float (&values)[VALUES], float eps) {
  __shared__ float for_mean[WARPS], for_variance[WARPS];
  if (SOURCE == LAYER) {
    const float mean = row_mean(for_mean, [&](int i) { return values[i]; });
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      const bool inside = THREADS * VALUES == D || input_column(i / 8) + (ALIGNED ? 0 : i % 8) < D;
      values[i] -= inside ? mean : 0.f;
    }
  }
  const float variance = row_mean(for_variance, [&](int i) { return values[i] * values[i]; });
  const float factor = __frsqrt_rn(variance + eps);
#pragma unroll
  for (int i = 0; i < VALUES; ++i) values[i] *= factor;
}

// Tanh GELU is also z times a sigmoid: of 2·√(2/π)·(z + 0.044715·z³).
__device__ inline float activate(float z) {
  const float logit = SOURCE == SWIGLU ? z : z * (1.59576912f + 0.0713548163f * z * z);
  return __fdividef(z, 1.f + __expf(-logit));
}

// Brings the row within the grid's range, and returns the scale that undoes this.
__device__ inline float rescale(float (&values)[VALUES], float given) {
  if (STATIC) {
    const float scale = larger(given, 1e-12f), reciprocal = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) values[i] *= reciprocal;
    return scale;
  }
  __shared__ float partials[WARPS];
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < VALUES; ++i) largest[i % 2] = larger(largest[i % 2], fabsf(values[i]));
  const float amax = reduce_block(larger(largest[0], largest[1]), partials, larger);
  const Divisor divide(amax == 0 ? 1.f : larger(Divisor(LIMIT)(amax), 0x1p-100f));
#pragma unroll
  for (int i = 0; i < VALUES; ++i) values[i] = divide(values[i]);
  return divide.value;
}

// The swizzle's padding is written too: columns beyond D hold zeros, and so get a zero scale.
__device__ inline void store_block_scale(const Arguments& arguments, int column, u8 code) {
  if (SWIZZLED && column < (D + 63) / 64 * 64)
    arguments.block_scales[swizzled_offset(blockIdx.x, column / 16, D)] = code;
  if (!SWIZZLED && column < D) arguments.block_scales[u64(blockIdx.x) * (D / 16) + column / 16] = code;
}

__device__ inline void store(const Arguments& arguments, int column, const float* values) {
  constexpr int BITS = GRID == TO_FLOAT ? 16 : GRID == TO_NVFP4 ? 4 : 8;
  u32 words[RUN * BITS / 32];
  float block_scale;
  if constexpr (GRID == TO_NVFP4) {
    float amax = 0.f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) amax = larger(amax, fabsf(values[i]));
    const u8 code = encode_e4m3(Divisor(6)(amax), 0.f);
    store_block_scale(arguments, column, code);
    block_scale = code ? element<FLOAT8_E4M3FN>(code) : 1.f;
  }
#pragma unroll
  for (int i = 0; i < RUN * BITS / 32; ++i) {
    const float* from = values + i * 32 / BITS;
    if constexpr (GRID == TO_FLOAT) words[i] = make_pair(from[0], from[1]);
    if constexpr (GRID == TO_INT8 || GRID == TO_INT4) words[i] = encode_int8(from);
    if constexpr (GRID == TO_NVFP4) words[i] = encode_e2m1(from, block_scale);
    if constexpr (GRID == TO_E4M3)
      words[i] = encode_e4m3(from[0], from[1]) | u32(encode_e4m3(from[2], from[3])) << 16;
  }
  store_run<BITS>(arguments.codes, blockIdx.x, column, words);
}

// Memory would idle while a block computes, so it fetches a row for a block that comes later.
__device__ inline void fetch_ahead(const Arguments& arguments) {
  const u64 row = blockIdx.x + AHEAD;
  if (!AHEAD || threadIdx.x || row >= arguments.rows) return;
  constexpr int SIZE = BYTES<X_TYPE>;
  prefetch(static_cast<const u8*>(arguments.x) + row * arguments.x_stride * SIZE, D * SIZE);
  if (SOURCE == SWIGLU)
    prefetch(static_cast<const u8*>(arguments.up) + row * arguments.up_stride * SIZE, D * SIZE);
}

extern "C" __global__ void __maxnreg__(REGISTERS) producers(const Arguments arguments) {
  __builtin_assume(threadIdx.x < THREADS);
  await_previous_kernel();
  if (LEADS) release_next_kernel();
  const u64 row = blockIdx.x;
  if (SWIZZLED && row >= arguments.rows) {
#pragma unroll
    for (int run = 0; run < VALUES / RUN; ++run) store_block_scale(arguments, output_column(run), 0);
    return;
  }

  Share<X_TYPE> x;
  Share<UP_TYPE> up;
  Share<WEIGHT_TYPE> weight;
  TermShare<SCALE_TYPE, SCALE_TABLE_TYPE> scale;
  TermShare<SHIFT_TYPE, SHIFT_TABLE_TYPE> shift;
  Share<GAINS_TYPE> gains;
  const auto load_parameters = [&] {
    weight.load(arguments.weight);
    scale.load(arguments.scale, arguments.scale_rows);
    shift.load(arguments.shift, arguments.shift_rows);
    gains.load(arguments.gains);
  };
  x.load(arguments.x, row * arguments.x_stride);
  up.load(arguments.up, row * arguments.up_stride);
  if (EARLY) load_parameters();  // hides their latency, and costs registers
  const float given = STATIC && arguments.given_scale ? *arguments.given_scale : arguments.fixed_scale;
  fetch_ahead(arguments);

  float values[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    values[i] = SOURCE == GELU || SOURCE == SWIGLU ? activate(x[i]) : x[i];
    if (SOURCE == SWIGLU) values[i] *= up[i];
  }
  if (SOURCE == LAYER || SOURCE == RMS) normalize(values, arguments.eps);
  if (!EARLY) load_parameters();

#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    float& value = values[i];
    if (WEIGHT_TYPE != ABSENT) value *= weight[i];
    if (SCALE_TYPE != ABSENT) value = fmaf(value, scale[i], value);
    if (SHIFT_TYPE != ABSENT) value += shift[i];
    // The rotation and a 16-bit store round for themselves.
    const bool needs_rounding = GAINS_TYPE != ABSENT || (ROTATION == 1 && GRID != TO_FLOAT);
    if (SOURCE != PLAIN && needs_rounding) value = rounded(value);
    if (GAINS_TYPE != ABSENT) value *= gains[i];
  }
#if ROTATION > 1
  rotate_warp(values);
#pragma unroll
  for (int i = 0; i < VALUES; ++i) values[i] = rounded(values[i]);
#endif

  if (GRID != TO_FLOAT) {
    const float row_scale = rescale(values, given);
    if (threadIdx.x == 0) arguments.scales[row] = row_scale;
  }
#pragma unroll
  for (int run = 0; run < VALUES / RUN; ++run) store(arguments, output_column(run), values + run * RUN);
}

// From a row of activations to a GEMM's input in one pass: a norm or an activation, modulation,
// channel gains, the rotation and quantization, each of them optional.
//
// A block owns one row and holds it in registers, VECTORS runs of eight a thread.
//
// Defined by the host: D, BF16, SOURCE, OUTPUT, ROTATION, STATIC (the row scale is given), SWIZZLED,
// LEADS (our GEMM comes next), PASSED (the first columns, which come from another tensor and skip
// the activation), each operand's type and sharing, and the tuning: WARPS, VECTORS, REGISTERS,
// EARLY and AHEAD.
#include "activation.cuh"
#include "producers_output.cuh"
#include "streaming.cuh"

// Rotation can lift a value past the top of fp16. Such a value stays unrounded.
__device__ inline float rounded(float value) {
  if (BF16) return __uint_as_float(make_pair(0.f, value));
  const float result = widen(narrow(value));
  return ROTATION > 1 && isinf(result) ? value : result;
}

// Few wide rows fit a multiprocessor, and memory would idle while they are worked on. So a block
// fetches into L2 the row of the one that is AHEAD places after it.
__device__ inline void fetch_ahead(const Arguments& arguments) {
  const u32 row = own_row() + (BACKWARDS ? -AHEAD : AHEAD), column = threadIdx.x * VALUES;
  if (row >= arguments.rows || column >= D) return;
  const auto fetch = [&](const void* tensor, u64 stride, u32 at, int bytes) {
    prefetch(static_cast<const u8*>(tensor) + (row * stride + at) * bytes);
  };
  if (column < PASSED) return fetch(arguments.passed, arguments.passed_stride, column, BYTES<X_TYPE>);
  fetch(arguments.x, arguments.x_stride, column - PASSED, BYTES<X_TYPE>);
  if (UP_TYPE != ABSENT) fetch(arguments.up, arguments.up_stride, column - PASSED, BYTES<UP_TYPE>);
}

template <class Summand>
__device__ inline float row_mean(float (&partials)[WARPS], Summand summand) {
  float sums[4] = {};  // independent chains
#pragma unroll
  for (int i = 0; i < VALUES; ++i) sums[i % 4] += summand(i);
  const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return Divisor(D)(block_sum(sum, partials));
}

// Centres the values if need be, and returns the factor that then normalizes them.
__device__ inline float normalize(float (&values)[VALUES], float eps) {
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
  const float estimate = rsqrtf(variance + eps);
  const float miss = fmaf((variance + eps) * estimate, -estimate, 1.f);
  return fmaf(miss, 0.5f * estimate, estimate);  // a Newton step
}

extern "C" __global__ void __maxnreg__(REGISTERS) producers(const Arguments arguments) {
  __builtin_assume(threadIdx.x < THREADS);
  await_previous_kernel();
  if (LEADS) release_next_kernel();
  const u64 row = own_row();
  if (SWIZZLED && row >= arguments.rows) {
#pragma unroll
    for (int run = 0; run < VALUES / RUN; ++run)
      store_block_scale(arguments, output_column(run), 0);
    return;
  }

  Share<X_TYPE> x;
  Share<UP_TYPE> up;
  Share<WEIGHT_TYPE> weight;
  TermShare<SCALE_TYPE, SCALE_TABLE_TYPE, SCALE_SHARING> scale;
  TermShare<SHIFT_TYPE, SHIFT_TABLE_TYPE, SHIFT_SHARING> shift;
  Share<GAINS_TYPE> gains;
  const auto load_parameters = [&] {
    weight.load(arguments.weight);
    scale.load(arguments.scale, arguments.scale_rows);
    shift.load(arguments.shift, arguments.shift_rows);
    gains.load(arguments.gains);
  };
  if (PASSED) {
    x.load_beside(arguments.passed, row * arguments.passed_stride, arguments.x,
                  row * arguments.x_stride);
    up.load_beside(nullptr, 0, arguments.up, row * arguments.up_stride);
  } else {
    x.load(arguments.x, row * arguments.x_stride);
    up.load(arguments.up, row * arguments.up_stride);
  }
  if (AHEAD) fetch_ahead(arguments);
  if (EARLY) load_parameters();  // hides their latency, and costs registers
  const float given =
      STATIC && arguments.given_scale ? *arguments.given_scale : arguments.fixed_scale;

  float values[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    values[i] = SOURCE == GELU || SOURCE == SWIGLU ? activate(x[i], SOURCE == SWIGLU) : x[i];
    if (SOURCE == SWIGLU) values[i] *= up[i];
    if (PASSED && input_column(i / 8) < PASSED) values[i] = x[i];
  }
  const float factor = SOURCE == LAYER || SOURCE == RMS ? normalize(values, arguments.eps) : 1.f;
  if (!EARLY) load_parameters();

#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    float& value = values[i];
    float gain = WEIGHT_TYPE == ABSENT ? factor : factor * weight[i];
    if (SCALE_TYPE != ABSENT) gain = fmaf(gain, scale[i], gain);
    value = SHIFT_TYPE == ABSENT ? value * gain : fmaf(value, gain, shift[i]);
    // The rotation and a 16-bit store round for themselves.
    const bool needs_rounding = GAINS_TYPE != ABSENT || (ROTATION == 1 && OUTPUT != TO_FLOAT);
    if (SOURCE != PLAIN && needs_rounding) value = rounded(value);
    if (GAINS_TYPE != ABSENT) value *= gains[i];
  }
#if ROTATION > 1
  rotate_warp(values);
#pragma unroll
  for (int i = 0; i < VALUES; ++i) values[i] = rounded(values[i]);
#endif

  const Scaling scaling = OUTPUT == TO_FLOAT ? Scaling{} : rescale(values, given);
  if (OUTPUT != TO_FLOAT && threadIdx.x == 0) arguments.scales[row] = scaling.scale;
#pragma unroll
  for (int run = 0; run < VALUES / RUN; ++run)
    store(arguments, output_column(run), values + run * RUN, scaling.factor);
}

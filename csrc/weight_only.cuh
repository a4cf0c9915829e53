// y = act(x·Wᵀ + bias) for a weight that is decoded as it is read: the arguments and the epilogue
// of the weight_only kernels.
//
// Defined by the host, beyond what the decoder needs: N (the outputs), ACTIVATION, the types
// SCALE_TYPE, BIAS_TYPE and OUT_TYPE, WEIGHTS and BESIDE. A gated activation has 2N rows of
// weights, gate rows first, or is PAIRED: two WEIGHTS, whose `Arguments` lie side by side. With
// BESIDE, the kernel before has waited for all before it, and writes no weight; so weights can be
// asked for while it runs.
//
// CLAMPED is gpt-oss's gate, with GATE_ALPHA and GATE_LIMIT. Its gate and up rows alternate.
#pragma once
#include "activation.cuh"
#include "decoder.cuh"
#include "epilogue.cuh"
#include "weight_only_routing.cuh"

enum Activation { NONE, GELU, SWIGLU, GEGLU, CLAMPED };
constexpr bool GATED = ACTIVATION == SWIGLU || ACTIVATION == GEGLU || ACTIVATION == CLAMPED;
constexpr int UP_ROW = ACTIVATION == CLAMPED ? 1 : N;  // how far it is from its gate row
#if ROUTING
#define ROW_OF(expert, output) (expert * N * (1 + GATED) + (output) * (1 + (ACTIVATION == CLAMPED)))
#else
#define ROW_OF(expert, output) output
#endif
#define PAIRED (GATED && WEIGHTS == 2)

// A "run" is the columns that a thread loads at once: whole words of codes, and of decoded weights.
constexpr int RUN = BITS >= 8 ? 128 / BITS : 32, RUNS = K / RUN;
constexpr int RUN_CODES = RUN * BITS / 32, RUN_WORDS = RUN / WORD_COLUMNS;

#if INTEGER
using Sum = int;
#else
using Sum = float;
#endif

struct Arguments {
  const u8* x;
  const float* token_scales;  // if INTEGER
  const u8 *codes, *group_scales;
  const void *row_scales, *centroids;
  const float* scale;  // of the whole weight, or null
  const void* bias;
  void* y;
  int m;
};

struct Link {  // see weight_only_chain.cuh
  const u8* gains;
  const void* residual;
  float eps;
};

struct Operands {
  Arguments weights[WEIGHTS];
  Link link;
#if ROUTING
  Routing routing;
#endif
};

// Turns the sums for one output into its value. Made early, so that its loads are long done.
struct Epilogue {
  u32 row_scales[1 + GATED], biases[1 + GATED];
  float scales[1 + PAIRED];

  __device__ Epilogue() {}
  __device__ Epilogue(const Arguments& arguments, u32 row)
      : scales{arguments.scale ? *arguments.scale : 1.f} {
#pragma unroll
    for (int part = 0; part <= GATED; ++part) {
      const Arguments& own = (&arguments)[PAIRED * part];
      if (PAIRED && part) scales[part] = own.scale ? *own.scale : 1.f;
      row_scales[part] = load_bits<SCALE_TYPE>(own.row_scales, row + !PAIRED * part * UP_ROW);
      biases[part] = load_bits<BIAS_TYPE>(own.bias, row + !PAIRED * part * UP_ROW);
    }
  }

  __device__ float operator()(Sum sum, Sum up_sum, float token_scale) const {
    const auto value = [&](Sum sum, int part) {
      const float row_scale = SCALE_TYPE == ABSENT ? 1.f : element<SCALE_TYPE>(row_scales[part]);
      return Channel{row_scale * scales[PAIRED * part] * SHORTFALL, biases[part]}(sum, token_scale);
    };
    if (ACTIVATION == NONE) return value(sum, 0);
#ifdef GATE_LIMIT
    return clamped_gate(value(sum, 0), value(up_sum, GATED), GATE_ALPHA, GATE_LIMIT);
#endif
    const float active = activate(value(sum, 0), ACTIVATION == SWIGLU);
    return GATED ? active * value(up_sum, GATED) : active;
  }
};

// NVFP4's swizzle keeps the scales of rows r, r + 32, r + 64 and r + 96 side by side. Walking rows
// in this order reads them in whole sectors.
__device__ inline u32 row_in_slot(u32 slot) {
  return DECODER != FROM_NVFP4 ? slot : slot / 128 * 128 + slot % 128 / 4 + slot % 4 * 32;
}

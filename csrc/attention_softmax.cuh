// The softmax of attention.cu. A thread has two rows, over a quarter of the keys that share one
// scale. Score i is in row i / 2 % 2.
//
// Weights are relative to their own tile's peak, and the running sums are brought to each new
// tile's units. That takes one multiply-add a sum, which also adds the tile and scales its values.
#pragma once
#include "attention_e4m3.cuh"
#include "attention_products.cuh"

// As in reference.py. Logits are in powers of two.
constexpr float HIDDEN = -0x1p100f, PEAK = 8;
// A tile that lies further below the highest so far counts as if it lay here, so no sum overflows.
constexpr float DEEPEST = 40;

__device__ inline float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ inline float most_in_row(float value) {
  value = max(value, __shfl_xor_sync(~0u, value, 1));
  return max(value, __shfl_xor_sync(~0u, value, 2));
}

// The highest of a series of exponents, and how far below it the latest is taken to be.
struct Level {
  float most = HIDDEN, depth = 0;

  // Returns the factor that brings a sum to the new units.
  __device__ float move_to(float exponent) {
    const Level old = *this;
    most = max(most, exponent);
    depth = min(most - exponent, DEEPEST);
    return power_of_two((old.most - most) + (depth - old.depth));
  }
};

// A tile's logits. A weight is 2 to the power of value × step + offset.
struct Logits {
  float values[SCORES];
  float peaks[2], steps[2], offsets[2];

  // Where every key is seen as it is, the peak is found among the integers.
  __device__ void take(const int (&scores)[SCORES], const float (&scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int mosts[2];  // in turn, so that neither waits for its own last result
#pragma unroll
      for (int i = 0; i < SCORES / 4; ++i) {
        const int of_two = max(scores[4 * i + 2 * row], scores[4 * i + 2 * row + 1]);
        mosts[i % 2] = i < 2 ? of_two : max(mosts[i % 2], of_two);
      }
      const int most = max(mosts[0], mosts[1]);
      const float own_peak = __fmul_rn(most, scales[row]);  // rounded, so that it cancels
      peaks[row] = most_in_row(own_peak);
      // Beyond this, weights are all or nothing anyway, and the offset's rounding would overflow.
      steps[row] = scales[row] > 4 ? 4 : scales[row];
      offsets[row] = fmaf(-float(most), steps[row], own_peak - peaks[row] + PEAK);
    }
#pragma unroll
    for (int i = 0; i < SCORES; ++i) values[i] = scores[i];
  }

  // `biases` are the tile's. If CUT, the first row sees keys up to `last`, and the second 8 more.
  template <bool CUT>
  __device__ void take(const int (&scores)[SCORES], const float (&scales)[2], const float* biases,
                       int last) {
    const int quarter = threadIdx.x % 4;
    last -= (FP8 ? 4 : 2) * quarter;
    peaks[0] = peaks[1] = HIDDEN;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      const int row = i / 2 % 2, key = (FP8 ? i / 8 * 16 + i / 4 % 2 * 2 : i / 4 * 8) + i % 2;
      const float2 two = reinterpret_cast<const float2*>(biases)[quarter + i / 4 * 4];
      values[i] = fmaf(scores[i], scales[row], i % 2 ? two.y : two.x);
      if (CUT && key - 8 * row > last) values[i] = 2 * HIDDEN;
      peaks[row] = max(peaks[row], values[i]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      peaks[row] = most_in_row(peaks[row]), steps[row] = 1, offsets[row] = PEAK;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) values[i] -= peaks[i / 2 % 2];
  }

  // Rounded, and as the next product reads them. For FP8, the keys were interleaved to suit this.
  //
  // ptxas would issue all the multiply-adds first, and leave the exponentials' unit idle meanwhile.
  // So each eight seem to depend on a weight of the eight before, which is worth 10%.
  __device__ void weigh(u32 (&words)[WORDS]) const {
    float weights[SCORES];  // in the order of `words`
#pragma unroll
    for (int at = 0; at < SCORES; ++at) {
      const int i = FP8 ? at & ~6 | (at & 2) << 1 | (at & 4) >> 1 : at, row = i / 2 % 2;
      const int earlier = at / 8 * 8 - 8 + row * (FP8 ? 4 : 2);
      const float offset = earlier < 0 ? offsets[row] : fmaf(weights[earlier], 0.f, offsets[row]);
      weights[at] = power_of_two(fmaf(values[i], steps[row], offset));
    }
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const float* own = weights + i * (SCORES / WORDS);
      if constexpr (FP8) words[i] = e4m3(own[0], own[1], own[2], own[3]);
      else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(words[i]) : "f"(own[0]), "f"(own[1]));
    }
  }
};

// The sums over the tiles so far, of weighted values and then of weights.
struct Sums {
  float values[MIXED] = {};
  Level logits[2];
  float factors[2], value_factor;  // to the units of the tile that is being mixed

  __device__ void move_to(const float (&peaks)[2], float for_values) {
    factors[0] = logits[0].move_to(peaks[0]), factors[1] = logits[1].move_to(peaks[1]);
    value_factor = for_values;
  }

  __device__ float factor(int i) const {
    return factors[i / 2 % 2] * (i < CHANNELS ? value_factor : 1);
  }

  __device__ void rescale() {
#pragma unroll
    for (int i = 0; i < MIXED; ++i) values[i] *= factor(i);
  }

  __device__ void add(const float (&tile)[MIXED]) {
#pragma unroll
    for (int i = 0; i < MIXED; ++i) values[i] = fmaf(values[i], factor(i), tile[i]);
  }

  // Four neighbouring channels of each 16, since the values' rows were interleaved.
  __device__ void result(int row, float scale, float (&fours)[D / 16][4]) const {
    const float share = 1 / values[CHANNELS + 2 * row];
#pragma unroll
    for (int i = 0; i < D / 4; ++i)
      fours[i / 4][i % 4] = values[i / 2 * 4 + 2 * row + i % 2] * share * scale;
  }
};

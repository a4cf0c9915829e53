// SiLU, and GELU in its tanh form, which is also z times a sigmoid: of 2·√(2/π)·(z + 0.044715·z³).
#pragma once

__device__ inline float activate(float z, bool is_silu) {
  const float logit = is_silu ? z : z * (1.59576912f + 0.0713548163f * z * z);
  return __fdividef(z, 1.f + __expf(-logit));
}

// gpt-oss's. Unlike `fminf`, these comparisons keep a NaN.
__device__ inline float clamped_gate(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return __fdividef(gate, 1.f + __expf(-alpha * gate)) * (up + 1.f);
}

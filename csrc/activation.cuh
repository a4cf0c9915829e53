// SiLU, and GELU in its tanh form, which is also z times a sigmoid: of 2·√(2/π)·(z + 0.044715·z³).
#pragma once

__device__ inline float activate(float z, bool is_silu) {
  constexpr float MINUS_LOG2_E = -1.44269504f;
  const float slope = fmaf(z * z, MINUS_LOG2_E * 0.0713548163f, MINUS_LOG2_E * 1.59576912f);
  float part = z * (is_silu ? MINUS_LOG2_E : slope);
  // `__expf` would spend three more instructions on subnormals, which adding 1 loses anyway.
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(part));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(part) : "f"(1.f + part));
  return z * part;
}

// gpt-oss's. Unlike `fminf`, these comparisons keep a NaN.
__device__ inline float clamped_gate(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return __fdividef(gate, 1.f + __expf(-alpha * gate)) * (up + 1.f);
}

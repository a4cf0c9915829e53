// What the kernels for a mixture of experts share. Each token has chosen TOP_K of the EXPERTS, and
// a token with one of its choices is a "pair". An index that is no expert's adds nothing.
//
// All of them are links of a chain (weight_only_chain.cuh).
#pragma once
#include "streaming.cuh"
#include "types.cuh"

// Neighbouring rows of x and y that go through one expert.
struct alignas(16) Group {
  u32 expert;
  int first_token, end;

  __device__ bool is_empty() const { return first_token >= end; }
};

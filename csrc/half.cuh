// 16-bit floats as raw bits: bf16 if BF16 is 1, else fp16. A "pair" is two of them in a word.
// Inline PTX stands in for the toolkit's headers, which NVRTC may not have.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

__device__ inline float widen(u16 bits) {
  if (BF16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u32 make_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u16 narrow(float value) { return u16(make_pair(value, 0.f)); }

// Subnormals are kept, which the decoders rely on.
__device__ inline u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sm_80 has no bf16 multiply. Adding −0 changes nothing.
__device__ inline u32 pair_mul(u32 a, u32 b) { return pair_fma(a, b, 0x80008000u); }

__device__ inline u32 pair_add(u32 a, u32 b) {
  return pair_fma(a, BF16 ? 0x3F803F80u : 0x3C003C00u, b);
}

// One half of a pair, in both. As the operand of a multiply, this costs no instruction.
__device__ inline u32 twice(u32 pair, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
  return pair;
}

// Four sums += a·b, for a 16×16 tile a and a 16×8 tile b spread over a warp.
__device__ inline void mma(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same for int8, where the tiles are 16×32 and 32×8.
__device__ inline void mma(int* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// (value & mask) | bits in one instruction; the compiler would take two, for two constants.
__device__ inline u32 masked_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

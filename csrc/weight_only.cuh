// The weight-only layouts, their decoders, and the epilogue, for y = act(x·Wᵀ + bias).
//
// Defined by the host: BITS (4 or 8), GROUP, BF16, K, N (the outputs) and ACTIVATION. A gated
// activation has 2N rows of weights, gate rows first.
//
// W4: rows of K/2 bytes, the even column in the low nibble; an E4M3 scale for each 16 columns, in
//     the 128×4 swizzle; one fp32 scale for the tensor. K is a multiple of 32.
// With a GROUP: the same rows, of integers offset by 8; an fp16 scale for each GROUP columns.
// W8: rows of K int8 values; an fp32 scale for each row. K is a multiple of 16.
//
// A "vector" is 16 bytes of one row, and an "octet" is eight consecutive columns.
#pragma once
#include "activation.cuh"
#include "streaming.cuh"
#include "types.cuh"

enum Activation { NONE, GELU, SWIGLU, GEGLU };
constexpr bool GATED = ACTIVATION == SWIGLU || ACTIVATION == GEGLU;
constexpr bool NVFP4 = BITS == 4 && !GROUP;
constexpr int ROW_BYTES = K * BITS / 8;
constexpr int VECTORS = ROW_BYTES / 16;  // in a row
constexpr int OCTETS = 16 / BITS;        // in a vector

struct Arguments {
  const u16* x;
  const u8* codes;
  const u8* block_scales;  // for four bits
  const float* scales;     // unless there is a GROUP
  const u16* bias;  // or null
  u16* y;
  int m;
};

// The swizzle keeps rows r, r + 32, r + 64 and r + 96 side by side. Walking rows in this order
// reads block scales in whole sectors.
__device__ inline u32 row_in_slot(u32 slot) {
  return !NVFP4 ? slot : slot / 128 * 128 + slot % 128 / 4 + slot % 4 * 32;
}

// The two bytes of scales for a vector are at the sum of these offsets.
__device__ inline u64 scale_offset_of_row(u32 row) {
  if constexpr (GROUP) return u64(row) * (2 * K / (GROUP + !GROUP));
  return u64(row / 128) * (512 * ((K + 63) / 64)) + row % 32 * 16 + row % 128 / 32 * 4;
}
__device__ inline u32 scale_offset_of_vector(u32 vector) {
  return GROUP ? vector * 32 / (GROUP + !GROUP) * 2 : vector / 2 * 512 + vector % 2 * 2;
}

// Decoded W4 values are 2⁻⁷ of their true size, which is as large as E4M3's range allows.
constexpr float SHORTFALL = NVFP4 ? 128.f : 1.f;

// Two E4M3 scales as a pair, times 2¹¹⁹ in bf16 and 2⁷ in fp16. They are never negative.
// Or a group's scale, twice.
__device__ inline u32 decode_block_scales(u32 two_bytes) {
  if (GROUP) return make_pair(element<FLOAT16>(two_bytes), element<FLOAT16>(two_bytes));
  const u32 spread = __byte_perm(two_bytes, 0, 0x4140);
  if (BF16) return pair_mul(pair_mul(spread << 4, 0x7F007F00u), 0x77807780u);  // 2¹²⁷, 2¹¹²
  return pair_mul(spread << 7, 0x78007800u);                                   // 2¹⁵
}

__device__ inline u32 scale_bytes_of(const Arguments& arguments, int row, int vector) {
  if (BITS == 8) return 0;
  const u8* at = arguments.block_scales + scale_offset_of_row(row) + scale_offset_of_vector(vector);
  return *reinterpret_cast<const u16*>(at);
}

// An octet of weights as four pairs. The decoders pair whichever columns are cheapest to reach;
// `pair_like_weights` brings activations into the same order.
struct Octet {
  u32 pairs[4];
};

// Pairs (0, 4), (1, 5), (2, 6), (3, 7). With E2M1's sign in the sign bit, and its other bits
// astride the exponent's low end, a bf16 reads as the value times 2⁻¹²⁶ and an fp16 times 2⁻¹⁴.
__device__ inline Octet decode_e2m1(u32 word, u32 scale) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 nibbles = (i < 2 ? word : word >> 8) & (i % 2 ? 0x00F000F0u : 0x000F000Fu);
    // One multiply puts a copy of the nibble at the sign and another at the exponent.
    const u32 tiny = BF16 ? nibbles * (i % 2 ? 0x104u : 0x1040u) & 0x81C081C0u
                          : (nibbles << (i % 2 ? 8 : 12) & 0x80008000u) |
                                (nibbles << (i % 2 ? 5 : 9) & 0x0E000E00u);
    octet.pairs[i] = pair_mul(tiny, scale);
  }
  return octet;
}

// The same pairs, as whole numbers. A nibble is planted in a float whose last place is 1.
__device__ inline Octet decode_int4(u32 word) {
  constexpr u32 BASE = BF16 ? 0x43004300u : 0x64006400u, ONE = BF16 ? 0x3F803F80u : 0x3C003C00u;
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    octet.pairs[i] = pair_fma(masked_or(word >> 4 * i, 0x000F000Fu, BASE), ONE, BASE | 0x80088008u);
  return octet;
}

// Pairs (0, 2), (1, 3), (4, 6), (5, 7). Planted in the fraction of a float whose last place is 1,
// the low seven bits and the sign bit become numbers, and their difference is the value.
__device__ inline Octet decode_int8(u32 first, u32 second) {
  constexpr u32 BASE = BF16 ? 0x43004300u : 0x64006400u;
  constexpr u32 MINUS_ONE = BF16 ? 0xBF80BF80u : 0xBC00BC00u;
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 bytes = (i < 2 ? first : second) >> i % 2 * 8;
    octet.pairs[i] = pair_fma(masked_or(bytes, 0x00800080u, BASE), MINUS_ONE,
                              masked_or(bytes, 0x007F007Fu, BASE));
  }
  return octet;
}

// Octet `index` of a vector. `scales` comes from `decode_block_scales`.
__device__ inline Octet decode(const uint4& vector, u32 scales, int index) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  if (BITS == 8) return decode_int8(words[index % 2 * 2], words[index % 2 * 2 + 1]);
  if (GROUP) {  // unlike NVFP4's, this product is rounded
    Octet octet = decode_int4(words[index]);
#pragma unroll
    for (u32& pair : octet.pairs) pair = pair_mul(pair, scales);
    return octet;
  }
  return decode_e2m1(words[index], __byte_perm(scales, 0, index < 2 ? 0x1010 : 0x3232));
}

__device__ inline Octet pair_like_weights(const uint4& x) {
  const u32 a = x.x, b = BITS == 4 ? x.z : x.y, c = BITS == 4 ? x.y : x.z, d = x.w;
  return {{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410),
           __byte_perm(c, d, 0x7632)}};
}

// Turns the sums for one output into its value. Made early, so that its loads are long done.
struct Epilogue {
  float scale[1 + GATED];
  u16 bias[1 + GATED];

  __device__ Epilogue(const Arguments& arguments, int output) {
#pragma unroll
    for (int part = 0; part <= GATED; ++part) {
      scale[part] = GROUP ? 1.f : arguments.scales[BITS == 8 ? output + part * N : 0];
      bias[part] = arguments.bias ? arguments.bias[output + part * N] : 0;
    }
  }

  __device__ u16 operator()(float sum, float up_sum) const {
    const float z = sum * SHORTFALL * scale[0] + widen(bias[0]);
    if (ACTIVATION == NONE) return narrow(z);
    const float active = activate(z, ACTIVATION == SWIGLU);
    return narrow(GATED ? active * (up_sum * SHORTFALL * scale[GATED] + widen(bias[GATED])) : active);
  }
};

// What a product takes on when its weight is a stack of EXPERTS, each with the rows of N outputs.
//
// Defined by the host: ROUTING, which is 0 for any other weight.
// - SORTED: x has a row for each pair, in the order of their experts. A table cuts those into
//   groups of up to TOKENS, and ends in empty ones.
// - EACH: a pair is a group by itself. It reads its token's row of x, and has its own in y.
// - MIXED: the way back. A block's warps are dealt out among the pairs of one token, and y is the
//   sum of their results, each times its share.
//
// With BESIDE, the kernel before does not write the routing either.
#pragma once
#include "experts.cuh"

#define SORTED 1
#define EACH 2
#define MIXED 3

#if ROUTING
struct Routing {
  const Group* groups;
  const u64* chosen;
  const void* shares;  // of SHARE_TYPE
  u32 count;           // of the groups

  // Past L1: before a kernel has waited, that may still hold an earlier call's routing.
  __device__ Group operator[](u32 index) const {
    if (ROUTING == SORTED) {
      if (index >= count) return {};
      const int4 all = __ldcg(reinterpret_cast<const int4*>(groups + index));
      return {u32(all.x), all.y, all.z};
    }
    const u64 expert = __ldcg(chosen + index);
    return {expert < EXPERTS ? u32(expert) : 0, int(index), int(index) + (expert < EXPERTS)};
  }
};
#define END end  // of the tokens that a block serves
#else
#define END arguments.m
constexpr int TOP_K = 1;
#endif

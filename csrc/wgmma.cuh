// The int8 product of a warpgroup: 64×32 times 32×COLUMNS, both from shared memory.
//
// Warp w holds rows 16w to 16w + 15. Of each eight columns, a thread has the four sums that it
// would have after mma.m16n8k32.
#pragma once
#include "half.cuh"

// Rows of 128 bytes in the copy engine's swizzle, which repeats every eight rows.
__device__ inline u64 matrix_in(u32 vector) { return u64(0x40000000u | 1024 / 16) << 32 | vector; }
__device__ inline u64 matrix_at(u32 address) { return matrix_in(address % (1 << 18) / 16); }

// An asm statement has to spell its operands out.
#define SUMS_64 \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define SUMS_128 SUMS_64 ", " \
  "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
  "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SUMS_192 SUMS_128 ", " \
  "%67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
  "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SUMS_208 SUMS_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define SUMS_224 SUMS_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define SUMS_240 SUMS_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define SUMS_256 SUMS_240 ", %123, %124, %125, %126, %127, %128, %129, %130"
#define BIND_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define BIND_8(i) BIND_4(i), BIND_4(i + 4)
#define BIND_16(i) BIND_8(i), BIND_8(i + 8)
#define BIND_32(i) BIND_16(i), BIND_16(i + 16)
#define WGMMA(columns, ...)                                                  \
  if constexpr (COLUMNS == columns)                                          \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %2, 0;\n"               \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32.s8.s8 " \
               "{" SUMS_##columns "}, %0, %1, adds; }"                       \
               : "+l"(a), "+l"(b), "+r"(adds), __VA_ARGS__)

// Starts sums = a·bᵀ, or sums += a·bᵀ.
template <int COLUMNS>
__device__ inline void wgmma(int (&sums)[COLUMNS / 2], u64 a, u64 b, u32 adds) {
  WGMMA(64, BIND_32(0));
  WGMMA(128, BIND_32(0), BIND_32(32));
  WGMMA(192, BIND_32(0), BIND_32(32), BIND_32(64));
  WGMMA(208, BIND_32(0), BIND_32(32), BIND_32(64), BIND_8(96));
  WGMMA(224, BIND_32(0), BIND_32(32), BIND_32(64), BIND_16(96));
  WGMMA(240, BIND_32(0), BIND_32(32), BIND_32(64), BIND_16(96), BIND_8(112));
  WGMMA(256, BIND_32(0), BIND_32(32), BIND_32(64), BIND_32(96));
}

__device__ inline void open_batch() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
__device__ inline void close_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int PENDING>
__device__ inline void await_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from reading the sums before the wait that comes before this.
template <int COUNT>
__device__ inline void settle(int (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(sums[i]) : : "memory");
}

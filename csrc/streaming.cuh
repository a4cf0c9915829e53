// Reading weights once, and overlapping a kernel's start with the end of the one before it.
#pragma once
#include "half.cuh"

// These loads are volatile so that the compiler issues them where they are written: early.

// Bypasses L1, which is left to the activations.
__device__ inline uint4 load_once(const void* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w) : "l"(from));
  return value;
}

__device__ inline uint4 load_cached(const void* from) {
  uint4 value;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w) : "l"(from));
  return value;
}

__device__ inline void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
}

// Starts a copy of SIZE bytes to shared memory. Those beyond the first `read` are zeros.
template <int SIZE>
__device__ inline void copy_async(u32 to, const void* from, u32 read = SIZE) {
  if constexpr (SIZE == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 : : "r"(to), "l"(from), "r"(read) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 : : "r"(to), "l"(from), "n"(SIZE), "r"(read) : "memory");
  }
}

__device__ inline void close_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Returns when all but the thread's last PENDING groups of copies have arrived.
template <int PENDING>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// From Hopper on, a kernel is launched while the previous one drains, and reads nothing before
// this.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Lets the next kernel set itself up sooner still. Outside a chain (weight_only_chain.cuh), the
// last kernel of a call never does this, so that a call costs the same after any other.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

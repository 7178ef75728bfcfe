// All that the kernels ask of the hardware. A block is one warp. The tests put another file in
// this one's place, to run the same kernels on a CPU.
#pragma once

#define JMMSE_KERNEL extern "C" __global__ __launch_bounds__(32) void
#define JMMSE_PARAMETER const __grid_constant__

extern __shared__ __align__(16) char shared_bytes[];

JMMSE_INLINE char* shared_memory() { return shared_bytes; }
JMMSE_INLINE unsigned thread_number() { return threadIdx.x & 31; }
JMMSE_INLINE long long block_number() { return blockIdx.x; }
JMMSE_INLINE long long block_count() { return gridDim.x; }
JMMSE_INLINE void sync_warp() { __syncwarp(); }
JMMSE_INLINE unsigned votes(bool vote) { return __ballot_sync(~0u, vote); }

template <class T>
JMMSE_INLINE T from_thread(T value, int thread) {
  return __shfl_sync(~0u, value, thread);
}

// Copies that bypass the registers came with compute capability 8.0.
#if __CUDA_ARCH__ >= 800
template <class T>
JMMSE_INLINE void start_copy(T* shared, const T* global) {
  unsigned to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(sizeof(T)) : "memory");
}

JMMSE_INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
template <class T>
JMMSE_INLINE void start_copy(T* shared, const T* global) {
  *shared = *global;
}

JMMSE_INLINE void finish_copies() {}
#endif

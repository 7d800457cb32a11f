// Warp-level ballots, shuffles and reductions. All 32 lanes must call them, and all get the result.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ unsigned ballot(bool holds) { return __ballot_sync(kFullMask, holds); }
__device__ __forceinline__ unsigned lanemask_lt() { return (1u << lane_id()) - 1; }

template <typename Value>
__device__ __forceinline__ Value shuffle(Value value, int lane) {
  return __shfl_sync(kFullMask, value, lane);
}

// warp_reduce_min and warp_reduce_max ignore NaN.
template <typename Value>
__device__ __forceinline__ Value warp_reduce_min(Value value) {
  for (int step = 1; step < kWarpSize; step *= 2)
    value = min(value, __shfl_xor_sync(kFullMask, value, step));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value warp_reduce_max(Value value) {
  for (int step = 1; step < kWarpSize; step *= 2)
    value = max(value, __shfl_xor_sync(kFullMask, value, step));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value warp_reduce_sum(Value value) {
  for (int step = 1; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kFullMask, value, step);
  return value;
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned warp_reduce_min(unsigned value) {
  return __reduce_min_sync(kFullMask, value);
}
__device__ __forceinline__ unsigned warp_reduce_max(unsigned value) {
  return __reduce_max_sync(kFullMask, value);
}
__device__ __forceinline__ int warp_reduce_sum(int value) {
  return __reduce_add_sync(kFullMask, value);
}
#endif

}  // namespace cvops::cuda

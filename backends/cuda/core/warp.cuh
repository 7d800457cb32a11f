// What a whole warp works out together. Every lane gets the answer.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

__device__ __forceinline__ int lane_in_warp() { return threadIdx.x % kWarp; }
__device__ __forceinline__ unsigned lanes_where(bool holds) {
  return __ballot_sync(kWholeWarp, holds);
}
__device__ __forceinline__ unsigned earlier_lanes() { return (1u << lane_in_warp()) - 1; }

template <typename Value>
__device__ __forceinline__ Value from_lane(Value value, int lane) {
  return __shfl_sync(kWholeWarp, value, lane);
}

// These two pass over NaN.
template <typename Value>
__device__ __forceinline__ Value least_in_warp(Value value) {
  for (int step = 1; step < kWarp; step *= 2)
    value = min(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value greatest_in_warp(Value value) {
  for (int step = 1; step < kWarp; step *= 2)
    value = max(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

template <typename Value>
__device__ __forceinline__ Value sum_in_warp(Value value) {
  for (int step = 1; step < kWarp; step *= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned least_in_warp(unsigned value) {
  return __reduce_min_sync(kWholeWarp, value);
}
__device__ __forceinline__ unsigned greatest_in_warp(unsigned value) {
  return __reduce_max_sync(kWholeWarp, value);
}
__device__ __forceinline__ int sum_in_warp(int value) {
  return __reduce_add_sync(kWholeWarp, value);
}
#endif

}  // namespace cvops::cuda

// For kernels that pass over dense, aligned memory once.
#pragma once

#include "cuda/core/rows.cuh"

namespace cvops::cuda {

template <typename T>
constexpr int kPackWidth = sizeof(T) == 8 ? 1 : kMaxLoadBytes / sizeof(T);
template <typename T>
using WidePack = Pack<T, kPackWidth<T>>;

// The elements from `begin` to `end` of a pack, which is moved whole if they cover it.
template <typename T>
struct PackPart {
  static constexpr int kWidth = kPackWidth<T>;
  int begin, end;

  __device__ __forceinline__ bool is_whole() const { return begin <= 0 && end >= kWidth; }
  __device__ __forceinline__ bool has(int i) const { return i >= begin && i < end; }

  // The rest is zero.
  __device__ __forceinline__ WidePack<T> load(const T* source) const {
    if (is_whole()) return WidePack<T>::load(source);
    WidePack<T> pack{};
    if (end <= 0) return pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (has(i)) reinterpret_cast<T*>(&pack)[i] = source[i];
    }
    return pack;
  }

  __device__ __forceinline__ void store(T* target, const Working<T> (&values)[kWidth]) const {
    if (is_whole()) return WidePack<T>::store(target, values);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (has(i)) target[i] = T(values[i]);
    }
  }
};

// The part of the pack at `first` that lies before `end`.
template <typename T>
__device__ __forceinline__ PackPart<T> part_before(int64_t end, int64_t first) {
  return {0, int(max(min(end - first, int64_t(kPackWidth<T>)), int64_t(0)))};
}

// Combines a value from each of a block's threads in a fixed order, and gives all of them the
// result.
template <int Threads, typename Value, typename Combine>
__device__ __forceinline__ Value block_reduce(Value value, Combine combine) {
  __shared__ Value warp_results[Threads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  __syncthreads();  // for an earlier call
  if (threadIdx.x % kWarpSize == 0) warp_results[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = warp_results[0];
  for (int warp = 1; warp < Threads / kWarpSize; ++warp) value = combine(value, warp_results[warp]);
  return value;
}

struct Add {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

}  // namespace cvops::cuda

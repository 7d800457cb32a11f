// Helpers for bandwidth-bound kernels that pass once over dense, aligned memory.
#pragma once

#include "cuda/core/rows.cuh"

namespace cvops::cuda {

template <typename T>
constexpr int kPackWidth = sizeof(T) == 8 ? 1 : kMaxLoadBytes / sizeof(T);
template <typename T>
using WidePack = Pack<T, kPackWidth<T>>;

// The elements [begin, end) of a pack. If they cover the pack, it is moved by one instruction, and
// otherwise element by element.
template <typename T>
struct PackPart {
  static constexpr int kWidth = kPackWidth<T>;
  int begin, end;

  __device__ __forceinline__ bool is_whole() const { return begin <= 0 && end >= kWidth; }
  __device__ __forceinline__ bool has(int i) const { return i >= begin && i < end; }

  // Elements outside the range are zero.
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

// Returns the part of the pack at element `first` that lies before element `end`.
template <typename T>
__device__ __forceinline__ PackPart<T> part_before(int64_t end, int64_t first) {
  return {0, int(max(min(end - first, int64_t(kPackWidth<T>)), int64_t(0)))};
}

// Reduces one value per thread over the block, and returns the result to every thread. The order is
// fixed, so the result is deterministic.
template <int Threads, typename Value, typename Combine>
__device__ __forceinline__ Value block_reduce(Value value, Combine combine) {
  __shared__ Value warp_results[Threads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  __syncthreads();  // An earlier call may still be reading warp_results.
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

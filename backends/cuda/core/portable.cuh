// CUDA's implementation of the names that common/core/portable.h requires.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

#define CVOPS_DEVICE __device__
#define CVOPS_BACKEND cvops::cuda

namespace cvops::cuda {

constexpr Dtypes kPortable = kFloat;

template <typename Body>
void dispatch_portable_type(Dtype dtype, Body&& body) {
  dispatch_float_type(dtype, body);
}

constexpr int kSpan = 4;

template <typename Integer>
__device__ inline Integer load_relaxed(const Integer* address) {
  return __ldca(address);
}

__device__ inline void store_relaxed(int* address, int value) { *address = value; }

__device__ inline unsigned atomic_cas(unsigned* target, unsigned expected, unsigned value) {
  return atomicCAS(target, expected, value);
}

__device__ inline void atomic_min(unsigned* target, unsigned value, unsigned guess) {
  if (value < guess) atomicMin(target, value);
}

__device__ inline int atomic_increment(int* counter) { return atomicAdd(counter, 1); }

__device__ inline void atomic_or(uint64_t* target, uint64_t bits) {
  if (bits & ~load_relaxed(target)) atomicOr(reinterpret_cast<unsigned long long*>(target), bits);
}

__device__ inline int popcount(uint64_t bits) { return __popcll(bits); }

}  // namespace cvops::cuda

#include "common/core/portable.h"

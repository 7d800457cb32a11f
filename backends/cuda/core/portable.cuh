// What common/core/portable.h asks of a backend, on CUDA.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

#define CVOPS_DEVICE __device__
#define CVOPS_BACKEND cvops::cuda

namespace cvops::cuda {

constexpr Dtypes kPortable = kFloat;

template <typename Body>
void with_portable_type(Dtype dtype, Body&& body) {
  with_float_type(dtype, body);
}

constexpr int kSpan = 4;

template <typename Integer>
__device__ inline Integer peek(const Integer* place) {
  return __ldca(place);
}

__device__ inline void poke(int* place, int value) { *place = value; }

__device__ inline unsigned swap_if_equal(unsigned* target, unsigned expected, unsigned value) {
  return atomicCAS(target, expected, value);
}

__device__ inline void lower_to(unsigned* target, unsigned value, unsigned guess) {
  if (value < guess) atomicMin(target, value);
}

__device__ inline int count_one(int* counter) { return atomicAdd(counter, 1); }

__device__ inline void set_bits(uint64_t* target, uint64_t bits) {
  if (bits & ~peek(target)) atomicOr(reinterpret_cast<unsigned long long*>(target), bits);
}

__device__ inline int count_bits(uint64_t bits) { return __popcll(bits); }

}  // namespace cvops::cuda

#include "common/core/portable.h"

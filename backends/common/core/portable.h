// For kernels that are written once and compiled by both native backends: loops whose turns are
// independent, as lambdas marked CVOPS_DEVICE. Such a header is the whole of a .cpp and of a .cu.
#pragma once

#ifdef __CUDACC__
#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#define CVOPS_DEVICE __device__
#define CVOPS_BACKEND cvops::cuda
#else
#include "cpu/core/each.h"
#define CVOPS_DEVICE
#define CVOPS_BACKEND cvops::cpu
#endif

namespace CVOPS_BACKEND {

// The launcher's `as_portable` has widened the CPU's 16-bit floats.
template <typename Body>
void with_portable_type(Dtype dtype, Body&& body) {
#ifdef __CUDACC__
  with_float_type(dtype, body);
#else
  with_working_type(dtype, body);
#endif
}

// Returns what was there.
CVOPS_DEVICE inline unsigned swap_if_equal(unsigned* target, unsigned expected, unsigned value) {
#ifdef __CUDACC__
  return atomicCAS(target, expected, value);
#else
  __atomic_compare_exchange_n(target, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

// `guess` is what is probably there.
CVOPS_DEVICE inline void lower_to(unsigned* target, unsigned value, unsigned guess) {
#ifdef __CUDACC__
  if (value < guess) atomicMin(target, value);
#else
  for (unsigned found; value < guess && (found = swap_if_equal(target, guess, value)) != guess;)
    guess = found;
#endif
}

CVOPS_DEVICE inline void set_bits(uint64_t* target, uint64_t bits) {
#ifdef __CUDACC__
  atomicOr(reinterpret_cast<unsigned long long*>(target), bits);
#else
  if (bits & ~__atomic_load_n(target, __ATOMIC_RELAXED))
    __atomic_or_fetch(target, bits, __ATOMIC_RELAXED);
#endif
}

CVOPS_DEVICE inline int count_bits(uint64_t bits) {
#ifdef __CUDACC__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

}  // namespace CVOPS_BACKEND

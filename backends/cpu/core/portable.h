// The CPU's implementation of the names that common/core/portable.h requires.
#pragma once

#include "cpu/core/each.h"

#define CVOPS_DEVICE
#define CVOPS_BACKEND cvops::cpu

namespace cvops::cpu {

// 16-bit floats are not needed, because the launcher's `as_portable` converts them to float32.
constexpr Dtypes kPortable = kFloat32Or64;

template <typename Body>
void dispatch_portable_type(Dtype dtype, Body&& body) {
  dispatch_working_type(dtype, body);
}

constexpr int kSpan = 64;

template <typename Integer>
Integer load_relaxed(const Integer* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}

inline void store_relaxed(int* address, int value) {
  __atomic_store_n(address, value, __ATOMIC_RELAXED);
}

inline unsigned atomic_cas(unsigned* target, unsigned expected, unsigned value) {
  __atomic_compare_exchange_n(target, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline void atomic_min(unsigned* target, unsigned value, unsigned guess) {
  for (unsigned found; value < guess && (found = atomic_cas(target, guess, value)) != guess;)
    guess = found;
}

inline int atomic_increment(int* counter) {
  return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

inline void atomic_or(uint64_t* target, uint64_t bits) {
  if (bits & ~load_relaxed(target)) __atomic_or_fetch(target, bits, __ATOMIC_RELAXED);
}

inline int popcount(uint64_t bits) { return __builtin_popcountll(bits); }

}  // namespace cvops::cpu

#include "common/core/portable.h"

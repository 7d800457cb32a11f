// What common/core/portable.h asks of a backend, on the CPU.
#pragma once

#include "cpu/core/each.h"

#define CVOPS_DEVICE
#define CVOPS_BACKEND cvops::cpu

namespace cvops::cpu {

// The launcher's `as_portable` has widened 16-bit floats.
constexpr Dtypes kPortable = kWideFloat;

template <typename Body>
void with_portable_type(Dtype dtype, Body&& body) {
  with_working_type(dtype, body);
}

constexpr int kSpan = 64;

template <typename Integer>
Integer peek(const Integer* place) {
  return __atomic_load_n(place, __ATOMIC_RELAXED);
}

inline void poke(int* place, int value) { __atomic_store_n(place, value, __ATOMIC_RELAXED); }

inline unsigned swap_if_equal(unsigned* target, unsigned expected, unsigned value) {
  __atomic_compare_exchange_n(target, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline void lower_to(unsigned* target, unsigned value, unsigned guess) {
  for (unsigned found; value < guess && (found = swap_if_equal(target, guess, value)) != guess;)
    guess = found;
}

inline int count_one(int* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

inline void set_bits(uint64_t* target, uint64_t bits) {
  if (bits & ~peek(target)) __atomic_or_fetch(target, bits, __ATOMIC_RELAXED);
}

inline int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }

}  // namespace cvops::cpu

#include "common/core/portable.h"

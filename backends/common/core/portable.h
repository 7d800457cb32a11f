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

// Of a row's channels, which a call takes together.
#ifdef __CUDACC__
constexpr int kSpan = 4;
#else
constexpr int kSpan = 64;
#endif

// Calls body(c) for the channels of a span, of which so many are left in the row.
template <typename Body>
CVOPS_INLINE void for_span(int64_t left, const Body& body) {
  if (left >= kSpan) {
    for (int c = 0; c < kSpan; ++c) body(c);
  } else {
#ifdef __CUDACC__
    for (int c = 0; c < kSpan; ++c) {  // unrolled, so that arrays stay in registers
      if (c < left) body(c);
    }
#else
    for (int c = 0; c < left; ++c) body(c);
#endif
  }
}

// A dense tensor of any of `with_portable_type`'s dtypes, for kernels not worth compiling for each.
template <typename A>
class AnyFloats {
 public:
  explicit AnyFloats(const Tensor& tensor) : data_(tensor.address), dtype_(tensor.dtype) {}
  CVOPS_INLINE AnyFloats(const void* data, Dtype dtype)
      : data_(const_cast<void*>(data)), dtype_(dtype) {}
  CVOPS_INLINE explicit operator bool() const { return data_; }

  CVOPS_INLINE A operator[](int64_t i) const {
    A value;
    visit([&](auto* data) { value = Working<std::decay_t<decltype(*data)>>(data[i]); });
    return value;
  }
  CVOPS_INLINE void set(int64_t i, A value) const {
    visit([&](auto* data) { data[i] = Working<std::decay_t<decltype(*data)>>(value); });
  }

  template <typename Body>
  CVOPS_INLINE void visit(const Body& body) const {
#ifdef __CUDACC__
    if (dtype_ == Dtype::float16) return body(static_cast<Half*>(data_));
    if (dtype_ == Dtype::bfloat16) return body(static_cast<BFloat16*>(data_));
#endif
    if (sizeof(A) == 8 && dtype_ == Dtype::float64) return body(static_cast<A*>(data_));
    body(static_cast<float*>(data_));
  }

 private:
  void* data_;
  Dtype dtype_;
};

// Of a place that other threads may be changing. The value may be an earlier one.
template <typename Integer>
CVOPS_DEVICE inline Integer peek(const Integer* place) {
#ifdef __CUDACC__
  return __ldca(place);
#else
  return __atomic_load_n(place, __ATOMIC_RELAXED);
#endif
}

// Stores a value that other threads may be storing in the same place.
CVOPS_DEVICE inline void poke(int* place, int value) {
#ifdef __CUDACC__
  *place = value;
#else
  __atomic_store_n(place, value, __ATOMIC_RELAXED);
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

// Adds one to a counter that other threads share, and returns what it was.
CVOPS_DEVICE inline int count_one(int* counter) {
#ifdef __CUDACC__
  return atomicAdd(counter, 1);
#else
  return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
#endif
}

CVOPS_DEVICE inline void set_bits(uint64_t* target, uint64_t bits) {
  if (!(bits & ~peek(target))) return;
#ifdef __CUDACC__
  atomicOr(reinterpret_cast<unsigned long long*>(target), bits);
#else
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

// Support for portable kernels, which are written once and compiled by both native backends. A
// portable kernel is made of parallel loops with independent iterations, whose bodies are lambdas
// marked CVOPS_DEVICE. A .cpp or .cu file includes its backend's core/portable header, and then the
// header that holds such kernels.
//
// Each backend supplies these names, in the namespace CVOPS_BACKEND:
//
//   for_each, for_each_heavy           parallel loops, for cheap and for expensive bodies
//   fill_bytes, inclusive_scan         a memset, and an in-place prefix sum
//   copy_to_host                       a copy that waits for the loops before it
//   kPortable, dispatch_portable_type      the float dtypes that portable kernels are compiled for
//   kSpan                              how many channels of a row one iteration handles
//   load_relaxed, store_relaxed        atomic accesses with no memory ordering
//   atomic_cas, atomic_increment       atomic updates that return the old value
//   atomic_min(target, value, guess)   an atomic minimum, where `guess` is the probable old value
//   atomic_or, popcount                an atomic OR, and a count of set bits
#pragma once

#ifndef CVOPS_BACKEND
#error "Include cpu/core/portable.h or cuda/core/portable.cuh first."
#endif

#include "common/core/kernel.h"

namespace CVOPS_BACKEND {

// Calls body(c) for each c below min(left, kSpan), where `left` is the number of channels that
// remain in the row.
template <typename Body>
CVOPS_INLINE void for_span(int64_t left, const Body& body) {
  if (left >= kSpan) {
    for (int c = 0; c < kSpan; ++c) body(c);
  } else {
#ifdef __CUDACC__
    // A constant bound lets nvcc unroll the loop, which keeps the body's arrays in registers.
    for (int c = 0; c < kSpan; ++c) {
      if (c < left) body(c);
    }
#else
    for (int c = 0; c < left; ++c) body(c);
#endif
  }
}

// A view of a contiguous float tensor whose dtype is tested at each access, for kernels that are
// not worth compiling once per dtype. It takes any of `dispatch_portable_type`'s dtypes, and reads
// and writes values of type A.
template <typename A>
class DynamicFloatView {
 public:
  explicit DynamicFloatView(const Tensor& tensor) : data_(tensor.address), dtype_(tensor.dtype) {}
  CVOPS_INLINE DynamicFloatView(const void* data, Dtype dtype)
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

}  // namespace CVOPS_BACKEND

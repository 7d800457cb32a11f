#pragma once

#include "common/tensor.h"

namespace cvops::cuda {

// Floats that are stored as the features are, in T, or in their working type. For those that are
// read seldom, a branch costs less than twice the kernels.
template <typename T>
class EitherWidth {
 public:
  explicit EitherWidth(const Tensor& tensor)
      : address_(tensor.address),
        narrow_(tensor.dtype == Dtype::float16 || tensor.dtype == Dtype::bfloat16) {}

  __device__ explicit operator bool() const { return address_ != nullptr; }

  __device__ Working<T> operator[](int64_t i) const {
    if (sizeof(T) == 2 && narrow_) return __ldg(static_cast<const T*>(address_) + i);
    return __ldg(static_cast<const Working<T>*>(address_) + i);
  }

  __device__ void set(int64_t i, Working<T> value) const {
    if (sizeof(T) == 2 && narrow_) {
      static_cast<T*>(address_)[i] = T(value);
    } else {
      static_cast<Working<T>*>(address_)[i] = value;
    }
  }

 private:
  void* address_;
  bool narrow_;
};

}  // namespace cvops::cuda

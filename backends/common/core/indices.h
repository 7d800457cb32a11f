#pragma once

#include "common/core/tensor.h"

namespace cvops {

// A read-only view of a contiguous int32 or int64 tensor. It tests the dtype at each access, so
// that a kernel is compiled once for both.
class Indices {
 public:
  explicit Indices(const Tensor& tensor)
      : data_(tensor.address), is_wide_(tensor.dtype == Dtype::int64) {}
  CVOPS_INLINE explicit operator bool() const { return data_; }
  CVOPS_INLINE int64_t operator[](int64_t i) const {
#ifdef __CUDA_ARCH__
    return is_wide_ ? __ldg(static_cast<const int64_t*>(data_) + i)
                    : __ldg(static_cast<const int*>(data_) + i);
#else
    return is_wide_ ? static_cast<const int64_t*>(data_)[i] : static_cast<const int*>(data_)[i];
#endif
  }

 private:
  const void* data_;
  bool is_wide_;
};

}  // namespace cvops

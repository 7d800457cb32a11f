#pragma once

#include "common/core/tensor.h"

namespace cvops::cuda {

// Divides numbers below 2^31 by a fixed divisor d with one multiplication, where the GPU's integer
// division takes 20 instructions. With 2^shift >= d and m = floor(2^(32 + shift) / d) + 1, floor(n
// * m / 2^(32 + shift)) is the exact quotient. m has 33 bits, so its top bit is applied by adding
// n.
class FastDivisor {
 public:
  FastDivisor() : FastDivisor(1) {}
  explicit FastDivisor(int64_t value) : value_(value > 1 ? value : 1) {
    while ((uint64_t(1) << shift_) < value_) ++shift_;
    multiplier_ = unsigned((uint64_t(1) << (32 + shift_)) / value_ + 1);
  }

  __device__ friend unsigned operator/(unsigned n, const FastDivisor& d) {
    return (__umulhi(n, d.multiplier_) + n) >> d.shift_;
  }
  __device__ friend unsigned operator%(unsigned n, const FastDivisor& d) {
    return n - n / d * d.value_;
  }

 private:
  unsigned value_, multiplier_, shift_ = 0;
};

}  // namespace cvops::cuda

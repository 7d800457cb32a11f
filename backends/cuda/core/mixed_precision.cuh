// Access to floats whose dtype is known only at run time.
#pragma once

#include "common/core/tensor.h"

namespace cvops::cuda {

// A view of floats that are stored either in the features' type T or in its working type. For data
// that is read seldom, a branch on the dtype costs less than compiling each kernel twice.
template <typename T>
class MixedPrecisionView {
 public:
  explicit MixedPrecisionView(const Tensor& tensor)
      : address_(tensor.address),
        narrow_(tensor.dtype == Dtype::float16 || tensor.dtype == Dtype::bfloat16) {}

  __device__ explicit operator bool() const { return address_ != nullptr; }

  __device__ Working<T> operator[](int64_t i) const {
    if (sizeof(T) == 2 && narrow_) return __ldg(static_cast<const T*>(address_) + i);
    return __ldg(static_cast<const Working<T>*>(address_) + i);
  }

  // `load` and `value` split a read in two steps, so that other work can be done while the load is
  // in flight.
  using Bits = std::conditional_t<sizeof(T) == 2, unsigned, T>;
  __device__ Bits load(uint64_t i) const {
    if (sizeof(T) == 2 && narrow_) return __ldg(static_cast<const uint16_t*>(address_) + i);
    return __ldg(static_cast<const Bits*>(address_) + i);
  }
  __device__ Working<T> value(Bits bits) const {
    if constexpr (std::is_same_v<T, Half>) {
      return narrow_ ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(bits << 16 * narrow_);
    } else {
      return bits;
    }
  }

  // The bits of elements 2i and 2i + 1. The tensor must be aligned to a pair of elements.
  struct Pair {
    Bits first, second;
  };
  __device__ Pair load_pair(uint64_t i) const {
    if (sizeof(T) == 2 && narrow_) return {Bits(__ldg(static_cast<const unsigned*>(address_) + i))};
    return {load(2 * i), load(2 * i + 1)};
  }
  __device__ Working<T> second_value(Pair pair) const {
    if constexpr (sizeof(T) == 2) return value(narrow_ ? pair.first >> 16 : pair.second);
    return value(pair.second);
  }

  __device__ MixedPrecisionView from(int64_t first) const {
    MixedPrecisionView rest = *this;
    const int size = sizeof(T) == 2 && narrow_ ? 2 : sizeof(Working<T>);
    rest.address_ = static_cast<char*>(address_) + first * size;
    return rest;
  }
  __device__ const void* address() const { return address_; }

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

// Loads and decodes a value of any dtype whose working type is A.
template <typename A>
struct FloatDecoder {
  using Bits = std::conditional_t<sizeof(A) == 4, unsigned, A>;
  Dtype dtype;

  __device__ Bits load(const char* address) const {
    if (sizeof(A) == 4 && dtype != Dtype::float32) {
      return __ldg(reinterpret_cast<const uint16_t*>(address));
    }
    return __ldg(reinterpret_cast<const Bits*>(address));
  }

  __device__ A value(Bits bits) const {
    if constexpr (sizeof(A) == 4) {
      const float wide = __uint_as_float(bits << (dtype == Dtype::bfloat16 ? 16 : 0));
      return dtype == Dtype::float16 ? __half2float(__ushort_as_half(bits)) : wide;
    } else {
      return bits;
    }
  }

  // Calls body with a value of the dtype's C++ type.
  template <typename Body>
  __device__ __forceinline__ void with_type(const Body& body) const {
    if constexpr (sizeof(A) == 4) {
      if (dtype == Dtype::float16) return body(Half{});
      if (dtype == Dtype::bfloat16) return body(BFloat16{});
    }
    body(A{});
  }
};

}  // namespace cvops::cuda

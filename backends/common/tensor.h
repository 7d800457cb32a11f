// The view of a tensor that kernels receive, and the switch from its dtype to a C++ type.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define CVOPS_INLINE __host__ __device__ __forceinline__
#else
#define CVOPS_INLINE inline __attribute__((always_inline))
#endif

// For a loop of a few turns, which nvcc would otherwise unroll at a cost in registers and branches.
#ifdef __CUDA_ARCH__
#define CVOPS_ROLLED _Pragma("unroll 1")
#else
#define CVOPS_ROLLED
#endif

namespace cvops {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
#endif

// The type of coordinates and sums for data stored as T.
template <typename T>
using Working = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class Dtype { float64, float32, float16, bfloat16, int64, int32 };

struct Tensor {
  static constexpr int kMaxDims = 8;

  void* address = nullptr;
  Dtype dtype = Dtype::float32;
  int dims = -1;  // stays -1 for Python's None
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};  // in elements

  explicit operator bool() const { return dims >= 0; }

  template <typename T>
  T* data() const {
    return static_cast<T*>(address);
  }

  int64_t numel() const {
    int64_t count = dims >= 0;
    for (int i = 0; i < dims; ++i) count *= sizes[i];
    return count;
  }
};

// Calls body with a value of the dtype's C++ type.
template <typename Body>
void with_float_type(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float64:
      return body(double{});
    case Dtype::float32:
      return body(float{});
    case Dtype::float16:
      return body(Half{});
    case Dtype::bfloat16:
      return body(BFloat16{});
    default:
      throw std::invalid_argument("expected a floating-point tensor");
  }
}

// The same for geometry, which is stored as the features' type T or as their working type.
template <typename T, typename Body>
void with_geometry_type(Dtype dtype, Body&& body) {
  if constexpr (sizeof(T) == 2) {
    if (dtype != Dtype::float32) return body(T{});
  }
  body(Working<T>{});
}

template <typename Int>
CVOPS_INLINE constexpr Int ceil_div(Int a, std::common_type_t<Int> b) {
  return (a + b - 1) / b;
}

}  // namespace cvops

// The view of a tensor that kernels receive, and the switch from its dtype to a C++ type.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#ifdef __CUDACC__
// Before CUDA 12.2, bfloat16 has no arithmetic operators below sm_80. Kernels compute in float32
// and need none, so the operators are disabled everywhere. Code that builds with one toolkit then
// builds with all.
#define __CUDA_NO_HALF_OPERATORS__
#define __CUDA_NO_HALF2_OPERATORS__
#define __CUDA_NO_BFLOAT16_OPERATORS__
#define __CUDA_NO_BFLOAT162_OPERATORS__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define CVOPS_INLINE __host__ __device__ __forceinline__
#else
#define CVOPS_INLINE inline __attribute__((always_inline))
#endif

// Keeps nvcc from unrolling the next loop, where that would only cost registers and branches.
#ifdef __CUDA_ARCH__
#define CVOPS_NO_UNROLL _Pragma("unroll 1")
#else
#define CVOPS_NO_UNROLL
#endif

namespace cvops {

// These end the kernel call with an error. `reject` reports CVOPS_INVALID_ARGUMENT, which Python
// raises as ValueError. `fail` reports CVOPS_FAILED, which Python raises as RuntimeError.
[[noreturn]] void reject(const char* message);
[[noreturn]] void fail(const char* message);
// Reports CVOPS_NEEDS_FLOAT64, for a library that was built without it.
[[noreturn]] void ask_for_float64();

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

// float64 serves for checking results, not for speed, so only the baseline CPU library has it.
#ifdef CVOPS_WITHOUT_FLOAT64
constexpr bool kHasFloat64 = false;
#else
constexpr bool kHasFloat64 = true;
#endif

// The working type: the type in which coordinates and sums are kept for data stored as T.
template <typename T>
using Working = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class Dtype { float64, int64, float32, int32, float16, bfloat16, int16, int8, uint8, boolean };
constexpr int kDtypeCount = int(Dtype::boolean) + 1;

CVOPS_INLINE constexpr int size_of(Dtype dtype) {
  return dtype <= Dtype::int64 ? 8 : dtype <= Dtype::int32 ? 4 : dtype <= Dtype::int16 ? 2 : 1;
}

constexpr Dtype working_dtype(Dtype dtype) {
  return dtype == Dtype::float64 ? dtype : Dtype::float32;
}

// A view of memory that the host owns. An absent optional tensor converts to false.
struct Tensor {
  static constexpr int kMaxDims = 8;

  void* address = nullptr;
  Dtype dtype = Dtype::float32;
  int dims = -1;  // stays -1 for an absent tensor
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};  // in elements

  // Describes a contiguous tensor. Context::allocate can give it memory if it has no address.
  static Tensor dense(Dtype dtype, std::initializer_list<int64_t> sizes, void* address = nullptr) {
    Tensor tensor{address, dtype, 0};
    for (const int64_t size : sizes) tensor.sizes[tensor.dims++] = size;
    for (int64_t i = tensor.dims - 1, stride = 1; i >= 0; stride *= tensor.sizes[i--]) {
      tensor.strides[i] = stride;
    }
    return tensor;
  }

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
  int64_t bytes() const { return numel() * size_of(dtype); }

  // Returns a slice along one axis, like torch.narrow. An absent tensor stays absent.
  Tensor narrow(int axis, int64_t first, int64_t length) const {
    Tensor part = *this;
    part.address = data<char>() + first * strides[axis] * size_of(dtype);
    part.sizes[axis] = length;
    return part;
  }
};

// The dispatch_* functions switch on a dtype, like AT_DISPATCH. They call `body` with a value
// whose type is the selected one. This one selects the dtype's working type.
template <typename Body>
void dispatch_working_type(Dtype dtype, Body&& body) {
  if (dtype != Dtype::float64) return body(float{});
  if constexpr (kHasFloat64) return body(double{});
  ask_for_float64();
}

// Selects the dtype's own C++ type, when its working type A is already known.
template <typename A, typename Body>
void dispatch_stored_type(Dtype dtype, Body&& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == Dtype::float16) return body(Half{});
    if (dtype == Dtype::bfloat16) return body(BFloat16{});
  }
  body(A{});
}

// Selects the C++ type of any float dtype.
template <typename Body>
void dispatch_float_type(Dtype dtype, Body&& body) {
  dispatch_working_type(
      dtype, [&](auto working) { dispatch_stored_type<decltype(working)>(dtype, body); });
}

// Selects the C++ type of geometry (boxes, offsets, weights), which is stored either as the
// features' type T or as their working type.
template <typename T, typename Body>
void dispatch_geometry_type(Dtype dtype, Body&& body) {
  if constexpr (sizeof(T) == 2) {
    if (dtype != Dtype::float32) return body(T{});
  }
  body(Working<T>{});
}

// Returns how many bits it takes to write the numbers from 0 to `greatest`.
constexpr int bits_for(uint64_t greatest) { return greatest ? 64 - __builtin_clzll(greatest) : 0; }

template <typename Int>
CVOPS_INLINE constexpr Int ceil_div(Int a, std::common_type_t<Int> b) {
  return (a + b - 1) / b;
}

}  // namespace cvops

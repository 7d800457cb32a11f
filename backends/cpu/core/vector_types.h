// SIMD vectors as wide as this build's instruction set. They are GCC's and Clang's vector extension
// types, so +, - and * work on them, also with a scalar operand. Kernels include simd.h, which adds
// loads, stores and reductions.
//
// The NEON branches use only ARMv8.0, so one library serves every 64-bit Arm processor.
#pragma once

#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/core/tensor.h"

// Lets the compiler vectorise the next loop without proving that its arrays are distinct.
#ifdef __clang__
#define CVOPS_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define CVOPS_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

// Keeps a function with a hot loop out of line, so that the loop has every register to itself.
#define CVOPS_NOINLINE __attribute__((noinline))
// Forces a lambda that is the body of a hot loop to be inlined.
#define CVOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace cvops::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef float FourFloats __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Uint32s __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Uint16s __attribute__((vector_size(kVectorBytes / 2)));

// The vector type in which data stored as T is computed.
template <typename T>
using Vector = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;
template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(Working<T>);

template <typename To>
CVOPS_INLINE To read_as(const void* source) {
  To result;
  std::memcpy(&result, source, sizeof(To));
  return result;
}

// x - 0 is x for every x, including -0, so this compiles to a plain broadcast.
template <typename A>
CVOPS_INLINE Vector<A> broadcast(A value) {
  return value - Vector<A>{};
}

CVOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  // If a factor is a broadcast, the compiler uses FMLA by element and needs no DUP.
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

#ifdef __AVX2__
CVOPS_INLINE FourFloats multiply_add(FourFloats a, FourFloats b, FourFloats c) {
  return _mm_fmadd_ps(a, b, c);
}
#endif

// This is never fused, because float64 serves for checking and should round as plain PyTorch does.
CVOPS_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

// Returns sum + a * b in an unrolled loop, where `sum` is zero if `is_first`. NEON's FMA overwrites
// its addend, so a plain product saves zeroing a register. Only the sign of a zero can differ.
template <typename V>
CVOPS_INLINE V add_product([[maybe_unused]] bool is_first, V a, V b, V sum) {
#ifdef __aarch64__
  if (is_first) return a * b;
#endif
  return multiply_add(a, b, sum);
}

}  // namespace cvops::cpu

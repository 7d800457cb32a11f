// Warp-level matrix products on tensor cores (mma.sync): a tile of 16 rows by 8 columns,
// accumulated in float32.
//
// Lane 4 g + t holds the accumulators of rows g and g + 8 in columns 2 t and 2 t + 1. For each step
// along the depth (K), it supplies two 32-bit words for each of those rows, and two for column g.
// The depth may be in any order, as long as both operands use the same one.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

template <typename T>
#if __CUDA_ARCH__ >= 800
constexpr bool kHasTensorCores = sizeof(T) < 8;
#else
constexpr bool kHasTensorCores = std::is_same_v<T, Half>;
#endif

// Whether products use 3xTF32. Such a product is NaN if an operand is infinite or rounds to
// infinity, so the caller must recompute those sums without tensor cores.
template <typename T>
constexpr bool kUses3xTf32 = kHasTensorCores<T> && std::is_same_v<T, float>;

// One register of an mma operand. For a 16-bit type, `high` holds two values. A float32 is split
// into two TF32 numbers, high + low. Of the four partial products, 3xTF32 adds the three largest,
// which is as accurate as a float32 product.
template <typename T>
struct MmaOperand {
  unsigned high, low;

  MmaOperand() = default;
  __device__ __forceinline__ MmaOperand(unsigned word) : high(word), low(0) {
    if constexpr (std::is_same_v<T, float>) {
      high = (word + 0x1000) & ~0x1fffu;
      low = __float_as_uint(__uint_as_float(word) - __uint_as_float(high));
    }
  }
};

#define CVOPS_MMA(shape_and_types, c, a0, a1, a2, a3, b0, b1) \
  asm("mma.sync.aligned." shape_and_types                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "             \
      "{%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// Adds a product to this lane's accumulators. `upper` holds the words of row g, `lower` those of
// row g + 8, and `column` those of column g.
template <typename T, int Words>
__device__ __forceinline__ void mma(float (&sums)[4], const MmaOperand<T> (&upper)[Words],
                                    const MmaOperand<T> (&lower)[Words],
                                    const MmaOperand<T> (&column)[Words]) {
#if __CUDA_ARCH__ >= 800
#define CVOPS_STEP(types, c, a, b)                                                         \
  CVOPS_MMA(types, c, upper[i].a, lower[i].a, upper[i + 1].a, lower[i + 1].a, column[i].b, \
            column[i + 1].b)
  if constexpr (std::is_same_v<T, float>) {
    // Tensor cores round their sums toward zero, which would bias a long sum. So they compute only
    // this short one, and ordinary additions accumulate it.
    float part[4] = {};
    for (int i = 0; i < Words; i += 2) {
      CVOPS_STEP("m16n8k8.row.col.f32.tf32.tf32", part, low, high);
      CVOPS_STEP("m16n8k8.row.col.f32.tf32.tf32", part, high, low);
    }
    for (int i = 0; i < Words; i += 2)
      CVOPS_STEP("m16n8k8.row.col.f32.tf32.tf32", part, high, high);
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  } else if constexpr (std::is_same_v<T, Half>) {
    for (int i = 0; i < Words; i += 2) CVOPS_STEP("m16n8k16.row.col.f32.f16.f16", sums, high, high);
  } else {
    for (int i = 0; i < Words; i += 2)
      CVOPS_STEP("m16n8k16.row.col.f32.bf16.bf16", sums, high, high);
  }
#undef CVOPS_STEP
#else
  for (int i = 0; i < Words; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[i].high), "r"(lower[i].high), "r"(column[i].high));
  }
#endif
}
#undef CVOPS_MMA

}  // namespace cvops::cuda

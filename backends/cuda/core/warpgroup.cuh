// Hopper's warpgroup matrix products (wgmma), which four warps compute together from operands in
// shared memory.
//
// An operand is stored as panels of 64 x 64 16-bit values. A panel is aligned to 1,024 bytes and
// uses the 128-byte swizzle: the eight 16-byte packs of a row are permuted by XOR with the row's
// index. Warp w of the warpgroup holds the accumulators of rows 16 w to 16 w + 15, and each tile of
// 8 columns is laid out as in tensor_cores.cuh.
#pragma once

#include "cuda/core/warp.cuh"

#if __CUDA_ARCH__ == 900 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define CVOPS_HAS_WARPGROUPS 1
#else
#define CVOPS_HAS_WARPGROUPS 0
#endif

namespace cvops::cuda::warpgroup {

constexpr int kThreads = 4 * kWarpSize, kPanelSize = 64, kRowBytes = 128, kPacks = 8,
              kPanelBytes = kPanelSize * kRowBytes;
constexpr int kAlignment = 1024;

// Returns whether the binary that the current device has loaded was compiled with wgmma.
bool are_available(const Context& context);

// Returns the swizzled position of a row's pack within a panel, counted in packs.
CVOPS_INLINE int swizzled_index(int row, int pack) { return row * kPacks + (pack ^ row % kPacks); }

// The same for rows of half that length, which use the 64-byte swizzle.
CVOPS_INLINE int swizzled_half_index(int row, int pack) { return row * 4 + (pack ^ row / 2 % 4); }

#if CVOPS_HAS_WARPGROUPS
__device__ __forceinline__ unsigned aligned_start(const void* shared) {
  return ceil_div<unsigned>(__cvta_generic_to_shared(shared), kAlignment) * kAlignment;
}

// Describes to wgmma an operand whose depth runs along each row (K-major), from a shared address.
template <int RowBytes = kRowBytes>
__device__ __forceinline__ uint64_t depth_along_rows(unsigned address) {
  constexpr uint64_t kSwizzle = RowBytes == 128 ? 1 : 2, kEightRows = 8 * RowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | 1 << 16 | address % (1 << 18) / 16;
}

// Moves an operand's description on by so many bytes.
__device__ __forceinline__ uint64_t moved(uint64_t operand, unsigned bytes) {
  return operand >> 32 << 32 | unsigned(operand) + bytes / 16;
}

// Describes adjacent panels whose depth runs from row to row (MN-major).
__device__ __forceinline__ uint64_t depth_across_rows(unsigned address) {
  constexpr uint64_t kSwizzle = 1, kEightRows = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | kPanelBytes / 16 << 16 | address % (1 << 18) / 16;
}

#define CVOPS_FOUR(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define CVOPS_SIXTEEN(i) CVOPS_FOUR(i), CVOPS_FOUR(i + 4), CVOPS_FOUR(i + 8), CVOPS_FOUR(i + 12)
#define CVOPS_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define CVOPS_SUMS_32 \
  CVOPS_SUMS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CVOPS_SUMS_48 \
  CVOPS_SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define CVOPS_SUMS_64 \
  CVOPS_SUMS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define CVOPS_WGMMA_OF(shape_and_types, operands, ...)                          \
  asm volatile("wgmma.mma_async.sync.aligned." shape_and_types " " operands ";" \
               : __VA_ARGS__                                                    \
               : "l"(left), "l"(right), "n"(int(IsDepthAcrossRows)))
#define CVOPS_WGMMA(types)                                                                     \
  if constexpr (Sums == 16) {                                                                  \
    CVOPS_WGMMA_OF("m64n32k16" types, "{" CVOPS_SUMS_16 "}, %16, %17, 1, 1, 1, %18, %18",      \
                   CVOPS_SIXTEEN(0));                                                          \
  } else if constexpr (Sums == 32) {                                                           \
    CVOPS_WGMMA_OF("m64n64k16" types, "{" CVOPS_SUMS_32 "}, %32, %33, 1, 1, 1, %34, %34",      \
                   CVOPS_SIXTEEN(0), CVOPS_SIXTEEN(16));                                       \
  } else if constexpr (Sums == 48) {                                                           \
    CVOPS_WGMMA_OF("m64n96k16" types, "{" CVOPS_SUMS_48 "}, %48, %49, 1, 1, 1, %50, %50",      \
                   CVOPS_SIXTEEN(0), CVOPS_SIXTEEN(16), CVOPS_SIXTEEN(32));                    \
  } else {                                                                                     \
    CVOPS_WGMMA_OF("m64n128k16" types, "{" CVOPS_SUMS_64 "}, %64, %65, 1, 1, 1, %66, %66",     \
                   CVOPS_SIXTEEN(0), CVOPS_SIXTEEN(16), CVOPS_SIXTEEN(32), CVOPS_SIXTEEN(48)); \
  }

// Starts adding to `s` a product of 64 rows by 2 * Sums columns, over a depth of 16. A run of these
// comes between wgmma_begin and wgmma_end.
template <typename T, bool IsDepthAcrossRows, int Sums>
__device__ __forceinline__ void wgmma(float (&s)[Sums], uint64_t left, uint64_t right) {
  if constexpr (std::is_same_v<T, Half>) {
    CVOPS_WGMMA(".f32.f16.f16")
  } else {
    CVOPS_WGMMA(".f32.bf16.bf16")
  }
}
#undef CVOPS_WGMMA
#undef CVOPS_WGMMA_OF
#undef CVOPS_SUMS_64
#undef CVOPS_SUMS_48
#undef CVOPS_SUMS_32
#undef CVOPS_SUMS_16
#undef CVOPS_SIXTEEN
#undef CVOPS_FOUR

__device__ __forceinline__ void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_end() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most this many of the warpgroup's runs of products are unfinished.
template <int Unfinished = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Unfinished) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across this point.
template <int Sums>
__device__ __forceinline__ void pin(float (&s)[Sums]) {
  for (float& sum : s) asm volatile("" : "+f"(sum));
}
#endif

}  // namespace cvops::cuda::warpgroup

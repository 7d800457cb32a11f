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
bool are_available();

// Returns the swizzled position of a row's pack within a panel, counted in packs.
CVOPS_INLINE int swizzled_index(int row, int pack) { return row * kPacks + (pack ^ row % kPacks); }

#if CVOPS_HAS_WARPGROUPS
__device__ __forceinline__ unsigned aligned_start(const void* shared) {
  return ceil_div<unsigned>(__cvta_generic_to_shared(shared), kAlignment) * kAlignment;
}

// Starts a copy of 16 bytes to shared memory. It writes zeros if `is_wanted` is false.
__device__ __forceinline__ void cp_async(unsigned target, const uint4* source, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(is_wanted ? 16 : 0));
}
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Waits until at most PendingGroups committed groups of copies are in flight, and then synchronises
// the block.
template <int PendingGroups>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(PendingGroups)
               : "memory");
  __syncthreads();
}

#define CVOPS_EIGHT(i)                                                                        \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])
#define CVOPS_THIRTY_TWO(i) \
  CVOPS_EIGHT(i), CVOPS_EIGHT(i + 8), CVOPS_EIGHT(i + 16), CVOPS_EIGHT(i + 24)
#define CVOPS_FIRST_SUMS                                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CVOPS_LATER_SUMS                                                                       \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define CVOPS_WGMMA(type)                                                                      \
  if constexpr (Sums == 32) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32" type type " {" CVOPS_FIRST_SUMS  \
                 "}, %32, %33, 1, 1, 1, %34, %34;"                                             \
                 : CVOPS_THIRTY_TWO(0)                                                         \
                 : "l"(a), "l"(b), "n"(int(IsDepthByRows)));                                   \
  } else {                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32" type type " {" CVOPS_FIRST_SUMS \
                 ", " CVOPS_LATER_SUMS "}, %64, %65, 1, 1, 1, %66, %66;"                       \
                 : CVOPS_THIRTY_TWO(0), CVOPS_THIRTY_TWO(32)                                   \
                 : "l"(a), "l"(b), "n"(int(IsDepthByRows)));                                   \
  }

// Starts adding to `s` the product, over a depth of 64, of the panel at `left` and one or two
// adjacent panels at `right`. The depth runs along each row of a panel (K-major), or with
// IsDepthByRows from row to row (MN-major).
template <typename T, bool IsDepthByRows, int Sums>
__device__ __forceinline__ void wgmma_async(float (&s)[Sums], unsigned left, unsigned right) {
  constexpr uint64_t kSwizzle128Bytes = uint64_t(1) << 62,
                     kStrideOffset = uint64_t(8 * kRowBytes / 16) << 32;
  constexpr uint64_t kDescriptor =
      kSwizzle128Bytes | kStrideOffset | (IsDepthByRows ? kPanelBytes / 16 : 1) << 16;
  constexpr int kStep = IsDepthByRows ? 16 * kRowBytes : 16 * sizeof(T);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint64_t a = kDescriptor | (left + i * kStep) % (1 << 18) / 16,
                   b = kDescriptor | (right + i * kStep) % (1 << 18) / 16;
    if constexpr (std::is_same_v<T, Half>) {
      CVOPS_WGMMA(".f16")
    } else {
      CVOPS_WGMMA(".bf16")
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Sums>
__device__ __forceinline__ void wgmma_wait(float (&s)[Sums]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // The empty asm keeps the compiler from reading an accumulator before the wait.
  for (float& sum : s) asm volatile("" : "+f"(sum));
}
#undef CVOPS_WGMMA
#undef CVOPS_LATER_SUMS
#undef CVOPS_FIRST_SUMS
#undef CVOPS_THIRTY_TWO
#undef CVOPS_EIGHT
#endif

}  // namespace cvops::cuda::warpgroup

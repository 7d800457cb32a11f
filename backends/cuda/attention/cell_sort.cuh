// What the bilinear scatters of deformable attention and deformable convolution share.
//
// Each sample adds a weighted row of gradients to its four corners, and the atomics are the
// bottleneck. So a block first sorts its samples by cell, in shared memory. Going through them in
// that order, it sums in registers and issues atomics only for the pixels that it leaves behind.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/core/rows.cuh"

namespace cvops::cuda::scattering {

constexpr int kThreads = 512;
// A cell is the square between four pixel centres. Its bin in the counting sort is given by its
// coordinates modulo these sizes. Cells that share a bin may interleave, which only costs atomics.
constexpr int kBinRows = 64, kBinColumns = 64, kBins = kBinRows * kBinColumns;

// `row` and `column` are those of the cell's top left corner, and may be -1.
__device__ __forceinline__ int bin_of(int row, int column) {
  return (row + 1u) % kBinRows * kBinColumns + (column + 1u) % kBinColumns;
}

// Gives each of a thread's samples its slot in the block's sorted order, and returns how many slots
// there are. A sample with a negative bin gets none. All threads of the block must call this, and
// may then overwrite `counts`, which is in shared memory and aligned to 16 bytes.
template <int Samples>
__device__ __forceinline__ int sort_by_bin(int (&counts)[kBins], const int (&bins)[Samples],
                                           int (&slots)[Samples]) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage temp_storage;
  constexpr int kBinsPerThread = kBins / kThreads;
  for (int i = 0; i < kBinsPerThread; ++i) counts[i * kThreads + threadIdx.x] = 0;
  __syncthreads();
  for (int k = 0; k < Samples; ++k) {
    if (bins[k] >= 0) slots[k] = atomicAdd(&counts[bins[k]], 1);
  }
  __syncthreads();
  int starts[kBinsPerThread], total, *own = counts + threadIdx.x * kBinsPerThread;
  for (int i = 0; i < kBinsPerThread; ++i) starts[i] = own[i];
  Scan(temp_storage).ExclusiveSum(starts, starts, total);
  for (int i = 0; i < kBinsPerThread; ++i) own[i] = starts[i];
  __syncthreads();
  for (int k = 0; k < Samples; ++k) {
    if (bins[k] >= 0) slots[k] += counts[bins[k]];
  }
  __syncthreads();
  return total;
}

// How a lane group shares the kChannels channels of a RowLayout: each of kLanes lanes has kPacks
// packs of kWidth channels, kStep apart. An atomic instruction should fill the sectors that it
// touches, so without vector atomics at least eight lanes take adjacent channels.
template <typename Layout>
struct AtomicLayout {
#if __CUDA_ARCH__ >= 900
  static constexpr int kWidth = Layout::kWidth;
#else
  static constexpr int kWidth = 1;
#endif
  static constexpr int kLanes = kWidth == 1 && Layout::kLanes < 8 ? 8 : Layout::kLanes;
  static constexpr int kStep = kLanes * kWidth, kPacks = Layout::kChannels / kStep;
  using Sums = float[kPacks][kWidth];

  __device__ static int first_channel() { return threadIdx.x % kLanes * kWidth; }

  // Adds a lane's packs to `target`. Only `channels` exist from there on, and at least one pack.
  __device__ __forceinline__ static void add(float* target, const Sums& sums, int channels) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack > 0 && pack * kStep >= channels) break;
      atomic_add(target + pack * kStep, sums[pack]);
    }
  }
};

}  // namespace cvops::cuda::scattering

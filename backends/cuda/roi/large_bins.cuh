// A thread block's loop over its bins, with load balancing for very large bins.
//
// Normally one group of lanes handles a bin. Under a huge box, that group would still be working
// long after all other threads had finished. So the whole block works on such a bin: each group
// takes some of its rows, and the results are reduced through shared memory.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

// A bin with more samples than this is split.
constexpr int kLargeBin = 4096;
// A warp with more large bins than this is already evenly loaded, and splits none.
constexpr int kMaxSplitBinsPerWarp = 4;

// float64 is mainly for gradient checks, and deform_psroi_pool's samples do not grow with
// its box, so neither is worth the extra code.
template <typename Boxes>
constexpr bool kSplitsLargeBins = std::is_same_v<typename Boxes::Number, float> &&
                                  !std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>;

// Reduces `result` over the block's groups of lanes, in order. The first group gets the total.
template <int Lanes, int Threads, typename Result, typename Merge>
__device__ __forceinline__ void merge_splits(Result& result, const Merge& merge) {
  __shared__ typename Result::Item thread_values[Threads];
#pragma unroll
  for (int i = 0; i < Result::kCount; ++i) {
    __syncthreads();
    thread_values[threadIdx.x] = result.of[i];
    __syncthreads();
    CVOPS_NO_UNROLL
    for (int later = threadIdx.x + Lanes; threadIdx.x < Lanes && later < Threads; later += Lanes) {
      result.of[i] = merge(result.of[i], thread_values[later]);
    }
  }
}

// The block takes Threads / Lanes consecutive bins. work(number, bin, split) returns the Values of
// some rows of a bin, and merge(earlier, later) combines two of their elements. One group of lanes
// then calls finish(number, bin, Values). If Lanes > 1 or kSplitsLargeBins holds, a barrier
// follows, so what `finish` wrote to shared memory can be read on return.
template <int Lanes, int Threads, typename Boxes, typename Work, typename Merge, typename Finish>
__device__ __forceinline__ void for_bins_of_block(const NumberedBins<Boxes>& bins, const Work& work,
                                                  const Merge& merge, const Finish& finish) {
  constexpr int kBins = Threads / Lanes;
  const unsigned group = threadIdx.x / Lanes, first = blockIdx.x * kBins,
                 last = bins.boxes.shape.bins() - 1;
  const auto own_bin = bins[min(first + group, last)];
  const bool exists = first + group <= last;
  bool is_split = kSplitsLargeBins<Boxes> && exists && own_bin.samples() > kLargeBin;
  if (kSplitsLargeBins<Boxes> && kWarpSize / Lanes > kMaxSplitBinsPerWarp) {
    is_split &= __popc(__ballot_sync(kFullMask, is_split)) <= kMaxSplitBinsPerWarp * Lanes;
  }
  if (exists && !is_split)
    finish(first + group, own_bin, work(first + group, own_bin, roi::RowSplit{}));
  if (Lanes == 1 && !kSplitsLargeBins<Boxes>) return;
  if (!__syncthreads_or(is_split) || !kSplitsLargeBins<Boxes>) return;
  CVOPS_NO_UNROLL
  for (int bin_in_block = 0; bin_in_block < kBins; ++bin_in_block) {
    if (!__syncthreads_or(is_split && group == bin_in_block)) continue;
    const auto bin = bins[first + bin_in_block];
    auto result = work(first + bin_in_block, bin, roi::RowSplit{int(group), __ffs(kBins) - 1});
    merge_splits<Lanes, Threads>(result, merge);
    if (group == 0) finish(first + bin_in_block, bin, result);
  }
  __syncthreads();
}

}  // namespace cvops::cuda

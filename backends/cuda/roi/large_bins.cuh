// Bins with so many samples that their own lanes would end long after all other threads, as under
// one huge box. All of the block works on such a bin, each group of lanes on a part of its rows.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

constexpr int kLargeBin = 4096;
// A warp with more large bins than this is evenly loaded as it is.
constexpr int kMaxSplitBinsPerWarp = 4;

// float64 is for checking, and a position-sensitive bin's samples do not grow with its box.
template <typename Boxes>
constexpr bool kSplitsLargeBins = std::is_same_v<typename Boxes::Number, float> &&
                                  !std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>;

// Leaves the merged Values of all parts with the first group of lanes.
template <int Lanes, int Threads, typename Result, typename Merge>
__device__ __forceinline__ void merge_splits(Result& result, const Merge& merge) {
  __shared__ typename Result::Item thread_values[Threads];
#pragma unroll
  for (int i = 0; i < Result::kCount; ++i) {
    __syncthreads();
    thread_values[threadIdx.x] = result.of[i];
    __syncthreads();
    CVOPS_ROLLED
    for (int later = threadIdx.x + Lanes; threadIdx.x < Lanes && later < Threads; later += Lanes) {
      result.of[i] = merge(result.of[i], thread_values[later]);
    }
  }
}

// The block takes Threads / Lanes consecutive bins. The Values that work(number, bin, part) returns
// are joined by merge(earlier, later), and one group of lanes calls finish(number, bin, Values).
// What `finish` leaves in shared memory is ready on return.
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
  CVOPS_ROLLED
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

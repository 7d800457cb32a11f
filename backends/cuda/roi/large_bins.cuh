// Bins with so many samples that their own lanes would end long after all other threads, as under
// one huge box. All of the block works on such a bin, each group of lanes on a part of its rows.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

constexpr int kLargeBin = 4096;
// A warp with more large bins than this is evenly loaded as it is.
constexpr int kMaxSharedAWarp = 4;

// float64 is for checking, and a position-sensitive bin's samples do not grow with its box.
template <typename Boxes>
constexpr bool kSharesBins = std::is_same_v<typename Boxes::Number, float> &&
                             !std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>;

// Leaves the merged Values of all parts with the first group of lanes.
template <int Lanes, int Threads, typename Result, typename Merge>
__device__ __forceinline__ void merge_parts(Result& result, const Merge& merge) {
  __shared__ typename Result::Item of_threads[Threads];
#pragma unroll
  for (int i = 0; i < Result::kCount; ++i) {
    __syncthreads();
    of_threads[threadIdx.x] = result.of[i];
    __syncthreads();
    CVOPS_ROLLED
    for (int later = threadIdx.x + Lanes; threadIdx.x < Lanes && later < Threads; later += Lanes) {
      result.of[i] = merge(result.of[i], of_threads[later]);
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
  const auto own = bins[min(first + group, last)];
  const bool exists = first + group <= last;
  bool is_shared = kSharesBins<Boxes> && exists && own.samples() > kLargeBin;
  if (kSharesBins<Boxes> && kWarpSize / Lanes > kMaxSharedAWarp) {
    is_shared &= __popc(__ballot_sync(kFullMask, is_shared)) <= kMaxSharedAWarp * Lanes;
  }
  if (exists && !is_shared) finish(first + group, own, work(first + group, own, roi::Part{}));
  if (Lanes == 1 && !kSharesBins<Boxes>) return;
  if (!__syncthreads_or(is_shared) || !kSharesBins<Boxes>) return;
  CVOPS_ROLLED
  for (int place = 0; place < kBins; ++place) {
    if (!__syncthreads_or(is_shared && group == place)) continue;
    const auto bin = bins[first + place];
    auto result = work(first + place, bin, roi::Part{int(group), __ffs(kBins) - 1});
    merge_parts<Lanes, Threads>(result, merge);
    if (group == 0) finish(first + place, bin, result);
  }
  __syncthreads();
}

}  // namespace cvops::cuda

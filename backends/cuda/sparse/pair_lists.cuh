// A table's pairs, listed by tap, and shared out in equal parts.
#pragma once

#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

struct PairLists {
  int2* pairs;  // (source, row)
  int* ends;    // (tap, segment of rows)
  int taps, segments, splits;

  __device__ __forceinline__ int start_of(int tap, int segment = 0) const {
    return tap || segment ? ends[int64_t(tap) * segments + segment - 1] : 0;
  }

  // A tap has one share, and more in proportion to its pairs.
  __device__ int first_split(int tap) const {
    return tap + int64_t(splits - taps) * start_of(tap) / max(start_of(taps), 1);
  }

  // A tap's shares take its steps in turn. So all go through the rows together, and meet in the
  // cache.
  struct Split {
    int64_t first, stride, end;
  };
  __device__ Split split(int split_index, int pairs_per_step) const {
    int tap = 0;
    for (int first = 0; first < taps; first += kWarpSize) {
      const int lane_tap = first + lane_id() + 1;
      tap += __popc(ballot(lane_tap < taps && first_split(lane_tap) <= split_index));
    }
    const int64_t split_in_tap = split_index - first_split(tap),
                  count = first_split(tap + 1) - first_split(tap);
    return {start_of(tap) + split_in_tap * pairs_per_step, max(count, int64_t(1)) * pairs_per_step,
            start_of(tap + 1)};
  }

  __device__ __forceinline__ int2 at(int64_t position, const Split& split) const {
    return position < split.end ? __ldg(pairs + position) : int2{-1, -1};
  }
};

constexpr int kSegmentRows = 256, kListThreads = 256;

// A block turns a segment's entries for up to 32 taps, and its warps then count or list them.
template <bool IsCounting>
__global__ __launch_bounds__(kListThreads) void compact_pairs(const int* rulebook, int64_t rows,
                                                              unsigned in_rows, PairLists lists) {
  constexpr int kWarps = kListThreads / kWarpSize;
  __shared__ int entries[kSegmentRows][kWarpSize + 1];
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), first_tap = blockIdx.y * kWarpSize;
  const int taps = min(lists.taps - first_tap, kWarpSize), first = blockIdx.x * kSegmentRows;
  const int count = min(rows - first, int64_t(kSegmentRows));
  rulebook += int64_t(first) * lists.taps + first_tap + lane;
#pragma unroll 16
  for (int i = warp; i < kSegmentRows; i += kWarps)
    entries[i][lane] = i < count && lane < taps ? __ldg(rulebook + i * lists.taps) : -1;
  __syncthreads();
  for (int tap = warp; tap < taps; tap += kWarps) {
    int position = IsCounting ? 0 : lists.start_of(first_tap + tap, blockIdx.x);
    for (int i = lane; i < kSegmentRows; i += kWarpSize) {
      const unsigned in_row = entries[i][tap], paired = ballot(in_row < in_rows);
      if (!IsCounting && in_row < in_rows)
        lists.pairs[position + __popc(paired & lanemask_lt())] = {int(in_row), first + i};
      position += __popc(paired);
    }
    if (IsCounting && lane == 0)
      lists.ends[int64_t(first_tap + tap) * lists.segments + blockIdx.x] = position;
  }
}

inline PairLists build_pair_lists(const Context& context, const Tensor& rulebook, int64_t in_rows,
                                  int splits) {
  if (rulebook.numel() > INT_MAX)
    reject("a weight's gradient is over 2^31 pairs or more; split the batch");
  const int taps = rulebook.sizes[1], segments = ceil_div(rulebook.sizes[0], kSegmentRows);
  Tensor pairs = Tensor::dense(Dtype::int64, {rulebook.numel()}),
         ends = Tensor::dense(Dtype::int32, {taps, segments});
  context.allocate({&pairs, &ends});
  const PairLists lists{pairs.data<int2>(), ends.data<int>(), taps, segments, splits};
  const auto pass = [&](auto kernel) {
    launch(context, kernel, {segments, kListThreads, 0, ceil_div(taps, kWarpSize)},
           rulebook.data<const int>(), rulebook.sizes[0], unsigned(in_rows), lists);
  };
  pass(compact_pairs<true>);
  inclusive_scan(context, lists.ends, ends.numel());
  pass(compact_pairs<false>);
  return lists;
}

}  // namespace cvops::cuda

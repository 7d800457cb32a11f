// A table's pairs, listed by tap, and shared out in equal parts.
#pragma once

#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

struct Lists {
  int2* pairs;  // (source, row)
  int* ends;    // (tap, segment of rows)
  int taps, segments, shares;

  __device__ __forceinline__ int start_of(int tap, int segment = 0) const {
    return tap || segment ? ends[int64_t(tap) * segments + segment - 1] : 0;
  }

  // A tap has one share, and more in proportion to its pairs.
  __device__ int first_share(int tap) const {
    return tap + int64_t(shares - taps) * start_of(tap) / max(start_of(taps), 1);
  }

  // A tap's shares take its steps in turn. So all go through the rows together, and meet in the
  // cache.
  struct Share {
    int64_t first, stride, end;
  };
  __device__ Share share(int number, int pairs_a_step) const {
    int tap = 0;
    for (int first = 0; first < taps; first += kWarpSize) {
      const int own = first + lane_id() + 1;
      tap += __popc(ballot(own < taps && first_share(own) <= number));
    }
    const int64_t own = number - first_share(tap), count = first_share(tap + 1) - first_share(tap);
    return {start_of(tap) + own * pairs_a_step, max(count, int64_t(1)) * pairs_a_step,
            start_of(tap + 1)};
  }

  __device__ __forceinline__ int2 at(int64_t place, const Share& share) const {
    return place < share.end ? __ldg(pairs + place) : int2{-1, -1};
  }
};

constexpr int kSegment = 256, kListers = 256;

// A block turns a segment's entries for up to 32 taps, and its warps then count or list them.
template <bool IsCounting>
__global__ __launch_bounds__(kListers) void list_pairs(const int* table, int64_t rows,
                                                       unsigned sources, Lists lists) {
  constexpr int kWarps = kListers / kWarpSize;
  __shared__ int entries[kSegment][kWarpSize + 1];
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), first_tap = blockIdx.y * kWarpSize;
  const int taps = min(lists.taps - first_tap, kWarpSize), first = blockIdx.x * kSegment;
  const int count = min(rows - first, int64_t(kSegment));
  table += int64_t(first) * lists.taps + first_tap + lane;
#pragma unroll 16
  for (int i = warp; i < kSegment; i += kWarps)
    entries[i][lane] = i < count && lane < taps ? __ldg(table + i * lists.taps) : -1;
  __syncthreads();
  for (int tap = warp; tap < taps; tap += kWarps) {
    int place = IsCounting ? 0 : lists.start_of(first_tap + tap, blockIdx.x);
    for (int i = lane; i < kSegment; i += kWarpSize) {
      const unsigned source = entries[i][tap], paired = ballot(source < sources);
      if (!IsCounting && source < sources)
        lists.pairs[place + __popc(paired & lanemask_lt())] = {int(source), first + i};
      place += __popc(paired);
    }
    if (IsCounting && lane == 0)
      lists.ends[int64_t(first_tap + tap) * lists.segments + blockIdx.x] = place;
  }
}

inline Lists lists_of(const Context& context, const Tensor& table, int64_t sources, int shares) {
  if (table.numel() > INT_MAX)
    reject("a weight's gradient is over 2^31 pairs or more; split the batch");
  const int taps = table.sizes[1], segments = ceil_div(table.sizes[0], kSegment);
  Tensor pairs = Tensor::dense(Dtype::int64, {table.numel()}),
         ends = Tensor::dense(Dtype::int32, {taps, segments});
  context.allocate({&pairs, &ends});
  const Lists lists{pairs.data<int2>(), ends.data<int>(), taps, segments, shares};
  const auto pass = [&](auto kernel) {
    launch(context, kernel, {segments, kListers, 0, ceil_div(taps, kWarpSize)},
           table.data<const int>(), table.sizes[0], unsigned(sources), lists);
  };
  pass(list_pairs<true>);
  inclusive_scan(context, lists.ends, ends.numel());
  pass(list_pairs<false>);
  return lists;
}

}  // namespace cvops::cuda

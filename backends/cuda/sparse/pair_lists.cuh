// Compacts a rulebook into a list of (input row, output row) pairs for each tap, and divides the
// lists into splits of about equal length for the weight gradient's split-K GEMM.
#pragma once

#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

struct PairLists {
  int2* pairs;  // (input row, output row), sorted by tap and then by output row
  int* ends;    // where the pairs of each (tap, segment of rows) end
  int taps, segments, splits;
  bool is_swapped = false;  // whether `at` exchanges the two rows of a pair

  __device__ __forceinline__ int start_of(int tap, int segment = 0) const {
    return tap || segment ? ends[int64_t(tap) * segments + segment - 1] : 0;
  }

  // Returns a tap's first split. Each tap has one split, and the rest are dealt out in proportion
  // to the taps' pairs.
  __device__ int first_split(int tap) const {
    return tap + int64_t(splits - taps) * start_of(tap) / max(start_of(taps), 1);
  }

  // A split takes one step of pairs at `first`, and another every `stride` until `end`. A tap's
  // splits are interleaved like this so that all splits move through the rows together, and find
  // each other's rows in the cache.
  struct Split {
    int64_t first, stride, end;
  };
  // The whole warp must call this, since the lanes search for the split's tap together.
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

  // Returns the pair at a position, or (-1, -1) beyond the split's end.
  __device__ __forceinline__ int2 at(int64_t position, const Split& split) const {
    const int* rows = reinterpret_cast<const int*>(pairs + position);
    return position < split.end ? int2{__ldg(rows + is_swapped), __ldg(rows + !is_swapped)}
                                : int2{-1, -1};
  }
};

constexpr int kSegmentRows = 256, kListThreads = 256;

// One pass of a stream compaction: it counts the pairs if IsCounting, and otherwise writes them at
// the offsets that a scan of the counts gave. A block loads a segment of 256 rows by up to 32 taps
// into shared memory, to transpose it. Each warp then takes a tap at a time, and ranks its pairs by
// ballot.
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

// Returns how many int32 the lists of a rulebook take: room for every entry to be a pair, and then
// the `ends`. plans.py has the same formula.
inline int64_t size_of_pair_lists(const Tensor& rulebook) {
  return (2 * rulebook.sizes[0] + ceil_div(rulebook.sizes[0], kSegmentRows)) * rulebook.sizes[1];
}

inline PairLists pair_lists_in(const Tensor& memory, const Tensor& rulebook, int splits) {
  return {memory.data<int2>(), memory.data<int>() + 2 * rulebook.numel(), int(rulebook.sizes[1]),
          int(ceil_div(rulebook.sizes[0], kSegmentRows)), splits};
}

inline void fill_pair_lists(const Context& context, const Tensor& rulebook, int64_t in_rows,
                            const PairLists& lists) {
  const int taps = lists.taps, segments = lists.segments;
  const auto pass = [&](auto kernel) {
    launch(context, kernel, {segments, kListThreads, 0, ceil_div(taps, kWarpSize)},
           rulebook.data<const int>(), rulebook.sizes[0], unsigned(in_rows), lists);
  };
  pass(compact_pairs<true>);
  inclusive_scan(context, lists.ends, int64_t(taps) * segments);
  pass(compact_pairs<false>);
}

}  // namespace cvops::cuda

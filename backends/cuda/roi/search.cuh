// Lists the bins that touch a tile of the map, in increasing order, from the index of index.cuh.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/roi/hot_tiles.cuh"

namespace cvops::cuda {

// The parameters of the gather_tiles kernel.
template <typename Boxes>
struct GatherParams {
  NumberedBins<Boxes> bins;
  BinIndex index;
  HotTiles hot_tiles;
  BinGradients<typename Boxes::Number> grad;
  // This is (bins, argmax_pitch), and only max pooling has it.
  const int* argmaxes;
  int argmax_pitch;
  roi::FeatureMap target;
  bool is_split_launch = false;
  FastDivisor tiles_across{index.tiles_across}, tiles_down{index.tiles_down};
  FastDivisor planes_per_image{bins.boxes.shape.classes * bins.boxes.shape.regions};

  __device__ const int* argmaxes_of(int bin) const {
    return argmaxes + int64_t(bin) * argmax_pitch;
  }
  __device__ int plane(unsigned tile) const { return tile / tiles_across / tiles_down; }
  __device__ int top(unsigned tile) const {
    return (tile / tiles_across % tiles_down) << index.tile_rows_log2;
  }
  __device__ int left(unsigned tile) const {
    return (tile % tiles_across) << index.tile_columns_log2;
  }
};

// A search by a whole block, in two steps of stream compaction. It expands the set bits of the
// tile's bitmap into a list of bin groups, and then keeps those of their bins whose rectangles
// overlap the tile. Block-wide prefix sums keep both lists in order.
template <int Threads>
class BinSearch {
 public:
  using Scan = cub::BlockScan<int, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    int groups[Threads], found[2 * Threads];
    typename Scan::TempStorage scan;
  };

  template <typename Problem>
  __device__ BinSearch(Shared& shared, const Problem& problem, const TileTask& task, int height,
                       int width)
      : shared_(shared),
        index_(problem.index),
        task_(task),
        bins_(problem.bins.boxes.shape.bins()) {
    const int rows = problem.bins.boxes.shape.height, plane = problem.plane(task.tile);
    const int top = problem.top(task.tile), left = problem.left(task.tile);
    tile_ = shifted_down({top, min(top + height, rows), left, left + width}, plane * rows);
    const int2 range = index_.image_word_ranges[plane / problem.planes_per_image];
    next_word_ = index_.words - range.x, end_word_ = range.y;
  }

  // Counts the bin groups of the whole tile. Call it before next().
  __device__ __forceinline__ int count_groups() const {
    int own = 0;
    CVOPS_NO_UNROLL
    for (int word = next_word_ + threadIdx.x; word < end_word_; word += Threads) {
      own += __popcll(index_.bitmap_of(task_.tile)[word]);
    }
    const int total = exclusive_scan(own).total;
    __syncthreads();
    return total;
  }

  // Puts the next batch of bins in shared.found, and returns their number, which is 0 at the end.
  __device__ __forceinline__ int next() {
    int count = 0;
    for (; count <= Threads; next_candidate_ += Threads) {
      if (next_candidate_ >= candidates_)
        next_candidate_ = 0, candidates_ = list_groups() * kBinsPerGroup;
      if (candidates_ == 0) break;
      const int candidate = next_candidate_ + threadIdx.x;
      const int bin = candidate < candidates_
                          ? shared_.groups[candidate / kBinsPerGroup] * kBinsPerGroup +
                                candidate % kBinsPerGroup
                          : bins_;
      const bool wanted = bin < bins_ && touches(index_.rects[bin]);
      const PrefixSum prefix = exclusive_scan(wanted);
      if (wanted) shared_.found[count + prefix.before] = bin;
      count += prefix.total;
      __syncthreads();
    }
    return count;
  }

 private:
  struct PrefixSum {
    int before, total;
  };

  // Fills shared.groups, and returns its length. Each thread holds one word of the bitmap, and
  // keeps for the next call any bits that do not fit in the list.
  __device__ __forceinline__ int list_groups() {
    while (bits_remain_ || next_word_ < end_word_) {
      if (!bits_remain_) {
        const int word = next_word_ + threadIdx.x;
        word_ = word < end_word_ ? index_.bitmap_of(task_.tile)[word] : 0;
        if (task_.splits > 1) word_ &= task_.groups();
        next_word_ += Threads;
      }
      const PrefixSum prefix = exclusive_scan(__popcll(word_));
      const int first = (next_word_ - Threads + threadIdx.x) * kGroupsPerWord;
      CVOPS_NO_UNROLL
      for (int slot = prefix.before; word_ && slot < Threads; ++slot, word_ &= word_ - 1) {
        shared_.groups[slot] = first + __ffsll(word_) - 1;
      }
      __syncthreads();
      bits_remain_ = prefix.total > Threads;
      if (prefix.total > 0) return min(prefix.total, Threads);
    }
    return 0;
  }

  __device__ bool touches(roi::Rect rect) const {
    return (rect.top < tile_.bottom) & (tile_.top < rect.bottom) & (rect.left < tile_.right) &
           (tile_.left < rect.right);
  }

  // A prefix sum over the block's threads. There must be a barrier between two calls.
  __device__ __forceinline__ PrefixSum exclusive_scan(int count) const {
    PrefixSum prefix;
    Scan(shared_.scan).ExclusiveSum(count, prefix.before, prefix.total);
    return prefix;
  }

  Shared& shared_;
  const BinIndex& index_;
  const TileTask& task_;
  const int bins_;
  roi::Rect tile_;
  BitmapWord word_ = 0;
  bool bits_remain_ = false;
  int next_word_, end_word_, next_candidate_ = 0, candidates_ = 0;
};

}  // namespace cvops::cuda

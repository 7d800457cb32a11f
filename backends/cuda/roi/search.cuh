// Finding the bins that touch a tile of the map, always in the same order.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/roi/crowds.cuh"

namespace cvops::cuda {

// What a kernel needs to gather the gradient of the input, a tile to a block.
template <typename Boxes>
struct Gathering {
  NumberedBins<Boxes> bins;
  BinIndex index;
  Crowds crowds;
  BinGradients<typename Boxes::Number> grad;
  const int* winners;  // (bins, winners_pitch), for a maximum
  int winners_pitch;
  roi::Map target;
  bool by_helpers = false;
  FastDivisor tiles_across{index.tiles_across}, tiles_down{index.tiles_down};
  FastDivisor planes_an_image{bins.boxes.shape.classes * bins.boxes.shape.regions};

  __device__ const int* winners_of(int bin) const { return winners + int64_t(bin) * winners_pitch; }
  __device__ int plane(unsigned tile) const { return tile / tiles_across / tiles_down; }
  __device__ int top(unsigned tile) const {
    return (tile / tiles_across % tiles_down) << index.tile_rows_log2;
  }
  __device__ int left(unsigned tile) const {
    return (tile % tiles_across) << index.tile_columns_log2;
  }
};

// A block of Threads threads lists the octets that are marked for its tile, and looks through them.
template <int Threads>
class BinSearch {
 public:
  using Scan = cub::BlockScan<int, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    int octets[Threads], found[2 * Threads];
    typename Scan::TempStorage scan;
  };

  template <typename Problem>
  __device__ BinSearch(Shared& shared, const Problem& problem, const Share& share, int height,
                       int width)
      : shared_(shared),
        index_(problem.index),
        share_(share),
        bins_(problem.bins.boxes.shape.bins()) {
    const int rows = problem.bins.boxes.shape.height, plane = problem.plane(share.tile);
    const int top = problem.top(share.tile), left = problem.left(share.tile);
    tile_ = lowered({top, min(top + height, rows), left, left + width}, plane * rows);
    const int2 range = index_.words_of_images[plane / problem.planes_an_image];
    next_word_ = index_.words - range.x, end_word_ = range.y;
  }

  // Of the whole tile, before the search starts.
  __device__ __forceinline__ int count_octets() const {
    int own = 0;
    CVOPS_ROLLED
    for (int word = next_word_ + threadIdx.x; word < end_word_; word += Threads) {
      own += __popcll(index_.marks_of(share_.tile)[word]);
    }
    const int total = allot(own).total;
    __syncthreads();
    return total;
  }

  // Lists more bins in shared.found, and returns how many; 0 when there are no more.
  __device__ __forceinline__ int next() {
    int count = 0;
    for (; count <= Threads; next_candidate_ += Threads) {
      if (next_candidate_ >= candidates_) next_candidate_ = 0, candidates_ = list_octets() * kOctet;
      if (candidates_ == 0) break;
      const int candidate = next_candidate_ + threadIdx.x;
      const int bin = candidate < candidates_
                          ? shared_.octets[candidate / kOctet] * kOctet + candidate % kOctet
                          : bins_;
      const bool wanted = bin < bins_ && touches(index_.rects[bin]);
      const Places places = allot(wanted);
      if (wanted) shared_.found[count + places.own] = bin;
      count += places.total;
      __syncthreads();
    }
    return count;
  }

 private:
  struct Places {
    int own, total;
  };

  // Each thread holds a word of marks, and keeps those for which the list has no room yet.
  __device__ __forceinline__ int list_octets() {
    while (marks_remain_ || next_word_ < end_word_) {
      if (!marks_remain_) {
        const int word = next_word_ + threadIdx.x;
        marks_ = word < end_word_ ? index_.marks_of(share_.tile)[word] : 0;
        if (share_.parts > 1) marks_ &= share_.octets();
        next_word_ += Threads;
      }
      const Places places = allot(__popcll(marks_));
      const int first = (next_word_ - Threads + threadIdx.x) * kOctetsAWord;
      CVOPS_ROLLED
      for (int place = places.own; marks_ && place < Threads; ++place, marks_ &= marks_ - 1) {
        shared_.octets[place] = first + __ffsll(marks_) - 1;
      }
      __syncthreads();
      marks_remain_ = places.total > Threads;
      if (places.total > 0) return min(places.total, Threads);
    }
    return 0;
  }

  __device__ bool touches(roi::Rect rect) const {
    return (rect.top < tile_.bottom) & (tile_.top < rect.bottom) & (rect.left < tile_.right) &
           (tile_.left < rect.right);
  }

  // Consecutive places in a list, in the order of the threads. A barrier must part two calls.
  __device__ __forceinline__ Places allot(int count) const {
    Places places;
    Scan(shared_.scan).ExclusiveSum(count, places.own, places.total);
    return places;
  }

  Shared& shared_;
  const BinIndex& index_;
  const Share& share_;
  const int bins_;
  roi::Rect tile_;
  Marks marks_ = 0;
  bool marks_remain_ = false;
  int next_word_, end_word_, next_candidate_ = 0, candidates_ = 0;
};

}  // namespace cvops::cuda

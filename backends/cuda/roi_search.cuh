// Finding the bins that touch a tile of the map, always in the same order.
#pragma once

#include "cuda/roi.cuh"

namespace cvops::cuda {

// A box has rows, and a row has bins.
enum Tier { kBoxes, kRowsOfBins, kBins, kTiers };

// Where each of them lies. Rows of pixels are counted through all planes for a bin, and otherwise
// all images, so a rectangle also names its plane or image.
struct BinIndex {
  roi::Rect* rects[kTiers];
  Divisor by_siblings[kTiers];
  // For each image, its first box counted from the end, and its last box plus 1. Both are then
  // maxima that start at zero. Null when there are so few boxes that all may be looked at.
  int2* boxes_of_images;

  BinIndex(const roi::Shape& shape, roi::Rect* room, int2* boxes_of_images)
      : rects{room, room + shape.boxes, room + int64_t(shape.boxes) * (1 + shape.rows)},
        by_siblings{{}, Divisor(shape.rows), Divisor(shape.columns)},
        boxes_of_images(boxes_of_images) {}
};

__device__ __forceinline__ roi::Rect lowered(roi::Rect rect, int rows) {
  return {rect.top + rows, rect.bottom + rows, rect.left, rect.right};
}

__device__ __forceinline__ roi::Rect hull(roi::Rect a, roi::Rect b) {
  return {min(a.top, b.top), max(a.bottom, b.bottom), min(a.left, b.left), max(a.right, b.right)};
}

// A warp for each box.
template <typename Boxes>
__global__ void index_bins(NumberedBins<Boxes> bins, BinIndex index) {
  const roi::Shape& shape = bins.boxes.shape;
  const int box = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (box >= shape.boxes) return;
  const roi::Rect nowhere{INT_MAX, 0, INT_MAX, 0};
  for (int i = threadIdx.x % kWarp; i < shape.bins_a_box(); i += kWarp) {
    const int number = box * shape.bins_a_box() + i;
    const auto bin = bins[number];
    const roi::Rect own = bin.bounds();
    index.rects[kBins][number] = own.empty() ? nowhere : lowered(own, bin.plane * shape.height);
  }
  __syncwarp();
  const int planes_an_image = shape.classes * shape.regions;
  roi::Rect all = nowhere;
  for (int i = threadIdx.x % kWarp; i < shape.rows; i += kWarp) {
    const int row = box * shape.rows + i;
    roi::Rect of_row = nowhere;
    for (int column = 0; column < shape.columns; ++column) {
      roi::Rect rect = index.rects[kBins][row * shape.columns + column];
      if (planes_an_image > 1 && !rect.empty()) {
        const int plane = rect.top / shape.height;
        rect = lowered(rect, (plane / planes_an_image - plane) * shape.height);
      }
      of_row = hull(of_row, rect);
    }
    index.rects[kRowsOfBins][row] = of_row, all = hull(all, of_row);
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto swap = [&](int value) { return __shfl_xor_sync(kWholeWarp, value, distance); };
    all = hull(all, {swap(all.top), swap(all.bottom), swap(all.left), swap(all.right)});
  }
  if (threadIdx.x % kWarp > 0) return;
  index.rects[kBoxes][box] = all;
  if (index.boxes_of_images && !all.empty()) {
    int2& range = index.boxes_of_images[all.top / shape.height];
    atomicMax(&range.x, shape.boxes - box);
    atomicMax(&range.y, box + 1);
  }
}

// A block of Threads threads looks through the boxes, the rows of those that it meets, and so on.
template <int Threads>
class BinSearch {
 public:
  struct Shared {
    int found[kTiers][2 * Threads], found_by_warp[Threads / kWarp];
  };

  __device__ BinSearch(Shared& shared, const BinIndex& index, const roi::Shape& shape, int plane,
                       roi::Rect tile)
      : shared_(shared), index_(index), shape_(shape), tile_(lowered(tile, plane * shape.height)) {
    const int image = plane / (shape.classes * shape.regions);
    rows_to_plane_ = (plane - image) * shape.height, end_[kBoxes] = shape.boxes;
    if (index.boxes_of_images) {
      const int2 range = index.boxes_of_images[image];
      next_[kBoxes] = shape.boxes - range.x, end_[kBoxes] = range.y;
    }
  }

  // Lists more in shared.found[T], and returns how many; 0 when there are no more.
  template <int T = kBins>
  __device__ __forceinline__ int next() {
    const int siblings = T == kBins ? shape_.columns : shape_.rows;
    int count = 0;
    for (; count <= Threads; next_[T] += Threads) {
      if constexpr (T > kBoxes) {
        if (next_[T] >= end_[T]) next_[T] = 0, end_[T] = next<T - 1>() * siblings;
      }
      if (next_[T] >= end_[T]) break;
      const int place = next_[T] + threadIdx.x;
      int item = min(place, end_[T] - 1);
      if constexpr (T > kBoxes) {
        const int parent = item / index_.by_siblings[T];
        item += (shared_.found[T - 1][parent] - parent) * siblings;
      }
      const roi::Rect rect = index_.rects[T][item];
      const bool wanted = place < end_[T] && touches(rect, T == kBins ? 0 : rows_to_plane_);
      count = append(shared_.found[T], count, item, wanted);
    }
    return count;
  }

 private:
  __device__ bool touches(roi::Rect rect, int rows_lower) const {
    return (rect.top < tile_.bottom - rows_lower) & (tile_.top - rows_lower < rect.bottom) &
           (rect.left < tile_.right) & (tile_.left < rect.right);
  }

  // Adds the wanted items in the order of their threads, and returns the list's new length.
  __device__ int append(int* list, int length, int item, bool wanted) {
    const unsigned votes = __ballot_sync(kWholeWarp, wanted), lane = threadIdx.x % kWarp;
    if (lane == 0) shared_.found_by_warp[threadIdx.x / kWarp] = __popc(votes);
    const int found = __syncthreads_count(wanted);
    if (wanted) {
      int place = length + __popc(votes & ((1u << lane) - 1));
      for (int warp = 0; warp < threadIdx.x / kWarp; ++warp) place += shared_.found_by_warp[warp];
      list[place] = item;
    }
    if (found) __syncthreads();
    return length + found;
  }

  Shared& shared_;
  const BinIndex& index_;
  const roi::Shape& shape_;
  const roi::Rect tile_;
  int rows_to_plane_, next_[kTiers] = {}, end_[kTiers] = {};
};

// What a kernel needs to gather the gradient of the input, a tile to a block.
template <typename T, typename Boxes>
struct Gathering {
  NumberedBins<Boxes> bins;
  BinIndex index;
  const T* grad;       // (bins, channels)
  const int* winners;  // (bins, winners_pitch), for a maximum
  int winners_pitch;
  roi::Planes<T> target;
  Divisor tiles_across, tiles_down;

  __device__ int plane() const { return blockIdx.x / tiles_across / tiles_down; }
  __device__ int tile_row() const { return blockIdx.x / tiles_across % tiles_down; }
  __device__ int tile_column() const { return blockIdx.x % tiles_across; }
};

}  // namespace cvops::cuda

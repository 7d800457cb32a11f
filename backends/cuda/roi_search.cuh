// Finding the bins that touch a tile of the map, always in the same order.
#pragma once

#include "cuda/roi.cuh"

namespace cvops::cuda {

// Where bins and boxes lie. Rows are counted through all planes for a bin, and all images for a
// box, so a rectangle also names its plane or image.
struct BinIndex {
  roi::Rect* of_bins;
  roi::Rect* of_boxes;
  // For each image, its first box counted from the end, and its last box plus 1. Both are then
  // maxima that start at zero. Null when there are so few boxes that all may be looked at.
  int2* boxes_of_images;
};

__device__ __forceinline__ roi::Rect lowered(roi::Rect rect, int rows) {
  return {rect.top + rows, rect.bottom + rows, rect.left, rect.right};
}

// A warp for each box.
template <typename Boxes>
__global__ void index_bins(NumberedBins<Boxes> bins, BinIndex index) {
  const roi::Shape& shape = bins.boxes.shape;
  const int box = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (box >= shape.boxes) return;
  const roi::Rect nowhere{INT_MAX, 0, INT_MAX, 0};
  roi::Rect all = nowhere;
  const auto include = [&](roi::Rect other) {
    all = {min(all.top, other.top), max(all.bottom, other.bottom), min(all.left, other.left),
           max(all.right, other.right)};
  };
  for (int i = threadIdx.x % kWarp; i < shape.bins_a_box(); i += kWarp) {
    const int number = box * shape.bins_a_box() + i;
    const auto bin = bins[number];
    const roi::Rect own = bin.bounds();
    const int image = bin.plane / (shape.classes * shape.regions);
    index.of_bins[number] = own.empty() ? nowhere : lowered(own, bin.plane * shape.height);
    if (!own.empty()) include(lowered(own, image * shape.height));
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto swap = [&](int value) { return __shfl_xor_sync(kWholeWarp, value, distance); };
    include({swap(all.top), swap(all.bottom), swap(all.left), swap(all.right)});
  }
  if (threadIdx.x % kWarp > 0) return;
  index.of_boxes[box] = all;
  if (index.boxes_of_images && !all.empty()) {
    int2& range = index.boxes_of_images[all.top / shape.height];
    atomicMax(&range.x, shape.boxes - box);
    atomicMax(&range.y, box + 1);
  }
}

// A block of Threads threads looks through the boxes, and through the bins of those that it meets.
template <int Threads>
class BinSearch {
 public:
  struct Shared {
    int boxes[2 * Threads], bins[2 * Threads], found_by_warp[Threads / kWarp];
  };

  __device__ BinSearch(Shared& shared, const BinIndex& index, const roi::Shape& shape,
                       Divisor bins_a_box, int plane, roi::Rect tile)
      : shared_(shared),
        index_(index),
        tile_(lowered(tile, plane * shape.height)),
        divisor_(bins_a_box),
        bins_a_box_(shape.bins_a_box()),
        box_end_(shape.boxes) {
    const int image = plane / (shape.classes * shape.regions);
    rows_to_image_ = (image - plane) * shape.height;
    if (index.boxes_of_images) {
      const int2 range = index.boxes_of_images[image];
      next_box_ = shape.boxes - range.x, box_end_ = range.y;
    }
  }

  // Lists more bins in shared.bins, and returns how many; 0 when there are no more.
  __device__ int next() {
    int count = 0;
    while (count <= Threads) {
      if (next_bin_ >= bin_end_) {
        next_bin_ = 0, bin_end_ = next_boxes() * bins_a_box_;
        if (bin_end_ == 0) break;
      }
      const unsigned place = next_bin_ + threadIdx.x;
      const int bin = place < bin_end_
                          ? int(shared_.boxes[place / divisor_] * bins_a_box_ + place % divisor_)
                          : -1;
      count = append(shared_.bins, count, bin, bin >= 0 && touches(index_.of_bins[bin]));
      next_bin_ += Threads;
    }
    return count;
  }

 private:
  __device__ int next_boxes() {
    int count = 0;
    for (; count <= Threads && next_box_ < box_end_; next_box_ += Threads) {
      const int box = next_box_ + threadIdx.x;
      count = append(shared_.boxes, count, box,
                     box < box_end_ && touches(lowered(index_.of_boxes[box], -rows_to_image_)));
    }
    return count;
  }

  __device__ bool touches(roi::Rect rect) const {
    return rect.top<tile_.bottom & rect.bottom> tile_.top &
           rect.left<tile_.right & rect.right> tile_.left;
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
  const BinIndex index_;
  const roi::Rect tile_;
  const Divisor divisor_;
  const int bins_a_box_;
  int rows_to_image_, next_box_ = 0, box_end_, next_bin_ = 0, bin_end_ = 0;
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

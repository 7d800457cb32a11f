// An index from the tiles of the map to the bins that may touch them. Each tile has a set of bits,
// one for each octet of consecutive bins. Bits can be set in any order and are read in one.
#pragma once

#include <algorithm>
#include <cub/warp/warp_reduce.cuh>

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

using BitmapWord = unsigned long long;
// A bit a bin would take longer to clear than it saves.
constexpr int kBinsPerGroup = 8, kGroupsPerWord = 64, kBinsPerWord = kBinsPerGroup * kGroupsPerWord;

struct BinIndex {
  // Rows of pixels are counted through all planes, so a bin's rectangle also names its plane.
  roi::Rect* rects = nullptr;
  // The tiles under each bin, summed over the bins. It is null if nobody asks.
  unsigned long long* coverage = nullptr;
  // For each image, its first word counted from the end, and its last word plus 1. Both are then
  // maxima that start at zero.
  int2* image_word_ranges = nullptr;
  BitmapWord* bitmaps = nullptr;
  int words;
  // A power of two. Tiles so far apart share a set, which bounds the memory.
  unsigned bitmap_count = 1;
  int tile_rows_log2, tile_columns_log2, tiles_across, tiles_down;
  int64_t tiles;

  BinIndex(const roi::Shape& shape, int tile_height, int tile_width)
      : words(std::max(ceil_div(shape.bins(), kBinsPerWord), 1)),
        tile_rows_log2(__builtin_ctz(tile_height)),
        tile_columns_log2(__builtin_ctz(tile_width)),
        tiles_across(ceil_div(shape.width, tile_width)),
        tiles_down(ceil_div(shape.height, tile_height)),
        tiles(int64_t(shape.planes()) * tiles_down * tiles_across) {
    constexpr int64_t kMaxBitmaps = 1 << 12, kMaxWords = 1 << 23;
    while (bitmap_count < std::min(tiles, kMaxBitmaps) &&
           2 * int64_t(bitmap_count) * words <= kMaxWords)
      bitmap_count *= 2;
  }

  __device__ BitmapWord* bitmap_of(unsigned tile) const {
    return bitmaps + (tile & (bitmap_count - 1)) * words;
  }

  __device__ roi::Rect tiles_under(roi::Rect pixels) const {
    return {pixels.top >> tile_rows_log2, ((pixels.bottom - 1) >> tile_rows_log2) + 1,
            pixels.left >> tile_columns_log2, ((pixels.right - 1) >> tile_columns_log2) + 1};
  }

  __device__ void mark(unsigned bin, unsigned plane, roi::Rect tiles) const {
    const BitmapWord bit = BitmapWord(1) << (bin / kBinsPerGroup % kGroupsPerWord);
    CVOPS_ROLLED
    for (int row = tiles.top; row < tiles.bottom; ++row) {
      CVOPS_ROLLED
      for (int column = tiles.left; column < tiles.right; ++column) {
        const unsigned tile = (plane * tiles_down + row) * tiles_across + column;
        atomicOr(bitmap_of(tile) + bin / kBinsPerWord, bit);
      }
    }
  }
};

__device__ __forceinline__ roi::Rect shifted_down(roi::Rect rect, int rows) {
  return {rect.top + rows, rect.bottom + rows, rect.left, rect.right};
}

// A thread for each bin.
constexpr int kIndexingThreads = 128;

template <typename Boxes>
__global__ void index_bins(NumberedBins<Boxes> bins, BinIndex index) {
  const roi::Shape& shape = bins.boxes.shape;
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  const auto bin = bins[min(number, shape.bins() - 1)];
  const roi::Rect bounds = bin.bounds(), tiles = index.tiles_under(bounds);
  const int64_t area =
      bounds.empty() ? 0 : int64_t(tiles.bottom - tiles.top) * (tiles.right - tiles.left);
  if (index.coverage) {
    __shared__ cub::WarpReduce<int64_t>::TempStorage temp_storage[kIndexingThreads / kWarpSize];
    const int64_t sum = cub::WarpReduce<int64_t>(temp_storage[threadIdx.x / kWarpSize]).Sum(area);
    if (threadIdx.x % kWarpSize == 0) atomicAdd(index.coverage, sum);
  }
  if (number >= shape.bins()) return;
  index.rects[number] =
      bounds.empty() ? roi::Rect{} : shifted_down(bounds, bin.plane * shape.height);
  if (number % bins.bins_per_box == 0 && bin.plane >= 0) {
    int2& range = index.image_word_ranges[bin.plane / (shape.classes * shape.regions)];
    atomicMax(&range.x, index.words - number / kBinsPerWord);
    atomicMax(&range.y, (number + shape.bins_per_box() - 1) / kBinsPerWord + 1);
  }
  if (bounds.empty()) return;
  if constexpr (Boxes::Bin::kAverages) {
    // The few samples of a large bin miss most of the tiles under it.
    if (2 * bin.samples() < area) {
      return bin.for_each_patch([&](const auto& y, const auto& x) {
        index.mark(number, bin.plane, index.tiles_under({y.low, y.high + 1, x.low, x.high + 1}));
      });
    }
  }
  index.mark(number, bin.plane, tiles);
}

}  // namespace cvops::cuda

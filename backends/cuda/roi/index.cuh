// A spatial index from each tile of the map to the bins that may touch it, for gather.cuh.
//
// Each tile has a bitmap, with one bit for each group of eight consecutive bins. Threads set the
// bits with atomicOr in any order. Unlike a list that is appended to, a bitmap is then always read
// in the same order, which makes the gradient deterministic without a sort.
#pragma once

#include <algorithm>
#include <cub/warp/warp_reduce.cuh>

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

using BitmapWord = unsigned long long;
// One bit per bin would take longer to clear than it would save in the search.
constexpr int kBinsPerGroup = 8, kGroupsPerWord = 64, kBinsPerWord = kBinsPerGroup * kGroupsPerWord;

struct BinIndex {
  // Each bin's bounding rectangle. Rows are numbered through all planes, as if the planes were
  // stacked vertically, so a rectangle also identifies its plane.
  roi::Rect* rects = nullptr;
  // The number of tiles under each bin, summed over all bins. It is null unless HotTiles needs it.
  unsigned long long* coverage = nullptr;
  // For each image, the range of bitmap words that hold its bins, as (words - first, last + 1). In
  // that form both ends start at zero and are found by atomicMax.
  int2* image_word_ranges = nullptr;
  BitmapWord* bitmaps = nullptr;
  int words;
  // A power of two. Tiles whose indices are equal modulo it share a bitmap, which bounds the
  // memory.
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
    CVOPS_NO_UNROLL
    for (int row = tiles.top; row < tiles.bottom; ++row) {
      CVOPS_NO_UNROLL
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

constexpr int kIndexingThreads = 128;

// Builds the index. A thread takes one bin, stores its rectangle, and sets its bit in the bitmap of
// each tile under it.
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
    // A large bin with few samples misses most of the tiles under it, so only its patches are
    // marked.
    if (2 * bin.samples() < area) {
      return bin.for_each_patch([&](const auto& y, const auto& x) {
        index.mark(number, bin.plane, index.tiles_under({y.low, y.high + 1, x.low, x.high + 1}));
      });
    }
  }
  index.mark(number, bin.plane, tiles);
}

}  // namespace cvops::cuda

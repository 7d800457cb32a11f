// The tile shape that ManyChannelTile and FewChannelTile share, and a bin's weights on its pixels.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

// A tile of 2 x 16 pixels. A row of one float32 channel is 64 bytes, which is enough to write at
// full bandwidth.
struct SmallTile {
  static constexpr int kPixels = kWarpSize, kWidth = 16, kHeight = kPixels / kWidth;
  // Rows are divided into segments of this many pixels. A bin seldom touches more than two
  // segments, so the others can be skipped.
  static constexpr int kSegment = 8;

  // Calls visit(index in the tile) if the pixel that lies `offset` pixels after the tile's top left
  // corner, in a map `width` wide, is inside the tile. A pixel can also match a column past the
  // map's right edge, which is harmless, since such columns are never written.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_tile_pixel(int offset, int width,
                                                             const Visit& visit) {
    for (int row = 0; row < kHeight; ++row) {
      const unsigned column = offset - row * width;
      if (column < kWidth) visit(row * kWidth + column);
    }
  }
};

// One bin's weight on each pixel of a tile, which one thread computes in shared memory. The
// struct's size puts adjacent threads' copies in different banks.
template <typename A>
struct alignas(16) TileWeights : SmallTile {
  A of[kPixels];
  // A bit is set for each segment that may have a nonzero weight.
  unsigned segment_mask;

  template <typename Bin>
  __device__ __forceinline__ void compute_weights(const Bin& bin, int top, int left) {
    for (A& weight : of) weight = 0;
    unsigned touched = 0;
    bin.template for_each_window_weight<kHeight>(top, left, kWidth,
                                                 [&](unsigned row, unsigned column, A weight) {
      if (row >= kHeight || column >= kWidth || weight == 0) return;
      const unsigned pixel = row * kWidth + column;
      of[pixel] += weight * bin.scale;
      touched |= 1 << pixel / kSegment;
    });
    segment_mask = touched;
  }

  // Computes the weights of one channel's argmax. It does not update segment_mask.
  template <typename Bin>
  __device__ __forceinline__ void compute_argmax_weights(const Bin& bin, int argmax, int corner,
                                                         int width) {
    for (A& weight : of) weight = 0;
    if (argmax == roi::kNoArgmax) return;
    bin.for_each_tap_of(argmax, [&](int pixel, A weight) {
      for_each_tile_pixel(pixel - corner, width, [&](int tile_pixel) { of[tile_pixel] += weight; });
    });
  }
};

}  // namespace cvops::cuda

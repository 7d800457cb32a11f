// What a bin gives each pixel of a small tile, worked out by one thread.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

// A row is 64 bytes of a float32 channel, which is enough to write at full speed.
struct SmallTile {
  static constexpr int kPixels = kWarpSize, kWidth = 16, kHeight = kPixels / kWidth;
  // A bin seldom touches more than two of the strips of this many pixels.
  static constexpr int kSegment = 8;

  // visit(place in the tile) for the pixel so far past its corner, if it is inside. A pixel can
  // also match a column past the map's edge, which is never written.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_tile_pixel(int offset, int width,
                                                             const Visit& visit) {
    for (int row = 0; row < kHeight; ++row) {
      const unsigned column = offset - row * width;
      if (column < kWidth) visit(row * kWidth + column);
    }
  }
};

// Kept in shared memory. Its size puts those of neighbouring threads in different banks.
template <typename A>
struct alignas(16) TileWeights : SmallTile {
  A of[kPixels];
  unsigned segment_mask;  // a bit for each that may have a weight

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

  // For one channel of a maximum. This leaves `strips` alone.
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

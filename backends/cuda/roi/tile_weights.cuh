// What a bin gives each pixel of a small tile, worked out by one thread.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda {

// A row is 64 bytes of a float32 channel, which is enough to write at full speed.
struct SmallTile {
  static constexpr int kPixels = kWarpSize, kWidth = 16, kHeight = kPixels / kWidth;
  // A bin seldom touches more than two of the strips of this many pixels.
  static constexpr int kStrip = 8;

  // visit(place in the tile) for the pixel so far past its corner, if it is inside. A pixel can
  // also match a column past the map's edge, which is never written.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_place(int past, int width, const Visit& visit) {
    for (int row = 0; row < kHeight; ++row) {
      const unsigned column = past - row * width;
      if (column < kWidth) visit(row * kWidth + column);
    }
  }
};

// Kept in shared memory. Its size puts those of neighbouring threads in different banks.
template <typename A>
struct alignas(16) TileWeights : SmallTile {
  A of[kPixels];
  unsigned strips;  // a bit for each that may have a weight

  template <typename Bin>
  __device__ __forceinline__ void weigh(const Bin& bin, int top, int left) {
    for (A& weight : of) weight = 0;
    unsigned touched = 0;
    bin.template weigh_window<kHeight>(top, left, kWidth,
                                       [&](unsigned row, unsigned column, A weight) {
      if (row >= kHeight || column >= kWidth || weight == 0) return;
      const unsigned pixel = row * kWidth + column;
      of[pixel] += weight * bin.scale;
      touched |= 1 << pixel / kStrip;
    });
    strips = touched;
  }

  // For one channel of a maximum. This leaves `strips` alone.
  template <typename Bin>
  __device__ __forceinline__ void weigh_winner(const Bin& bin, int winner, int corner, int width) {
    for (A& weight : of) weight = 0;
    if (winner == roi::kNoWinner) return;
    bin.for_each_tap_of(winner, [&](int pixel, A weight) {
      for_each_place(pixel - corner, width, [&](int place) { of[place] += weight; });
    });
  }
};

}  // namespace cvops::cuda

// How the two implicit GEMMs that work from shared memory walk along the depth, and the layout of
// their weights. A slab is 64 bytes of the input channels of one kernel offset (tap).
#pragma once

#include "cuda/core/warpgroup.cuh"
#include "cuda/sparse/prepare.cuh"

namespace cvops::cuda::slabs {

constexpr int kSlabPacks = 4, kSlabRowBytes = kSlabPacks * kMaxLoadBytes;

// A position in a tile's sequence of slabs. `taps` has a bit for each tap that is left, and its
// lowest is the current one.
struct Cursor {
  unsigned taps;
  int slab = 0;

  __device__ __forceinline__ unsigned tap_bit() const { return taps & -taps; }
  __device__ __forceinline__ int tap() const { return __ffs(taps) - 1; }
  __device__ __forceinline__ Cursor next(int slabs_per_tap) const {
    return slab + 1 == slabs_per_tap ? Cursor{taps & (taps - 1)} : Cursor{taps, slab + 1};
  }
};

// The weights are packed as (N tile, tap, slab), each a swizzled image of a stage's slab. The
// output channels are permuted so that a lane's accumulators are `width` adjacent channels of every
// 4 * width, which it can store as one vector.
struct WeightLayout {
  int64_t packs;
  int padded_columns, columns, taps, slabs_per_tap, width;
  FastDivisor by_columns, by_slabs, by_taps;

  WeightLayout(int n_tiles, int columns, int taps, int slabs_per_tap, int width)
      : packs(int64_t(n_tiles) * columns * taps * slabs_per_tap * kSlabPacks),
        padded_columns(n_tiles * columns),
        columns(columns),
        taps(taps),
        slabs_per_tap(slabs_per_tap),
        width(width),
        by_columns(columns),
        by_slabs(slabs_per_tap),
        by_taps(taps) {
    if (packs / kSlabPacks > INT_MAX) reject("the weight takes 128 GiB or more");
  }

  __device__ __forceinline__ WeightPosition position(int64_t index) const {
    const unsigned rows_before = index / kSlabPacks, slab = rows_before / by_columns;
    const unsigned tap = slab / by_slabs, n_tile = tap / by_taps;
    const int row = rows_before - slab * columns, first = n_tile * columns;
    const int pack = warpgroup::swizzled_half_index(row, index % kSlabPacks) % kSlabPacks;
    const int within_run = row & (4 * width - 1);
    return {int(tap - n_tile * taps), int(slab - tap * slabs_per_tap) * kSlabPacks + pack,
            first + row - within_run + row % 8 / 2 * width + within_run / 8 * 2 + row % 2, first};
  }
};

}  // namespace cvops::cuda::slabs

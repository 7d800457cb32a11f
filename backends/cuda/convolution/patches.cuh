// Cuts a 2-D deformable convolution's chunk into patches of output positions, and sorts a patch's
// samples by cell in shared memory, for sorted_col2im.cuh.
#pragma once

#include <cmath>

#include "cuda/attention/cell_sort.cuh"
#include "cuda/convolution/chunk.cuh"

namespace cvops::cuda::conv::patches {

using scattering::kThreads;
// The larger the patch, the more of its samples share a cell. These fill 40 KiB of shared memory.
constexpr int kSamplesPerThread = 4, kMaxSamples = kThreads * kSamplesPerThread;

// A block takes all taps of a patch of rows x columns positions, for one image and one slice of a
// deformable group's channels. The slices of a patch are adjacent in the grid, because they read
// the same rows of the im2col matrix.
struct Patching {
  int rows, columns, slices;
  FastDivisor by_area, by_columns, by_kernel_width;
  FastDivisor by_slices, by_deform_groups, by_patches_across, by_patches_down;
  int64_t blocks;

  // `wave` is the number of blocks that the GPU runs at once.
  template <typename T>
  Patching(const Chunk<T, 2>& chunk, int slice_width, int wave) {
    // The patches are as large and as square as they can be, and divide the image evenly.
    const int area = kMaxSamples / chunk.shape.taps;
    const int side = std::max<int>(std::sqrt(area) + 1, area / chunk.rows_per_image);
    const int across = ceil_div(chunk.row_length, std::min(side, area));
    columns = ceil_div(chunk.row_length, across);
    slices = ceil_div(chunk.deform_group_width, slice_width);
    // Their height then shrinks for as long as the grid takes no more waves of blocks.
    const int64_t per_band = int64_t(chunk.images) * across * chunk.shape.deform_groups * slices;
    const int64_t waves =
        ceil_div<int64_t>(per_band * ceil_div(chunk.rows_per_image, area / columns), wave);
    rows = ceil_div<int64_t>(chunk.rows_per_image, waves * wave / per_band);
    const int down = ceil_div(chunk.rows_per_image, rows);
    by_area = FastDivisor(rows * columns), by_columns = FastDivisor(columns);
    by_kernel_width = FastDivisor(chunk.shape.kernel[1]), by_slices = FastDivisor(slices);
    by_deform_groups = FastDivisor(chunk.shape.deform_groups);
    by_patches_across = FastDivisor(across), by_patches_down = FastDivisor(down);
    blocks = per_band * down;
  }
};

// The part of the problem that falls to this block.
struct Patch {
  int slice, deform_group, left, top, image;

  __device__ explicit Patch(const Patching& p) {
    unsigned rest = blockIdx.x;
    const auto take = [&](const FastDivisor& count) {
      const int index = rest % count;
      rest = rest / count;
      return index;
    };
    slice = take(p.by_slices), deform_group = take(p.by_deform_groups);
    left = take(p.by_patches_across) * p.columns, top = take(p.by_patches_down) * p.rows;
    image = rest;
  }
};

// A patch's sample number i. They count through taps, rows and columns, so that the loads of their
// offsets coalesce.
struct PatchSample : Sample<float, 2> {
  bool exists;
  int tap, plane, position;
  float mask;

  template <typename T>
  __device__ __forceinline__ PatchSample(const Chunk<T, 2>& chunk, const Patching& p,
                                         const Patch& patch, unsigned i) {
    const Shape<2>& shape = chunk.shape;
    const int row = patch.top + i % p.by_area / p.by_columns,
              column = patch.left + i % p.by_area % p.by_columns;
    exists = i / p.by_area < shape.taps && row < chunk.rows_per_image && column < chunk.row_length;
    tap = exists ? i / p.by_area : 0, plane = patch.deform_group * shape.taps + tap;
    position = exists ? row * chunk.row_length + column : 0;
    mask = chunk.mask ? chunk.mask[chunk.mask.at(patch.image, plane, position)] : 1;
    const unsigned outputs[] = {unsigned(chunk.first_row + row), unsigned(column)},
                   taps[] = {tap / p.by_kernel_width, tap % p.by_kernel_width};
    for (int axis = 0; axis < 2; ++axis) {
      const float offset = chunk.offset[chunk.offset.at(patch.image, 2 * plane + axis, position)];
      const int base = shape.origin(axis, outputs[axis]) + taps[axis] * shape.dilation[axis];
      along[axis] = {base, offset, shape.sides[axis]};
    }
  }

  // Returns the upper corner in the first of the cell's columns that is on the map. It is negative
  // if that corner is above the map.
  __device__ int first_pixel(int width) const {
    return unsigned(along[0].cell) * width + along[1].index[0];
  }
};

// Neither this pixel nor the one below it is on any map.
constexpr int kNowhere = INT_MIN;

// A sorted sample. Of its two upper corners, one has an even index in the map and one an odd. The
// sums are kept by that parity, so that a step to the next cell leaves one column's in place. If
// only one of the cell's columns is on the map, it serves as both.
struct alignas(16) Record {
  float upper_weight, lower_weight, even_share;
  int first_pixel;
};

// A patch in shared memory. One more record, of a sample that is nowhere, pads the loop over them.
struct SortedPatch {
  union {
    alignas(16) int bins[scattering::kBins];
    Record records[kMaxSamples + 1];
    // Once a record is used, it makes way for the dot products of the sample's gradient with its
    // corners, by parity and row.
    float dots[4 * kMaxSamples];
  };
  // Each is twice the sample's row in its group's columns, plus 1 if the cell has two columns.
  unsigned sources[kMaxSamples + 1];
};

// Fills `sorted`, and returns the number of samples. `slots` receives this thread's places there.
// Samples outside the map are kept, in the last bin, because their columns must be zeroed.
template <typename T>
__device__ __forceinline__ int sort_patch(const Chunk<T, 2>& chunk, const Patching& p,
                                          const Patch& patch, SortedPatch& sorted,
                                          int (&slots)[kSamplesPerThread]) {
  const Shape<2>& shape = chunk.shape;
  Record records[kSamplesPerThread];
  unsigned sources[kSamplesPerThread];
  int bins[kSamplesPerThread];
#pragma unroll
  for (int k = 0; k < kSamplesPerThread; ++k) {
    const PatchSample s(chunk, p, patch, k * kThreads + threadIdx.x);
    const AxisCorners<float>&y = s.along[0], &x = s.along[1];
    const bool has_two = s.inside() && x.index[0] != x.index[1];
    const int pixel = s.first_pixel(shape.sides[1]);
    const float weight = has_two ? s.mask : s.mask * (x.weight[0] + x.weight[1]);
    const float share = !has_two ? 1 : pixel & 1 ? x.weight[1] : x.weight[0];
    records[k] = s.inside() ? Record{weight * y.weight[0], weight * y.weight[1], share, pixel}
                            : Record{0, 0, 0, kNowhere};
    sources[k] = 2u * (s.position * shape.groups * shape.taps + s.tap) + has_two;
    bins[k] = !s.exists    ? -1
              : s.inside() ? scattering::bin_of(y.cell, x.cell)
                           : scattering::kBins - 1;
  }
  const int size = scattering::sort_by_bin(sorted.bins, bins, slots);
  for (int k = 0; k < kSamplesPerThread; ++k) {
    if (bins[k] >= 0) sorted.records[slots[k]] = records[k], sorted.sources[slots[k]] = sources[k];
  }
  if (threadIdx.x == 0)
    sorted.records[kMaxSamples] = {0, 0, 0, kNowhere}, sorted.sources[kMaxSamples] = 0;
  __syncthreads();
  return size;
}

}  // namespace cvops::cuda::conv::patches

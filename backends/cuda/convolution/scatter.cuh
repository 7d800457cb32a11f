// The gradient of a 2-D deformable convolution's input, by the method of
// attention/bilinear_scatter.cuh. The samples of a patch of output positions crowd on few pixels,
// so this needs several times fewer atomics than adding each sample to its corners, as col2im does.
#pragma once

#include <cmath>

#include "cuda/attention/bilinear_scatter.cuh"
#include "cuda/convolution/chunk.cuh"
#include "cuda/core/knob.h"

namespace cvops::cuda::conv::patches {

// A block takes all taps of a patch of rows x columns positions, for one image and one slice of a
// deformable group's channels. The slices of a patch are adjacent in the grid, because they read
// the same rows of the im2col matrix.
struct Patching {
  int rows, columns, slice_width;
  FastDivisor by_area, by_columns, by_kernel_width;
  FastDivisor by_slices, by_deform_groups, by_patches_across, by_patches_down;
  int64_t blocks;

  template <typename T>
  Patching(const Chunk<T, 2>& chunk, int slice_width) : slice_width(slice_width) {
    // The patches are as large and as square as they can be, and divide the image evenly.
    const int area = scattering::kChunk / chunk.shape.taps * knob("AREA", 100) / 100;
    const int side = std::max<int>(std::sqrt(area) + 1, area / chunk.rows_per_image);
    const int across = ceil_div(chunk.row_length, std::min(side, area));
    columns = ceil_div(chunk.row_length, across);
    const int down = ceil_div(chunk.rows_per_image, area / columns);
    rows = ceil_div(chunk.rows_per_image, down);
    const int slices = ceil_div(chunk.deform_group_width, slice_width);
    by_area = FastDivisor(rows * columns), by_columns = FastDivisor(columns);
    by_kernel_width = FastDivisor(chunk.shape.kernel[1]), by_slices = FastDivisor(slices);
    by_deform_groups = FastDivisor(chunk.shape.deform_groups);
    by_patches_across = FastDivisor(across), by_patches_down = FastDivisor(down);
    blocks = int64_t(chunk.images) * down * across * chunk.shape.deform_groups * slices;
  }
};

template <typename T, typename Layout>
__global__ void __launch_bounds__(scattering::kThreads, 2)
    scatter_patches(const Chunk<T, 2> chunk, const Patching p, const T* columns, float* sums) {
  __shared__ scattering::Chunk sorted;
  const Shape<2>& shape = chunk.shape;
  unsigned rest = blockIdx.x;
  const auto take = [&](const FastDivisor& count) {
    const int index = rest % count;
    rest = rest / count;
    return index;
  };
  const int slice = take(p.by_slices), deform_group = take(p.by_deform_groups);
  const int left = take(p.by_patches_across) * p.columns, top = take(p.by_patches_down) * p.rows;
  const int image = rest;
  const scattering::Map map{sums + chunk.first_pixel(image, 0), shape.sides[0], shape.sides[1],
                            unsigned(shape.channels)};
  scattering::sort_chunk(sorted, map, [&](unsigned i) {
    const int row = top + i % p.by_area / p.by_columns,
              column = left + i % p.by_area % p.by_columns;
    const bool exists =
        i / p.by_area < shape.taps && row < chunk.rows_per_image && column < chunk.row_length;
    const int tap = exists ? i / p.by_area : 0, plane = deform_group * shape.taps + tap;
    const int position = exists ? row * chunk.row_length + column : 0;
    const int64_t at = chunk.offset.at(image, 2 * plane, position);
    const float dy = chunk.offset[at], dx = chunk.offset[at + chunk.offset.plane_stride];
    const float mask = chunk.mask ? chunk.mask[chunk.mask.at(image, plane, position)] : 1;
    const AxisCorners<float> y(
        shape.origin(0, chunk.first_row + row) + tap / p.by_kernel_width * shape.dilation[0], dy,
        shape.sides[0]);
    const AxisCorners<float> x(
        shape.origin(1, column) + tap % p.by_kernel_width * shape.dilation[1], dx, shape.sides[1]);
    return scattering::Splat{exists && y.inside && x.inside,
                             y.cell,
                             x.cell,
                             dy - floorf(dy),
                             dx - floorf(dx),
                             mask,
                             position * shape.groups * shape.taps + tap};
  });
  const int first = deform_group * chunk.deform_group_width, begin = first + slice * p.slice_width;
  const int end = min(begin + p.slice_width, first + chunk.deform_group_width);
  scattering::add_chunk<Layout>(sorted, map, begin, end, chunk.group_width, [&](int channel) {
    return columns + chunk.column(image, 0, channel);
  });
}

// Adds to `sums` (images, pixels, channels), given the gradient of the im2col matrix in `columns`.
// It returns false, and does nothing, for a problem that it does not serve.
template <typename T, int Rank>
bool try_scatter(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& columns,
                 const Tensor& sums) {
  bool is_served = false;
  if constexpr (Rank == 2 && sizeof(T) <= 4) {
    const Shape<2>& shape = chunk.shape;
    if (shape.taps > scattering::kChunk || !chunk.has_packs_of(4, columns) ||
        std::max(columns.numel(), sums.numel()) > INT_MAX || !knob("SORT", 1))
      return false;
    with_row_layout<float>(chunk.deform_group_width, {sums.address}, [&](auto layout) {
      using Layout = decltype(layout);
      if constexpr (Layout::kWidth > 1) {
        const Patching p(chunk, Layout::kChannels * knob("PASSES", 1));
        launch(context, scatter_patches<T, Layout>, {p.blocks, scattering::kThreads}, chunk, p,
               columns.data<const T>(), sums.data<float>());
        is_served = true;
      }
    });
  }
  return is_served;
}

}  // namespace cvops::cuda::conv::patches

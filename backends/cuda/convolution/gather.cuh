// The gradient of a deformable convolution's input in a fixed order, without atomics. The samples
// are sorted by bilinear cell, and each pixel sums those of the cells that it is a corner of.
//
// Samples are numbered by (image, deformable group, tap, position). Cells are numbered by (image,
// deformable group, lower corner's index + 1 along each axis).
#pragma once

#include "cuda/convolution/chunk.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda::conv::gathering {

constexpr int kThreads = 256;

// Writes each sample's number, and its cell as its sort key, or INT_MAX if the sample is outside
// the map. A thread takes one position and deformable group, and loops over the taps.
template <typename T, int Rank>
__global__ void find_cells(const Chunk<T, Rank> chunk, unsigned* cells, int* samples) {
  const int64_t number = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int plane = number / chunk.positions, index = number % chunk.positions;
  const int image = plane / chunk.shape.deform_groups;
  if (image >= chunk.images) return;
  const auto position = chunk.position(image * chunk.rows_per_image + index / chunk.row_length,
                                       index % chunk.row_length);
  unsigned sample = plane * chunk.shape.taps * chunk.positions + index;
  TapIterator<T, Rank> iterator(chunk, position, plane % chunk.shape.deform_groups);
  do {
    unsigned cell = plane;
    for (int axis = 0; axis < Rank; ++axis) {
      cell = cell * (chunk.shape.sides[axis] + 1) + iterator.sample.along[axis].cell + 1;
    }
    cells[sample] = iterator.sample.inside() ? cell : INT_MAX, samples[sample] = sample;
    sample += chunk.positions;
  } while (iterator.next());
}

// Finds the first of the `count` sorted keys that is not below each cell. A thread takes one cell.
static __global__ void find_starts(const unsigned* keys, int count, int* starts, unsigned cells) {
  const unsigned cell = blockIdx.x * kThreads + threadIdx.x;
  if (cell >= cells) return;
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    keys[middle] < cell ? low = middle + 1 : high = middle;
  }
  starts[cell] = low;
}

struct SortedSamples {
  const int* samples;
  const int* starts;  // This holds the index in `samples` at which each cell starts.
  FastDivisor by_positions, by_taps;
};

// Adds the input's gradient to `sums`, given the gradient of the im2col matrix in `columns`. A
// thread takes one pack of channels of one pixel, and is the only one to write it.
template <int Width, typename T, int Rank>
__global__ void gather_pixels(const Chunk<T, Rank> chunk, const SortedSamples sorted,
                              const T* columns, Working<T>* sums) {
  using A = Working<T>;
  const Shape<Rank>& shape = chunk.shape;
  const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * Width;
  const int channel = first % shape.channels, deform_group = channel / chunk.deform_group_width;
  const int pixel = first / shape.channels % shape.pixels,
            image = first / shape.channels / shape.pixels;
  if (image >= chunk.images) return;
  int index[Rank];
  for (int axis = Rank - 1, rest = pixel; axis >= 0; rest /= shape.sides[axis--]) {
    index[axis] = rest % shape.sides[axis];
  }

  A totals[Width] = {};
  for (int corner = 0; corner < 1 << Rank; ++corner) {
    int cell = image * shape.deform_groups + deform_group;
    for (int axis = 0; axis < Rank; ++axis) {
      cell = cell * (shape.sides[axis] + 1) + index[axis] + 1 - Sample<A, Rank>::step(corner, axis);
    }
    for (int i = sorted.starts[cell], end = sorted.starts[cell + 1]; i < end; ++i) {
      const unsigned sample = sorted.samples[i];
      const int position = sample % sorted.by_positions;
      const int tap = sample / sorted.by_positions % sorted.by_taps,
                plane = deform_group * shape.taps + tap;
      A weight = chunk.mask ? chunk.mask[chunk.mask.at(image, plane, position)] : 1;
      for (int axis = 0; axis < Rank; ++axis) {
        const A offset = chunk.offset[chunk.offset.at(image, plane * Rank + axis, position)];
        const A fraction = offset - floor(offset);
        weight *= Sample<A, Rank>::step(corner, axis) ? fraction : 1 - fraction;
      }
      const auto grad_column = Pack<T, Width>::load(
          columns + chunk.column(image, position, channel) + tap * chunk.group_width);
      for (int c = 0; c < Width; ++c) totals[c] += weight * grad_column[c];
    }
  }
  for (int c = 0; c < Width; ++c) sums[first + c] += totals[c];
}

// Adds to `sums`, which is (images, pixels, channels).
template <typename T, int Rank>
void launch_gathering(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& columns,
                      const Tensor& sums) {
  const int64_t planes = int64_t(chunk.images) * chunk.shape.deform_groups;
  const int64_t count = planes * chunk.shape.taps * chunk.positions;
  int64_t cells = planes;
  for (int axis = 0; axis < Rank; ++axis) cells *= chunk.shape.sides[axis] + 1;
  RadixSorter sorter(context, count);
  launch(context, find_cells<T, Rank>, {ceil_div(planes * chunk.positions, kThreads), kThreads},
         chunk, sorter.keys, sorter.values);
  // These bits of INT_MAX are all ones, so the samples outside the map come last.
  sorter.sort(context, bits_for(cells));
  Tensor starts = Tensor::dense(Dtype::int32, {cells + 1});
  context.allocate({&starts});
  launch(context, find_starts, {ceil_div(cells + 1, kThreads), kThreads}, sorter.keys, int(count),
         starts.data<int>(), unsigned(cells + 1));

  const SortedSamples sorted{sorter.values, starts.data<int>(), FastDivisor(chunk.positions),
                             FastDivisor(chunk.shape.taps)};
  with_pack<8>(chunk, columns, [&](auto width) {
    const Grid grid{ceil_div(sums.numel() / width, kThreads), kThreads};
    launch(context, gather_pixels<width, T, Rank>, grid, chunk, sorted, columns.data<const T>(),
           sums.data<Working<T>>());
  });
}

}  // namespace cvops::cuda::conv::gathering

// A view of a layer's weight, or of its gradient, as one matrix for each kernel offset (tap).
#pragma once

#include <algorithm>
#include <utility>

#include "common/core/tensor.h"

namespace cvops::cuda {

// With several groups, a tap's matrix is block diagonal. So a tile of output channels needs only a
// band of the input channels, from its first group's to its last group's. A band is counted in
// packs of `width` channels.
struct Groups {
  int count, inputs, outputs;

  CVOPS_INLINE int group_of(int column) const { return count > 1 ? column / outputs : 0; }
  CVOPS_INLINE int first_input(int column) const { return group_of(column) * inputs; }
  CVOPS_INLINE int first_pack(int column, int width) const { return first_input(column) / width; }

  // Returns the length of the longest band, which is at least 1.
  int band_packs(int tile_columns, int width) const {
    int packs = std::max(ceil_div(inputs, width), 1);
    for (int first = 0; first < count * outputs && count > 1; first += tile_columns) {
      const int end = first_input(std::min(first + tile_columns, count * outputs) - 1) + inputs;
      packs = std::max(packs, ceil_div(end, width) - first_pack(first, width));
    }
    return packs;
  }
};

// The matrices are (taps, depth, columns), where the depth runs along a group's input channels.
struct Weights {
  void* address;
  Dtype dtype;
  int64_t taps = 1, columns;
  Groups groups;
  int64_t first = 0, tap_stride, depth_stride, column_stride, group_stride;

  // The tensor is (*kernel, I / groups, O), or with `outputs_first` (O, *kernel, I / groups). It
  // may have any strides if it has three axes, and otherwise it is contiguous.
  Weights(const Tensor& weight, bool outputs_first, int64_t group_count = 1)
      : address(weight.address), dtype(weight.dtype) {
    const int last = weight.dims - 1, first_tap_axis = outputs_first;
    for (int axis = 0; axis < last - 1; ++axis) taps *= weight.sizes[first_tap_axis + axis];
    const int64_t depth = weight.sizes[outputs_first ? last : last - 1];
    columns = weight.sizes[outputs_first ? 0 : last];
    if (group_count < 1 || columns % group_count) reject("groups must divide the output channels");
    groups = {int(group_count), int(depth), int(columns / group_count)};
    const Tensor view = weight.dims == 3 ? weight
                        : outputs_first  ? Tensor::dense(dtype, {columns, taps, depth})
                                         : Tensor::dense(dtype, {taps, depth, columns});
    tap_stride = view.strides[first_tap_axis], depth_stride = view.strides[1 + outputs_first];
    column_stride = view.strides[outputs_first ? 0 : 2],
    group_stride = groups.outputs * column_stride;
  }

  void mirror_taps() { first += (taps - 1) * tap_stride, tap_stride = -tap_stride; }
  void transpose() {
    std::swap(groups.inputs, groups.outputs), std::swap(depth_stride, column_stride);
    columns = groups.count * groups.outputs;
  }

  // `input` counts from the first input channel of the column's group.
  CVOPS_INLINE int64_t index(int tap, int input, int column) const {
    const int group = groups.group_of(column);
    return first + tap * tap_stride + input * depth_stride + group * group_stride +
           (column - group * groups.outputs) * column_stride;
  }
};

}  // namespace cvops::cuda

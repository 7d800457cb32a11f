// A view of a layer's weight, or of its gradient, as one matrix for each kernel offset (tap).
#pragma once

#include <utility>

#include "common/core/tensor.h"

namespace cvops::cuda {

// The matrices are (taps, depth, columns), where the depth runs along the input channels.
struct Weights {
  void* address;
  Dtype dtype;
  int64_t taps = 1, depth, columns;
  int64_t first = 0, tap_stride, depth_stride, column_stride;

  // The tensor is (*kernel, I, O), or with `outputs_first` (O, *kernel, I). It may have any strides
  // if it has three axes, and otherwise it is contiguous.
  Weights(const Tensor& weight, bool outputs_first) : address(weight.address), dtype(weight.dtype) {
    const int last = weight.dims - 1, first_tap_axis = outputs_first;
    for (int axis = 0; axis < last - 1; ++axis) taps *= weight.sizes[first_tap_axis + axis];
    depth = weight.sizes[outputs_first ? last : last - 1];
    columns = weight.sizes[outputs_first ? 0 : last];
    const Tensor view = weight.dims == 3 ? weight
                        : outputs_first  ? Tensor::dense(dtype, {columns, taps, depth})
                                         : Tensor::dense(dtype, {taps, depth, columns});
    tap_stride = view.strides[first_tap_axis], depth_stride = view.strides[1 + outputs_first];
    column_stride = view.strides[outputs_first ? 0 : 2];
  }

  void mirror_taps() { first += (taps - 1) * tap_stride, tap_stride = -tap_stride; }
  void transpose() { std::swap(depth, columns), std::swap(depth_stride, column_stride); }

  CVOPS_INLINE int64_t index(int tap, int input, int column) const {
    return first + tap * tap_stride + input * depth_stride + column * column_stride;
  }
};

}  // namespace cvops::cuda

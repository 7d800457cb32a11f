// DCNv3 and DCNv4 expressed as deformable attention. There is one level, a head for each group, a
// query for each output pixel, and a sampling point for each tap, which is one element of the
// convolution's window. The modulation mask is the attention weight.
#pragma once

#include <climits>

#include "common/attention/geometry.h"
#include "common/core/kernel.h"

namespace cvops::attention {

CVOPS_OPTIONS(TapOptions, {
  IntList<2> kernel_size, stride, padding, dilation;
  int64_t groups;
  double offset_scale;
  bool remove_center;
});

// The convolution's window along y or x.
struct TapAxis {
  int taps, stride, dilation, centre, padding;

  TapAxis(const TapOptions& options, int axis)
      : taps(options.kernel_size[axis]),
        stride(options.stride[axis]),
        dilation(options.dilation[axis]),
        centre(dilation * (taps - 1) / 2),
        padding(options.padding[axis]) {}

  // Returns the input coordinate of the window's centre, for one row or column of the output.
  CVOPS_INLINE int window_centre(int position) const {
    return position * stride - padding + centre;
  }
  // Returns a tap's distance from the window's centre, before its learned offset is added.
  CVOPS_INLINE int from_centre(int tap) const { return tap * dilation - centre; }
};

// Returns the coordinate at which a tap samples, in pixels.
template <typename A>
CVOPS_INLINE A tap_position(A window_centre, A from_centre, A offset, A scale) {
  return window_centre + rounded_product(scale, from_centre + offset);
}

// The distances, in elements, between the points of consecutive queries and of consecutive heads.
struct PointStrides {
  int64_t query, head;
};

// The sizes and strides of one DCNv3 or DCNv4 call.
struct Taps {
  TapAxis y, x;
  int groups, count, removed_tap = INT_MAX;
  int64_t batch, channels;  // `channels` counts those of one group.
  Level level;
  int output_height, output_width;
  double scale;
  bool is_packed;  // This is true for DCNv4, whose offsets and masks share one tensor.
  PointStrides offset_strides, mask_strides;

  // All tensors are contiguous. If `mask` is absent, `offset` is DCNv4's packed tensor, which holds
  // each group's offsets followed by its masks.
  Taps(const Tensor& input, const Tensor& offset, const Tensor& mask, const TapOptions& options)
      : y(options, 0),
        x(options, 1),
        groups(options.groups),
        count(y.taps * x.taps - options.remove_center),
        batch(input.sizes[0]),
        channels(input.sizes[3] / groups),
        level{int(input.sizes[1]), int(input.sizes[2]), 0},
        output_height(offset.sizes[1]),
        output_width(offset.sizes[2]),
        scale(options.offset_scale),
        is_packed(!mask),
        offset_strides{offset.sizes[3], (is_packed ? 3 : 2) * count},
        mask_strides(is_packed ? offset_strides : PointStrides{mask.sizes[3], count}) {
    if (options.remove_center) removed_tap = x.taps / 2 * y.taps + y.taps / 2;
    if (level.area() == 0) level = {};
  }

  // Returns a tap's index in the full window, skipping the centre if that was removed. The window
  // is numbered in column-major order.
  CVOPS_INLINE int window_index(int tap) const { return tap + (tap >= removed_tap); }

  // Returns a view that starts at the first mask value. It works for the gradient tensors too.
  Tensor masks(const Tensor& offset, const Tensor& mask) const {
    return is_packed ? offset.narrow(3, 2 * count, count) : mask;
  }
};

}  // namespace cvops::attention

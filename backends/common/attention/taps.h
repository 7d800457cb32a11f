// DCNv3 and DCNv4 as attention: one level, a head for each group, a query for each pixel of the
// result, and a point for each tap of a convolution's window.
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

struct TapAxis {
  int taps, stride, dilation, centre, padding;

  TapAxis(const TapOptions& options, int axis)
      : taps(options.kernel_size[axis]),
        stride(options.stride[axis]),
        dilation(options.dilation[axis]),
        centre(dilation * (taps - 1) / 2),
        padding(options.padding[axis]) {}

  // The middle of the window of this row or column of the result.
  CVOPS_INLINE int window_centre(int position) const {
    return position * stride - padding + centre;
  }
  CVOPS_INLINE int from_centre(int tap) const { return tap * dilation - centre; }
};

// Where a tap samples, in pixels.
template <typename A>
CVOPS_INLINE A tap_position(A window_centre, A from_centre, A offset, A scale) {
  return window_centre + rounded_product(scale, from_centre + offset);
}

// How many elements apart the points of neighbouring queries, and of neighbouring heads, start.
struct PointStrides {
  int64_t query, head;
};

struct Taps {
  TapAxis y, x;
  int groups, count, removed_tap = INT_MAX;
  int64_t batch, channels;  // of a group
  Level level;
  int output_height, output_width;
  double scale;
  bool is_packed;
  PointStrides offset_strides, mask_strides;

  // All are dense. With no mask, `offset` is DCNv4's: each group's offsets, and then its masks.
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

  // A tap's place in the whole window, which is numbered down each column first.
  CVOPS_INLINE int window_index(int tap) const { return tap + (tap >= removed_tap); }

  // The tensor that starts with the first mask. This serves their gradients too.
  Tensor masks(const Tensor& offset, const Tensor& mask) const {
    return is_packed ? offset.narrow(3, 2 * count, count) : mask;
  }
};

}  // namespace cvops::attention

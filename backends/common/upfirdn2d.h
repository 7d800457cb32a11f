// Which pixels and taps make each output of upfirdn2d.
#pragma once

#include "common/kernel.h"

namespace cvops::resampling {

// The pixel `pixel + k` meets the tap `tap + k * up`, for each k at which both exist.
struct Window {
  int pixel, tap;
};

struct Axis {
  int up, down, padding, taps, pixels, outputs;

  CVOPS_INLINE Window window(int output) const {
    const int start = output * down - padding;
    const int pixel = start > 0 ? (start + up - 1) / up : start / up;
    return {pixel, pixel * up - start};
  }

  CVOPS_INLINE int longest_window() const { return ceil_div(taps, up); }
};

// Planes of pixels that each have `unit` elements: all the channels, if those are innermost.
template <typename T>
struct Problem {
  using A = Working<T>;
  const T* input;
  T* output;
  const A* filter;
  Axis x, y;
  int64_t planes;
  int unit;
  bool separable, flip;
  A gain;

  Problem(const Tensor& source, const Tensor& taps, const Numbers& options, bool channels_last,
          const Tensor& target)
      : input(source.data<T>()),
        output(target.data<T>()),
        filter(taps.data<A>()),
        x{int(options.at(0)),   int(options.at(2)),
          int(options.at(4)),   int(taps.sizes[taps.dims - 1]),
          int(source.sizes[3]), int(target.sizes[3])},
        y{int(options.at(1)), int(options.at(3)),   int(options.at(5)),
          int(taps.sizes[0]), int(source.sizes[2]), int(target.sizes[2])},
        planes(source.sizes[0] * (channels_last ? 1 : source.sizes[1])),
        unit(channels_last ? source.sizes[1] : 1),
        separable(taps.dims == 1),
        flip(options.at(6)),
        gain(options.at(7)) {}

  // Taps count from the one that meets the lowest pixel.
  CVOPS_INLINE A along_axis(int tap) const { return filter[flip ? tap : x.taps - 1 - tap]; }

  CVOPS_INLINE A in_matrix(int row, int column) const {
    const int tap = row * x.taps + column;
    return gain * filter[flip ? tap : x.taps * y.taps - 1 - tap];
  }

  CVOPS_INLINE A weight(int row, int column) const {
    return separable ? gain * along_axis(row) * along_axis(column) : in_matrix(row, column);
  }
};

}  // namespace cvops::resampling

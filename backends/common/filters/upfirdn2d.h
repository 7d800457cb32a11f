// The index arithmetic of upfirdn2d (upsample, FIR filter, downsample): which input pixels and
// which filter taps contribute to each output.
#pragma once

#include "common/core/kernel.h"

namespace cvops::resampling {

// The window of one output along one axis. Input pixel `pixel + k` is multiplied by tap `tap + k *
// up`, for each k at which both exist. The other taps fall on the zeros that upsampling inserts.
struct Window {
  int pixel, tap;
};

// The pixels [begin, end) of a window that lie inside the map, and the tap for the first of them.
struct ClippedWindow {
  int begin, end, first_tap;
};

CVOPS_OPTIONS(ResamplingOptions, {
  IntList<2> up, down, padding;  // along x, and then y
  double gain;
  bool flip, channels_last;
});

struct Axis {
  int up, down, padding, taps, pixels, outputs;

  Axis(const ResamplingOptions& options, int axis, int taps, int pixels, int outputs)
      : up(options.up[axis]),
        down(options.down[axis]),
        padding(options.padding[axis]),
        taps(taps),
        pixels(pixels),
        outputs(outputs) {}

  CVOPS_INLINE Window window(int output) const {
    const int start = output * down - padding;
    const int pixel = start > 0 ? (start + up - 1) / up : start / up;
    return {pixel, pixel * up - start};
  }

  CVOPS_INLINE ClippedWindow clipped_window(int output) const {
    const auto [pixel, tap] = window(output);
    const int skipped = pixel < 0 ? -pixel : 0, end = pixel + ceil_div(taps - tap, up);
    return {pixel + skipped, end < pixels ? end : pixels,
            tap + (skipped < taps ? skipped : taps) * up};
  }

  CVOPS_INLINE int longest_window() const { return ceil_div(taps, up); }
};

// The arguments of a call. The input is seen as `planes` 2-D planes whose pixels have `pixel_size`
// elements each. That is N * C planes with one element for NCHW, and N planes with C elements for
// channels-last.
template <typename T>
struct Problem {
  using A = Working<T>;
  const T* input;
  T* output;
  const A* filter;
  Axis x, y;
  int64_t planes;
  int pixel_size;
  bool separable, flip;
  A gain;

  Problem(const Tensor& source, const Tensor& taps, const Tensor& target,
          const ResamplingOptions& options)
      : input(source.data<T>()),
        output(target.data<T>()),
        filter(taps.data<A>()),
        x(options, 0, taps.sizes[taps.dims - 1], source.sizes[3], target.sizes[3]),
        y(options, 1, taps.sizes[0], source.sizes[2], target.sizes[2]),
        planes(source.sizes[0] * (options.channels_last ? 1 : source.sizes[1])),
        pixel_size(options.channels_last ? source.sizes[1] : 1),
        separable(taps.dims == 1),
        flip(options.flip),
        gain(options.gain) {}

  // Taps are numbered from the one that multiplies the first pixel of a window.
  CVOPS_INLINE A tap_1d(int tap) const { return filter[flip ? tap : x.taps - 1 - tap]; }

  CVOPS_INLINE A tap_2d(int row, int column) const {
    const int tap = row * x.taps + column;
    return filter[flip ? tap : x.taps * y.taps - 1 - tap];
  }

  CVOPS_INLINE A scaled_tap_2d(int row, int column) const { return gain * tap_2d(row, column); }

  CVOPS_INLINE A weight(int row, int column) const {
    return separable ? gain * tap_1d(row) * tap_1d(column) : scaled_tap_2d(row, column);
  }
};

}  // namespace cvops::resampling

// psa_mask pairs a position (y, x) with another, (y', x'), through a window around the first.
#pragma once

#include "common/core/kernel.h"

namespace cvops::psa {

CVOPS_OPTIONS(LayoutOptions, {
  IntList<2> window;
  bool distributes;
});

struct Layout {
  int64_t images, height, width, window_rows, window_columns;
  bool distributes;

  Layout(const Tensor& windows, const LayoutOptions& options)
      : images(windows.sizes[0]),
        height(windows.sizes[2]),
        width(windows.sizes[3]),
        window_rows(options.window[0]),
        window_columns(options.window[1]),
        distributes(options.distributes) {}

  CVOPS_INLINE int64_t positions() const { return height * width; }
  // The window's row for y' - y = 0, and its column for x' - x = 0.
  CVOPS_INLINE int64_t middle_row() const { return (window_rows - 1) / 2; }
  CVOPS_INLINE int64_t middle_column() const { return (window_columns - 1) / 2; }

  // The start of a matrix by (window column, x), whose rows are positions() apart.
  CVOPS_INLINE int64_t window_offset(int64_t image, int64_t window_row, int64_t y) const {
    return (image * window_rows + window_row) * window_columns * positions() + y * width;
  }

  // The same for one by (x', x), or if it distributes by (x, x').
  CVOPS_INLINE int64_t result_offset(int64_t image, int64_t y, int64_t other_y) const {
    const int64_t row = distributes ? y : other_y, column = distributes ? other_y : y;
    return (image * height + row) * width * positions() + column * width;
  }
};

}  // namespace cvops::psa

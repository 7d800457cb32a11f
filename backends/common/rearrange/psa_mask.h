// The index arithmetic of PSANet's psa_mask. The input has a window of values around each position
// (y, x). The op moves the value for the position (y', x') in that window into a dense matrix of
// all pairs of positions:
//
//   value = input[n, (y' - y + middle_row) * window_columns + (x' - x + middle_column), y, x]
//   collect:     result[n, y' * width + x', y, x] = value
//   distribute:  result[n, y * width + x, y', x'] = value
//
// Pairs that are outside each other's window get zero.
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
  // These return the window's row for y' = y, and its column for x' = x.
  CVOPS_INLINE int64_t middle_row() const { return (window_rows - 1) / 2; }
  CVOPS_INLINE int64_t middle_column() const { return (window_columns - 1) / 2; }

  // Returns where the input's matrix for one window row and one y starts. It is indexed by (window
  // column, x), and its rows are positions() elements apart.
  CVOPS_INLINE int64_t window_offset(int64_t image, int64_t window_row, int64_t y) const {
    return (image * window_rows + window_row) * window_columns * positions() + y * width;
  }

  // Returns where the result's matrix for y and y' starts. It is indexed by (x', x) to collect and
  // by (x, x') to distribute, and its rows are positions() elements apart.
  CVOPS_INLINE int64_t result_offset(int64_t image, int64_t y, int64_t other_y) const {
    const int64_t row = distributes ? y : other_y, column = distributes ? other_y : y;
    return (image * height + row) * width * positions() + column * width;
  }
};

}  // namespace cvops::psa

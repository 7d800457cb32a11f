// The kinds of RoI bin. A bin is one cell of a box's output grid, and yields one value per channel.
//
// Every bin has `plane`, the feature map that it reads (see Shape in boxes.h), which is -1 if its
// box has an invalid image index. `bounds()` is the rectangle of pixels that it may read.
//
// An averaging bin is `scale` times a weighted sum of pixels. It can list the weights in two ways:
//   for_each_patch(visit)
//       calls visit(y pair, x pair) for each 2 x 2 patch. Kernels that loop over bins use it.
//   for_each_window_weight<Rows>(top, left, columns, add)
//       calls add(row, column, weight) for the pixels of a window, and perhaps some near it,
//       relative to its top left corner. Kernels that loop over tiles of the map use it.
//
// A max bin gives each candidate, a sample or a pixel, an index. The largest one's is the argmax.
//   for_each_candidate_reversed(read, consider)
//       calls consider(value, index) for each candidate from last to first, so that a comparison
//       by >= leaves the first of equal values. It gets pixels from read(y, x).
//   for_each_tap_of(index, visit)
//       calls visit(y * W + x, weight) for each tap of a candidate: each pixel that it reads.
//
// When several threads work on one bin, each passes a RowSplit, which selects some of its rows.
#pragma once

#include "common/roi/axis.h"

namespace cvops::roi {

// The pixels with top <= y < bottom and left <= x < right.
struct alignas(16) Rect {
  int top = 0, bottom = 0, left = 0, right = 0;

  CVOPS_INLINE bool empty() const { return top >= bottom || left >= right; }
};

// The argmax of a bin that has no candidates, or whose maximum is the zero of a sample off the map.
constexpr int kNoArgmax = -1;

// Selects chunk `number` out of 2^log2_count consecutive chunks of rows. The default selects all.
struct RowSplit {
  int number = 0, log2_count = 0;

  CVOPS_INLINE int begin(int items) const { return int64_t(items) * number >> log2_count; }
  CVOPS_INLINE int end(int items) const { return int64_t(items) * (number + 1) >> log2_count; }
  CVOPS_INLINE bool is_first() const { return number == 0; }
  CVOPS_INLINE bool is_last() const { return number + 1 == 1 << log2_count; }
};

// The average of an axis-aligned grid of samples. A pixel's weight is its y weight times its x
// weight.
template <typename A>
struct UprightBin {
  static constexpr bool kAverages = true;
  int plane;
  Axis<A> y, x;
  A scale;
  // How many pixels the bin moves for a learned offset of 1.
  A y_gain, x_gain;

  CVOPS_INLINE int64_t samples() const { return int64_t(y.count()) * x.count(); }
  CVOPS_INLINE Rect bounds() const {
    return {y.first_pixel(), y.end_pixel(), x.first_pixel(), x.end_pixel()};
  }

  template <typename Visit>
  CVOPS_INLINE void for_each_patch(const Visit& visit, RowSplit split = {}) const {
    CVOPS_NO_UNROLL
    for (int i = split.begin(y.pairs()); i < split.end(y.pairs()); ++i) {
      const PixelPair<A> rows = y.pair(i);
      CVOPS_NO_UNROLL
      for (int j = 0; j < x.pairs(); ++j) visit(rows, x.pair(j));
    }
  }

  // Calls visit(y pair, x pair, y derivatives, x derivatives) for each sample, with no merging.
  template <typename Visit>
  CVOPS_INLINE void for_each_sample(const Visit& visit, RowSplit split = {}) const {
    CVOPS_NO_UNROLL
    for (int i = split.begin(y.count()); i < split.end(y.count()); ++i) {
      CVOPS_NO_UNROLL
      for (int j = 0; j < x.count(); ++j) {
        visit(y.sample(i), x.sample(j), y.sample_derivative(i), x.sample_derivative(j));
      }
    }
  }

  template <int Rows, typename Add>
  CVOPS_INLINE void for_each_window_weight(int top, int left, int columns, const Add& add) const {
    A y_weights[Rows];
    y.compute_weights(top, y_weights);
    x.for_each_sample_near(left, columns, [&](const PixelPair<A>& pair) {
      for (int row = 0; row < Rows; ++row) {
        add(row, pair.low - left, y_weights[row] * pair.low_weight);
        add(row, pair.high - left, y_weights[row] * pair.high_weight);
      }
    });
  }

  // Computes the weights of the N pixels of a row from column `first` onwards.
  template <int N>
  CVOPS_INLINE void row_weights(int row, int first, A (&weights)[N]) const {
    A y_weight[1];
    y.compute_weights(row, y_weight);
    x.compute_weights(first, weights);
    for (int i = 0; i < N; ++i) weights[i] *= y_weight[0];
  }
};

template <typename A>
struct Point {
  A y, x;
};

// A rotated box's centre and orientation, which map the box's own coordinates to the feature map's.
template <typename A>
struct Pose {
  A centre_y, centre_x, cos, sin;

  CVOPS_INLINE Point<A> to_map_point(A down, A across) const {
    return {centre_y + (rounded_product(down, cos) - rounded_product(across, sin)),
            centre_x + (rounded_product(across, cos) + rounded_product(down, sin))};
  }
};

// The average of a grid that is laid out in its box's coordinates (u across, v down), and rotated
// about the box's centre.
template <typename A>
struct RotatedBin {
  static constexpr bool kAverages = true;
  int plane, height, width;
  Samples<A> v, u;
  Pose<A> pose;
  A scale;

  CVOPS_INLINE int64_t samples() const { return int64_t(v.count()) * u.count(); }
  CVOPS_INLINE Rect bounds() const {
    if (v.count() <= 0 || u.count() <= 0) return {};
    // Each rounding step is monotonic, so the grid's corners bound the rounded positions too.
    A top = INFINITY, bottom = -INFINITY, left = INFINITY, right = -INFINITY;
    for (int corner = 0; corner < 4; ++corner) {
      const Point<A> point = at(corner / 2 ? v.end - 1 : v.begin, corner % 2 ? u.end - 1 : u.begin);
      top = min_of(top, point.y), bottom = max_of(bottom, point.y);
      left = min_of(left, point.x), right = max_of(right, point.x);
    }
    if (bottom < -1 || top > A(height) || right < -1 || left > A(width)) return {};
    return {bilinear_pair(top, height).low, bilinear_pair(bottom, height).high + 1,
            bilinear_pair(left, width).low, bilinear_pair(right, width).high + 1};
  }

  template <typename Visit>
  CVOPS_INLINE void for_each_patch(const Visit& visit, RowSplit split = {}) const {
    for_each_point_near({0, height, 0, width}, split, [&](Point<A> point) {
      visit(bilinear_pair(point.y, height), bilinear_pair(point.x, width));
    });
  }

  template <int Rows, typename Add>
  CVOPS_INLINE void for_each_window_weight(int top, int left, int columns, const Add& add) const {
    for_each_point_near({top, top + Rows, left, left + columns}, {}, [&](Point<A> point) {
      const PixelPair<A> y = bilinear_pair(point.y, height), x = bilinear_pair(point.x, width);
      add(y.low - top, x.low - left, y.low_weight * x.low_weight);
      add(y.low - top, x.high - left, y.low_weight * x.high_weight);
      add(y.high - top, x.low - left, y.high_weight * x.low_weight);
      add(y.high - top, x.high - left, y.high_weight * x.high_weight);
    });
  }

 private:
  static constexpr int kMinSamplesToClip = 12;

  CVOPS_INLINE Point<A> at(int row, int column) const {
    return pose.to_map_point(v.position(row), u.position(column));
  }

  // Visits the samples that lie on the map. A large grid is first clipped to the window's bounding
  // box in the box's coordinates, so that the cost follows the window's size.
  template <typename Visit>
  CVOPS_INLINE void for_each_point_near(Rect window, RowSplit split, const Visit& visit) const {
    Samples<A> rows = v, columns = u;
    if (max_of(v.count(), u.count()) > kMinSamplesToClip) {
      const auto [centre_y, centre_x, cos, sin] = pose;
      const A to_y = A(window.top + window.bottom - 1) / 2 - centre_y;
      const A to_x = A(window.left + window.right - 1) / 2 - centre_x;
      const A rounding = A(1e-6) * (std::fabs(centre_y) + std::fabs(centre_x) + height + width);
      const A half_y = A(window.bottom - window.top + 1) / 2 + rounding;
      const A half_x = A(window.right - window.left + 1) / 2 + rounding;
      const A middle_v = to_x * sin + to_y * cos, middle_u = to_x * cos - to_y * sin;
      const A reach_v = half_x * std::fabs(sin) + half_y * std::fabs(cos);
      const A reach_u = half_x * std::fabs(cos) + half_y * std::fabs(sin);
      rows = v.within(middle_v - reach_v, middle_v + reach_v);
      columns = u.within(middle_u - reach_u, middle_u + reach_u);
    }
    CVOPS_NO_UNROLL
    for (int row = rows.begin + split.begin(rows.count());
         row < rows.begin + split.end(rows.count()); ++row) {
      CVOPS_NO_UNROLL
      for (int column = columns.begin; column < columns.end; ++column) {
        const Point<A> point = at(row, column);
        if (point.y >= -1 && point.y <= A(height) && point.x >= -1 && point.x <= A(width)) {
          visit(point);
        }
      }
    }
  }
};

// The maximum over an axis-aligned grid of bilinear samples. Samples off the map count as zeros.
template <typename A>
struct MaxSampleBin {
  static constexpr bool kAverages = false;
  int plane;
  Axis<A> y, x;
  // The size of the whole grid, including the samples off the map.
  int rows, columns;

  CVOPS_INLINE int64_t samples() const { return int64_t(y.count()) * x.count(); }
  CVOPS_INLINE Rect bounds() const {
    return {y.first_pixel(), y.end_pixel(), x.first_pixel(), x.end_pixel()};
  }

  // No multiply and add are fused here, so that every backend sees the same ties.
  template <typename Read, typename Consider>
  CVOPS_INLINE void for_each_candidate_reversed(const Read& read, const Consider& consider,
                                                RowSplit split = {}) const {
    const decltype(read(0, 0)) zeros{};
    if (split.is_last() && y.skipped_at_start() + y.count() < rows) consider(zeros, kNoArgmax);
    CVOPS_NO_UNROLL
    for (int i = split.end(y.count()) - 1; i >= split.begin(y.count()); --i) {
      if (x.skipped_at_start() + x.count() < columns) consider(zeros, kNoArgmax);
      CVOPS_NO_UNROLL
      for (int j = x.count() - 1; j >= 0; --j) {
        const PixelPair<A> a = y.sample(i), b = x.sample(j);
        consider(rounded_product(read(a.low, b.low), a.low_weight * b.low_weight) +
                     rounded_product(read(a.low, b.high), a.low_weight * b.high_weight) +
                     rounded_product(read(a.high, b.low), a.high_weight * b.low_weight) +
                     rounded_product(read(a.high, b.high), a.high_weight * b.high_weight),
                 i * x.count() + j);
      }
    }
    if (split.is_first() && (y.skipped_at_start() > 0 || x.skipped_at_start() > 0))
      consider(zeros, kNoArgmax);
  }

  template <typename Visit>
  CVOPS_INLINE void for_each_tap_of(int argmax, const Visit& visit) const {
    const PixelPair<A> a = y.sample(argmax / x.count()), b = x.sample(argmax % x.count());
    visit(a.low * x.size() + b.low, a.low_weight * b.low_weight);
    visit(a.low * x.size() + b.high, a.low_weight * b.high_weight);
    visit(a.high * x.size() + b.low, a.high_weight * b.low_weight);
    visit(a.high * x.size() + b.high, a.high_weight * b.high_weight);
  }
};

// The maximum over a rectangle of pixels, with no interpolation.
template <typename A>
struct MaxPixelBin {
  static constexpr bool kAverages = false;
  int plane, width;
  Rect pixels;

  CVOPS_INLINE int64_t samples() const {
    return pixels.empty() ? 0 : (pixels.bottom - pixels.top) * (pixels.right - pixels.left);
  }
  CVOPS_INLINE Rect bounds() const { return pixels; }

  template <typename Read, typename Consider>
  CVOPS_INLINE void for_each_candidate_reversed(const Read& read, const Consider& consider,
                                                RowSplit split = {}) const {
    const int rows = pixels.bottom - pixels.top;
    CVOPS_NO_UNROLL
    for (int y = pixels.top + split.end(rows) - 1; y >= pixels.top + split.begin(rows); --y) {
      // Two pixels per iteration keep more loads in flight. At the left edge one pixel may be
      // considered twice, which does not change the maximum.
      CVOPS_NO_UNROLL
      for (int x = pixels.right - 1; x >= pixels.left; x -= 2) {
        const int before = max_of(x - 1, pixels.left);
        const auto later = read(y, x), earlier = read(y, before);
        consider(later, y * width + x);
        consider(earlier, y * width + before);
      }
    }
  }

  template <typename Visit>
  CVOPS_INLINE void for_each_tap_of(int argmax, const Visit& visit) const {
    visit(argmax, A(1));
  }
};

}  // namespace cvops::roi

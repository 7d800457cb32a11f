// The IoU of two boxes, and the test for suppression, for the CPU and CUDA. Axis-aligned boxes
// round exactly as in backends/python/boxes/_boxes.py. Rotated boxes and quadrilaterals are
// computed in float64, and their IoU is rounded to float32 before it is compared with a threshold.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/kernel.h"
#include "common/polygons/geometry.h"

namespace cvops::boxes {

// A box with a number larger than this overlaps nothing, because its area could overflow float32.
constexpr double kMaxCoordinate = 0x1p60;

// Returns whether all the numbers are within kMaxCoordinate, which NaN is not.
template <int Count, typename A>
CVOPS_INLINE bool is_valid(const A* numbers) {
  bool all = true;
  for (int i = 0; i < Count; ++i) all &= std::fabs(numbers[i]) <= A(kMaxCoordinate);
  return all;
}

template <int Count, typename A>
CVOPS_INLINE bool are_finite(const A* numbers) {
  bool all = true;
  for (int i = 0; i < Count; ++i) all &= std::fabs(numbers[i]) < A(INFINITY);
  return all;
}

// An axis-aligned box with its area, or on the CPU a SIMD vector of them. The other box types have
// one as their bounding box, which rejects most pairs cheaply.
template <typename V>
struct Bounds {
  V x1, y1, x2, y2, area;

  template <typename A>
  CVOPS_INLINE V intersection(const Bounds& other, A offset) const {
    const V width = min_of(x2, other.x2) - max_of(x1, other.x1) + offset;
    const V height = min_of(y2, other.y2) - max_of(y1, other.y1) + offset;
    return rounded_product(max_of(width, V{}), max_of(height, V{}));
  }
};

// Returns the intersection over the union (IoU), or over the first area (IoF) if `of_union` is
// false. The divisor is at least `floor`.
template <typename V, typename A>
CVOPS_INLINE V ratio(V intersection, V first, V second, bool of_union, A floor) {
  const V divisor = max_of(of_union ? first + second - intersection : first, V{} + floor);
  return intersection > 0 ? intersection / divisor : V{};
}

// A box (x1, y1, x2, y2). `offset`, which is 0 or 1, is added to each width and height. Rotated and
// Quadri have the same interface, and the kernels are templates over the three.
template <typename Number>
struct AxisAligned {
  using A = Number;
  using Compared = A;
  static constexpr int kColumns = 4;
  Bounds<A> bounds;

  AxisAligned() = default;

  // An invalid box gets x2 < x1 and y2 < y1, so that it overlaps nothing.
  CVOPS_INLINE AxisAligned(const A* row, int offset) {
    bounds = is_valid<4>(row) ? Bounds<A>{row[0], row[1], row[2], row[3]} : Bounds<A>{2, 2, 0, 0};
    bounds.area = rounded_product(bounds.x2 - bounds.x1 + offset, bounds.y2 - bounds.y1 + offset);
  }

  CVOPS_INLINE static A offset_of(int option) { return option; }

  CVOPS_INLINE A overlap(const AxisAligned& other, A offset, bool of_union = true,
                         A floor = 0) const {
    return ratio(bounds.intersection(other.bounds, offset), bounds.area, other.bounds.area,
                 of_union, floor);
  }
};

// A box (centre x, centre y, width, height, angle in radians).
template <typename Number>
struct Rotated {
  using A = Number;
  using Compared = float;
  static constexpr int kColumns = 5;
  Bounds<A> bounds;  // rounded outward, so that it always contains the box
  double x, y, half_width, half_height, cos, sin, area;

  Rotated() = default;

  CVOPS_INLINE Rotated(const A* row, int clockwise) {
    *this = {};
    if (!is_valid<5>(row) || double(row[2]) * row[3] < polygons::kMinArea) return;
    const double angle = clockwise ? row[4] : -row[4];
    x = row[0], y = row[1], half_width = std::fabs(row[2]) / 2.0,
    half_height = std::fabs(row[3]) / 2.0;
    cos = std::cos(angle), sin = std::sin(angle), area = double(row[2]) * row[3];
    const auto widened = [](double centre, double half_size) {
      return half_size + (std::fabs(centre) + half_size) * 0x1p-22;
    };
    const double extent_x = widened(x, half_width * std::fabs(cos) + half_height * std::fabs(sin));
    const double extent_y = widened(y, half_width * std::fabs(sin) + half_height * std::fabs(cos));
    bounds = {A(x - extent_x), A(y - extent_y), A(x + extent_x), A(y + extent_y), A(area)};
  }

  CVOPS_INLINE static A offset_of(int) { return 0; }

  CVOPS_INLINE double overlap(const Rotated& other, A, bool of_union = true, A = 0) const {
    if (bounds.intersection(other.bounds, A(0)) == 0) return 0;
    const double inter_area =
        area > other.area ? other.intersection_with(*this) : intersection_with(other);
    return ratio(inter_area, area, other.area, of_union, 0.0);
  }

 private:
  // An intersection within this fraction of none or all of the smaller box is snapped to that
  // value.
  static constexpr double kRoundingError = 1e-12;

  // Returns the area of the intersection. It moves the other box into this box's frame, clamps each
  // of its edges into this box, and sums the signed areas under the edges. The sum is continuous in
  // every corner, so touching or coinciding edges are not special cases.
  CVOPS_INLINE double intersection_with(const Rotated& other) const {
    const double dx = other.x - x, dy = other.y - y;
    const double centre_x = dx * cos + dy * sin, centre_y = dy * cos - dx * sin;
    const double c = other.cos * cos + other.sin * sin;
    const double s =
        rounded_product(other.sin, cos) - rounded_product(other.cos, sin);  // exactly 0 if parallel
    double sum = 0, x0 = 0, y0 = 0;
    CVOPS_NO_UNROLL
    for (int corner = 0; corner <= 4; ++corner) {
      const double u = corner & 2 ? -other.half_width : other.half_width;
      const double v = (corner + 1) & 2 ? -other.half_height : other.half_height;
      const double x1 = centre_x + (u * c - v * s), y1 = centre_y + (u * s + v * c);
      if (corner > 0) sum += area_under_edge(x0, y0, x1, y1);
      x0 = x1, y0 = y1;
    }
    return sum > area * (1 - kRoundingError) ? area : sum > area * kRoundingError ? sum : 0;
  }

  CVOPS_INLINE double area_under_edge(double x0, double y0, double x1, double y1) const {
    const auto clamped = [](double value, double half_size) {
      return min_of(max_of(value, -half_size), half_size);
    };
    const double start = clamped(x0, half_width), end = clamped(x1, half_width);
    if (start == end) return 0;
    const double slope = (y1 - y0) / (x1 - x0), first = y0 + slope * (start - x0),
                 last = y0 + slope * (end - x0);
    const double low = min_of(first, last), high = max_of(first, last);
    const double bottom = clamped(low, half_height), top = clamped(high, half_height);
    if (bottom == top) return (end - start) * top;
    const double outside = (high - top) - (bottom - low);
    return (end - start) * ((top - bottom) * (top + bottom) / 2 + half_height * outside) /
           (high - low);
  }
};

// A quadrilateral, given by its four corners.
template <typename Number>
struct Quadri {
  using A = Number;
  using Compared = float;
  static constexpr int kColumns = 8;
  Bounds<A> bounds;
  A corners[8];

  Quadri() = default;

  CVOPS_INLINE Quadri(const A* row, int) {
    *this = {};
    const double area = polygons::quadrilateral_at(row, 0, {row[0], row[1]}).signed_area();
    if (!is_valid<8>(row) || area < polygons::kMinArea) return;
    bounds = {row[0], row[1], row[0], row[1], A(area)};
    for (int i = 0; i < 8; i += 2) {
      const A x = corners[i] = row[i], y = corners[i + 1] = row[i + 1];
      bounds = {min_of(bounds.x1, x), min_of(bounds.y1, y), max_of(bounds.x2, x),
                max_of(bounds.y2, y), bounds.area};
    }
  }

  CVOPS_INLINE static A offset_of(int) { return 0; }

  CVOPS_INLINE double overlap(const Quadri& other, A, bool of_union = true, A = 0) const {
    if (bounds.intersection(other.bounds, A(0)) == 0) return 0;
    const polygons::Point origin{corners[0], corners[1]};
    const auto a = polygons::quadrilateral_at(corners, 0, origin),
               b = polygons::quadrilateral_at(other.corners, 0, origin);
    return min_of(
        ratio(polygons::intersection_area(a, b), a.signed_area(), b.signed_area(), of_union, 0.0),
        1.0);
  }
};

CVOPS_OPTIONS(CriterionOptions, {
  double threshold;
  int64_t box_option;  // the offset of axis-aligned boxes, or whether angles are clockwise
  bool inclusive;      // whether an IoU equal to the threshold suppresses
});

// Decides whether one box suppresses another in NMS.
template <typename Box>
struct Criterion {
  using A = typename Box::A;
  typename Box::Compared threshold;
  int option;  // the offset of axis-aligned boxes, or whether angles are clockwise
  bool inclusive;
  A offset, lowered_threshold;
  // The intersection must be larger than this. Usually it is 0, which skips boxes that are disjoint
  // or empty. It is -1 if even an IoU of 0 suppresses, and infinite if no IoU does.
  A area_threshold;

  Criterion(double threshold, int option, bool inclusive)
      : threshold(threshold),
        option(option),
        inclusive(inclusive),
        offset(Box::offset_of(option)),
        lowered_threshold(min_of(max_of(threshold, 0.0), 2.0) * (1 - 0x1p-18)),
        area_threshold(passes(0)   ? -1
                       : passes(1) ? 0
                                   : INFINITY) {}

  explicit Criterion(const CriterionOptions& options)
      : Criterion(options.threshold, options.box_option, options.inclusive) {}

  // A conservative test that needs no division. It is true for every pair for which `suppresses`
  // is, and for few others.
  template <typename V>
  CVOPS_INLINE auto may_suppress(const Bounds<V>& a, const Bounds<V>& b) const {
    const V inter_area = a.intersection(b, offset);
    return (inter_area > area_threshold) &
           (inter_area >= lowered_threshold * (a.area + b.area - inter_area));
  }

  CVOPS_INLINE bool suppresses(const Box& earlier, const Box& later) const {
    return passes(earlier.overlap(later, offset));
  }

  CVOPS_INLINE bool passes(typename Box::Compared overlap) const {
    return inclusive ? overlap >= threshold : overlap > threshold;
  }
};

// Calls body with a value of the box type that a float32 or float64 tensor of 4, 5 or 8 columns
// holds.
template <typename Body>
void with_box_type(const Tensor& boxes, const Body& body) {
  dispatch_working_type(boxes.dtype, [&](auto number) {
    if (boxes.sizes[1] == 8) return body(Quadri<decltype(number)>{});
    boxes.sizes[1] == 4 ? body(AxisAligned<decltype(number)>{}) : body(Rotated<decltype(number)>{});
  });
}

}  // namespace cvops::boxes

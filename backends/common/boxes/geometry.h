// Overlaps of boxes. Upright ones round exactly as backends/python/boxes/_boxes.py does. Rotated
// ones are worked out in float64, whose last bits are lost before anything is compared.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/kernel.h"
#include "common/polygons/geometry.h"

namespace cvops::boxes {

// A box that reaches further than this overlaps nothing. Its area could overflow float32.
constexpr double kFarthest = 0x1p60;

template <int Count, typename A>
CVOPS_INLINE bool is_usable(const A* numbers) {
  bool all = true;
  for (int i = 0; i < Count; ++i) all &= std::fabs(numbers[i]) <= A(kFarthest);
  return all;
}

template <int Count, typename A>
CVOPS_INLINE bool are_finite(const A* numbers) {
  bool all = true;
  for (int i = 0; i < Count; ++i) all &= std::fabs(numbers[i]) < A(INFINITY);
  return all;
}

// An upright box, or on the CPU a vector of them. It is also the first test of a rotated one.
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

template <typename V, typename A>
CVOPS_INLINE V ratio(V intersection, V first, V second, bool of_union, A floor) {
  const V divisor = max_of(of_union ? first + second - intersection : first, V{} + floor);
  return intersection > 0 ? intersection / divisor : V{};
}

template <typename Number>
struct Upright {
  using A = Number;
  using Compared = A;
  static constexpr int kColumns = 4;
  Bounds<A> bounds;

  Upright() = default;

  // One that is unusable is turned inside out.
  CVOPS_INLINE Upright(const A* row, int offset) {
    bounds = is_usable<4>(row) ? Bounds<A>{row[0], row[1], row[2], row[3]} : Bounds<A>{2, 2, 0, 0};
    bounds.area = rounded_product(bounds.x2 - bounds.x1 + offset, bounds.y2 - bounds.y1 + offset);
  }

  CVOPS_INLINE static A offset_of(int option) { return option; }

  CVOPS_INLINE A overlap(const Upright& other, A offset, bool of_union = true, A floor = 0) const {
    return ratio(bounds.intersection(other.bounds, offset), bounds.area, other.bounds.area,
                 of_union, floor);
  }
};

template <typename Number>
struct Rotated {
  using A = Number;
  using Compared = float;
  static constexpr int kColumns = 5;
  Bounds<A> bounds;  // never too small
  double x, y, reach_x, reach_y, cos, sin, area;

  Rotated() = default;

  CVOPS_INLINE Rotated(const A* row, int clockwise) {
    *this = {};
    if (!is_usable<5>(row) || double(row[2]) * row[3] < polygons::kSmallestArea) return;
    const double angle = clockwise ? row[4] : -row[4];
    x = row[0], y = row[1], reach_x = std::fabs(row[2]) / 2.0, reach_y = std::fabs(row[3]) / 2.0;
    cos = std::cos(angle), sin = std::sin(angle), area = double(row[2]) * row[3];
    const auto widened = [](double centre, double reach) {
      return reach + (std::fabs(centre) + reach) * 0x1p-22;
    };
    const double across = widened(x, reach_x * std::fabs(cos) + reach_y * std::fabs(sin));
    const double down = widened(y, reach_x * std::fabs(sin) + reach_y * std::fabs(cos));
    bounds = {A(x - across), A(y - down), A(x + across), A(y + down), A(area)};
  }

  CVOPS_INLINE static A offset_of(int) { return 0; }

  CVOPS_INLINE double overlap(const Rotated& other, A, bool of_union = true, A = 0) const {
    if (bounds.intersection(other.bounds, A(0)) == 0) return 0;
    const double shared = area > other.area ? other.shared_with(*this) : shared_with(other);
    return ratio(shared, area, other.area, of_union, 0.0);
  }

 private:
  // An intersection this close to none or all of the smaller box is rounding.
  static constexpr double kNoise = 1e-12;

  // In this box's frame, the area under the other's edges, each clamped into this box. That is
  // continuous in every corner, so there is no case of touching or coinciding edges to get wrong.
  CVOPS_INLINE double shared_with(const Rotated& other) const {
    const double dx = other.x - x, dy = other.y - y;
    const double centre_x = dx * cos + dy * sin, centre_y = dy * cos - dx * sin;
    const double c = other.cos * cos + other.sin * sin;
    const double s =
        rounded_product(other.sin, cos) - rounded_product(other.cos, sin);  // 0 if parallel
    double sum = 0, x0 = 0, y0 = 0;
    CVOPS_ROLLED
    for (int corner = 0; corner <= 4; ++corner) {
      const double u = corner & 2 ? -other.reach_x : other.reach_x;
      const double v = (corner + 1) & 2 ? -other.reach_y : other.reach_y;
      const double x1 = centre_x + (u * c - v * s), y1 = centre_y + (u * s + v * c);
      if (corner > 0) sum += under_edge(x0, y0, x1, y1);
      x0 = x1, y0 = y1;
    }
    return sum > area * (1 - kNoise) ? area : sum > area * kNoise ? sum : 0;
  }

  CVOPS_INLINE double under_edge(double x0, double y0, double x1, double y1) const {
    const auto within = [](double value, double reach) {
      return min_of(max_of(value, -reach), reach);
    };
    const double start = within(x0, reach_x), end = within(x1, reach_x);
    if (start == end) return 0;
    const double slope = (y1 - y0) / (x1 - x0), first = y0 + slope * (start - x0),
                 last = y0 + slope * (end - x0);
    const double low = min_of(first, last), high = max_of(first, last);
    const double bottom = within(low, reach_y), top = within(high, reach_y);
    if (bottom == top) return (end - start) * top;
    const double outside = (high - top) - (bottom - low);
    return (end - start) * ((top - bottom) * (top + bottom) / 2 + reach_y * outside) / (high - low);
  }
};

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
    if (!is_usable<8>(row) || area < polygons::kSmallestArea) return;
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
        ratio(polygons::shared_area(a, b), a.signed_area(), b.signed_area(), of_union, 0.0), 1.0);
  }
};

CVOPS_OPTIONS(CriterionOptions, {
  double threshold;
  int64_t box_option;  // an upright box's offset, or whether a rotated one turns clockwise
  bool inclusive;      // An overlap that equals the threshold passes.
});

// Whether one box removes another.
template <typename Box>
struct Criterion {
  using A = typename Box::A;
  typename Box::Compared threshold;
  int option;  // an upright box's offset, or whether a rotated one turns clockwise
  bool inclusive;
  A offset, lowered_threshold;
  // An area that the boxes must share more than. It spares looking at those that are apart or
  // empty, and at any if no overlap can pass the threshold.
  A too_little;

  Criterion(double threshold, int option, bool inclusive)
      : threshold(threshold),
        option(option),
        inclusive(inclusive),
        offset(Box::offset_of(option)),
        lowered_threshold(min_of(max_of(threshold, 0.0), 2.0) * (1 - 0x1p-18)),
        too_little(passes(0)   ? -1
                   : passes(1) ? 0
                               : INFINITY) {}

  explicit Criterion(const CriterionOptions& options)
      : Criterion(options.threshold, options.box_option, options.inclusive) {}

  // True of every pair that passes `holds`, of few others, and needs no division.
  template <typename V>
  CVOPS_INLINE auto may_hold(const Bounds<V>& a, const Bounds<V>& b) const {
    const V shared = a.intersection(b, offset);
    return (shared > too_little) & (shared >= lowered_threshold * (a.area + b.area - shared));
  }

  CVOPS_INLINE bool holds(const Box& earlier, const Box& later) const {
    return passes(earlier.overlap(later, offset));
  }

  CVOPS_INLINE bool passes(typename Box::Compared overlap) const {
    return inclusive ? overlap >= threshold : overlap > threshold;
  }
};

// Calls body with a box of the kind that a float32 or float64 tensor holds.
template <typename Body>
void with_box_type(const Tensor& boxes, const Body& body) {
  with_working_type(boxes.dtype, [&](auto number) {
    if (boxes.sizes[1] == 8) return body(Quadri<decltype(number)>{});
    boxes.sizes[1] == 4 ? body(Upright<decltype(number)>{}) : body(Rotated<decltype(number)>{});
  });
}

}  // namespace cvops::boxes

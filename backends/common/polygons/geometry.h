// Areas, intersections and convex hulls of polygons, with their derivatives. Everything is float64,
// and callers give coordinates relative to a nearby origin to avoid cancellation. README.md has an
// overview.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops::polygons {

// A shape with a smaller area overlaps nothing, because its area could underflow float32.
constexpr double kMinArea = 0x1p-120;
// An area below this fraction of the terms that it is summed from is rounding error, and counts as
// 0.
constexpr double kRoundingError = 1e-14;

struct Point {
  double x, y;
  CVOPS_INLINE Point operator-(Point other) const { return {x - other.x, y - other.y}; }
  CVOPS_INLINE Point operator+(Point other) const { return {x + other.x, y + other.y}; }
  CVOPS_INLINE Point operator*(double factor) const { return {x * factor, y * factor}; }
  CVOPS_INLINE Point rotated(double cos, double sin) const {
    return {rounded_product(x, cos) - rounded_product(y, sin),
            rounded_product(x, sin) + rounded_product(y, cos)};
  }
};

// The products are not fused (no FMA), so that the result is exactly 0 for parallel vectors.
CVOPS_INLINE double cross(Point a, Point b) {
  return rounded_product(a.x, b.y) - rounded_product(a.y, b.x);
}
CVOPS_INLINE double dot(Point a, Point b) {
  return rounded_product(a.x, b.x) + rounded_product(a.y, b.y);
}

template <int MaxCorners>
struct Polygon {
  Point at[MaxCorners];
  int count = MaxCorners;

  CVOPS_INLINE int after(int i) const { return i + 1 == count ? 0 : i + 1; }
  CVOPS_INLINE double signed_area() const {
    double sum = 0, terms = 0;
    for (int i = 1; i + 1 < count; ++i) {
      const Point a = at[i] - at[0], b = at[i + 1] - at[0];
      sum += cross(a, b), terms += std::fabs(rounded_product(a.x, b.y));
    }
    return std::fabs(sum) > terms * kRoundingError ? sum / 2 : 0;
  }
};

using Quadrilateral = Polygon<4>;

// Reads four corners relative to `origin`, and reverses their order if the signed area is negative.
template <typename Coordinates>
CVOPS_INLINE Quadrilateral quadrilateral_at(const Coordinates& coordinates, int64_t first,
                                            Point origin) {
  Quadrilateral q;
  for (int i = 0; i < 4; ++i)
    q.at[i] = Point{coordinates[first + 2 * i], coordinates[first + 2 * i + 1]} - origin;
  const Point second = q.at[1];
  if (q.signed_area() < 0) q.at[1] = q.at[3], q.at[3] = second;
  return q;
}

// Returns the area of the intersection, as the integral of the product of the two winding numbers.
// A polygon is the signed sum of the regions under its edges, so the integral is a signed sum, over
// pairs of edges at heights f(x) and g(x), of the area under min(f, g) = (f + g) / 2 - |f - g| / 2.
// The terms (f + g) / 2 cancel, because at each x a polygon has as many edges that run left as
// right. What remains is half the area between the two edges, which is subtracted if they run the
// same way along x, and otherwise added.
//
// The sum is continuous in every corner, so touching, coinciding and concave shapes are not special
// cases. Both polygons must have the same orientation.
template <int MaxCorners>
CVOPS_INLINE double intersection_area(const Polygon<MaxCorners>& a, const Quadrilateral& b) {
  double slopes[4], sum = 0, terms = 0;
  for (int j = 0; j < 4; ++j)
    slopes[j] = (b.at[(j + 1) % 4].y - b.at[j].y) / (b.at[(j + 1) % 4].x - b.at[j].x);
  CVOPS_NO_UNROLL for (int i = 0; i < a.count; ++i) {
    const Point p = a.at[i], q = a.at[a.after(i)];
    const double slope = (q.y - p.y) / (q.x - p.x);
    for (int j = 0; j < 4; ++j) {
      const Point r = b.at[j], s = b.at[(j + 1) % 4];
      const double left = max_of(min_of(p.x, q.x), min_of(r.x, s.x));
      const double right = min_of(max_of(p.x, q.x), max_of(r.x, s.x));
      if (!(left < right)) continue;
      const auto gap = [&](double x) {
        return (p.y + slope * (x - p.x)) - (r.y + slopes[j] * (x - r.x));
      };
      const double first = gap(left), last = gap(right), both = std::fabs(first) + std::fabs(last);
      const double between =
          (right - left) * (first * last < 0 ? (first * first + last * last) / both : both) / 4;
      sum += (q.x > p.x) == (s.x > r.x) ? -between : between, terms += between;
    }
  }
  return sum > terms * kRoundingError ? sum : 0;
}

CVOPS_INLINE double iou_of(double inter_area, double first, double second) {
  if (first < kMinArea || second < kMinArea || !(inter_area > 0)) return 0;
  return min_of(inter_area / max_of(first + second - inter_area, 0.0), 1.0);
}

// Calls add(corner, gradient) with contributions to the derivative of the intersection's area by
// the corners of `a`. A moving edge changes the area only along its parts that are inside `b`.
// Parts that lie on the boundary of `b` count as inside if `is_closed`.
//
// With t running from 0 to 1 along an edge, `length` is the integral of 1 over those parts and
// `moment` that of t. They divide the edge's normal between its two corners. enter(t, 1) records
// that the edge's line enters `b` at t, and enter(t, -1) that it leaves.
template <int MaxCorners, typename Add>
CVOPS_INLINE void differentiate_intersection_area(const Polygon<MaxCorners>& a,
                                                  const Quadrilateral& b, bool is_closed,
                                                  const Add& add) {
  CVOPS_NO_UNROLL for (int i = 0; i < a.count; ++i) {
    const Point p = a.at[i], edge = a.at[a.after(i)] - p;
    if (dot(edge, edge) == 0) continue;
    double sides[4], along[4], length = 0, moment = 0;
    const double scale = 1 / dot(edge, edge);
    for (int j = 0; j < 4; ++j)
      sides[j] = cross(edge, b.at[j] - p), along[j] = dot(edge, b.at[j] - p) * scale;
    const auto enter = [&](double t, double sign) {
      t = min_of(max_of(t, 0.0), 1.0);
      length += sign * (1 - t), moment += sign * (1 - t * t) / 2;
    };
    for (int j = 0; j < 4; ++j) {
      const int k = (j + 1) % 4;
      if ((sides[j] > 0) != (sides[k] > 0)) {
        enter(along[j] + (along[k] - along[j]) * (sides[j] / (sides[j] - sides[k])),
              sides[j] > 0 ? 1 : -1);
      } else if (sides[j] == 0 && sides[k] == 0 && (along[k] < along[j]) == is_closed) {
        enter(along[k], 1), enter(along[j], -1);
      }
    }
    const Point normal{edge.y, -edge.x};
    add(i, normal * (length - moment)), add(a.after(i), normal * moment);
  }
}

// Calls add(corner, gradient) with contributions to the derivative of the polygon's area.
template <int MaxCorners, typename Add>
CVOPS_INLINE void differentiate_area(const Polygon<MaxCorners>& a, const Add& add) {
  for (int i = 0; i < a.count; ++i) {
    const Point edge = a.at[a.after(i)] - a.at[i], half{edge.y / 2, -edge.x / 2};
    add(i, half), add(a.after(i), half);
  }
}

// The convex hull, by gift wrapping (Jarvis march) from the point with the smallest y. A point in
// the middle of an edge is not a corner. Of several equal points, the first is the corner.
template <int MaxCorners>
struct Hull : Polygon<MaxCorners> {
  uint64_t indices = 0;  // each corner's index among the points, in four bits each

  Hull() = default;
  CVOPS_INLINE explicit Hull(const Point (&points)[MaxCorners]) {
    Point corner = points[0];
    int index = 0;
    for (int i = 1; i < MaxCorners; ++i) {
      if (points[i].y < corner.y || (points[i].y == corner.y && points[i].x < corner.x))
        corner = points[i], index = i;
    }
    this->count = 0;
    CVOPS_NO_UNROLL for (unsigned seen = 0; !(seen >> index & 1);) {
      seen |= 1u << index, indices |= uint64_t(index) << 4 * this->count;
      const Point from = this->at[this->count++] = corner;
      Point best{0, 0};
      double longest = 0;
      for (int i = 0; i < MaxCorners; ++i) {
        const Point step = points[i] - from;
        const double turn = cross(best, step), length = dot(step, step);
        if ((turn < 0) | ((turn == 0) & (length > longest)))
          best = step, longest = length, corner = points[i], index = i;
      }
    }
  }

  CVOPS_INLINE int index_of(int corner) const { return indices >> 4 * corner & 15; }
};

}  // namespace cvops::polygons

// The differentiable IoU of pairs of rotated boxes, for both native backends. It is worked out in
// the first box's frame, where equal angles give exactly parallel edges.
#pragma once

#include "common/boxes/geometry.h"
#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

using namespace polygons;

// A flat one has a length of 1.
struct Solid {
  enum { kX, kY, kZ, kWidth, kHeight, kLength, kAngle };
  double of[7];

  CVOPS_INLINE static int column_of(int field, bool is_flat) {
    return !is_flat ? field : field % 3 == 2 ? -1 : field - field / 3;
  }
  CVOPS_INLINE Solid(const AnyFloats<double>& boxes, int64_t row, bool is_flat) {
    for (int i = 0; i < 7; ++i) {
      const int column = column_of(i, is_flat);
      of[i] = column < 0 ? i == kLength : boxes[row * (is_flat ? 5 : 7) + column];
    }
  }

  CVOPS_INLINE double area() const { return of[kWidth] * of[kHeight]; }
  CVOPS_INLINE double top() const { return of[kZ] + of[kLength] / 2; }
  CVOPS_INLINE double bottom() const { return of[kZ] - of[kLength] / 2; }
  CVOPS_INLINE bool is_usable() const { return boxes::is_usable<7>(of) && area() >= kSmallestArea; }

  // In its own frame, as a multiple of its sides.
  CVOPS_INLINE static Point corner(int i) { return {i % 3 ? -0.5 : 0.5, i < 2 ? 0.5 : -0.5}; }
  CVOPS_INLINE Quadrilateral outline(Point centre, double cos, double sin) const {
    Quadrilateral q;
    for (int i = 0; i < 4; ++i)
      q.at[i] =
          centre + Point{corner(i).x * of[kWidth], corner(i).y * of[kHeight]}.turned(cos, sin);
    return q;
  }
};

// With `grad`, the results are the two boxes' gradients, of which either may be absent.
CVOPS_KERNEL(diff_iou_rotated, const Context& context, Arg<kPortable, 3> boxes1,
             Arg<kPortable, 3> boxes2, OptionalArg<kPortable, 2> grad,
             OptionalArg<kSame, 2, 3> result, OptionalArg<kPortable, 3> second_result) {
  const AnyFloats<double> firsts(boxes1), seconds(boxes2), upstream(grad), output(result),
      second_output(second_result);
  const bool is_flat = boxes1.sizes[2] == 5;
  for_each(context, 1 + bool(second_result), boxes1.sizes[0] * boxes1.sizes[1],
           [=] CVOPS_DEVICE(int which, int64_t row) {
    const Solid a(firsts, row, is_flat), b(seconds, row, is_flat);
    const double depth = min_of(a.top(), b.top()) - max_of(a.bottom(), b.bottom());
    const double cos = std::cos(a.of[a.kAngle]), sin = std::sin(a.of[a.kAngle]),
                 turn = b.of[b.kAngle] - a.of[a.kAngle];
    const double turn_cos = std::cos(turn), turn_sin = std::sin(turn);
    const Point centre = Point{b.of[b.kX] - a.of[a.kX], b.of[b.kY] - a.of[a.kY]}.turned(cos, -sin);
    const Quadrilateral first = a.outline({0, 0}, 1, 0),
                        second = b.outline(centre, turn_cos, turn_sin);
    const double area =
        a.is_usable() && b.is_usable() && depth > 0 ? shared_area(first, second) : 0;
    const double shared = area > 0 ? area * depth : 0,
                 volumes = a.area() * a.of[a.kLength] + b.area() * b.of[b.kLength];
    // A loss must not hide a prediction that is not finite.
    const double otherwise = boxes::are_finite<7>(a.of) && boxes::are_finite<7>(b.of) ? 0 : NAN;
    if (!upstream)
      return output.set(row, shared > 0 ? min_of(shared / (volumes - shared), 1.0) : otherwise);

    const AnyFloats<double> target = which ? second_output : output;
    double slopes[7] = {};
    if (!target) return;
    if (shared > 0) {
      const Solid own = which ? b : a, other = which ? a : b;
      const Quadrilateral outline = which ? second : first;
      Point moved{0, 0}, stretched{0, 0};
      double turned = 0;
      differentiate_shared_area(outline, which ? first : second, !which, [&](int i, Point g) {
        const Point local = which ? g.turned(turn_cos, -turn_sin) : g, unit = Solid::corner(i);
        moved = moved + g, stretched = stretched + Point{local.x * unit.x, local.y * unit.y};
        turned += cross({unit.x * own.of[own.kWidth], unit.y * own.of[own.kHeight]}, local);
      });
      const double scale = upstream[row] / ((volumes - shared) * (volumes - shared));
      const double by_area = scale * volumes * depth, by_depth = scale * volumes * area,
                   by_volume = -scale * shared;
      const auto share = [](double lead) { return lead > 0 ? 1 : lead == 0 ? 0.5 : 0; };
      const double top = share(other.top() - own.top()),
                   bottom = share(own.bottom() - other.bottom());
      moved = moved.turned(cos, sin) * by_area;
      slopes[own.kX] = moved.x, slopes[own.kY] = moved.y,
      slopes[own.kZ] = by_depth * (top - bottom);
      slopes[own.kWidth] =
          by_area * stretched.x + by_volume * own.of[own.kHeight] * own.of[own.kLength];
      slopes[own.kHeight] =
          by_area * stretched.y + by_volume * own.of[own.kWidth] * own.of[own.kLength];
      slopes[own.kLength] = by_depth * (top + bottom) / 2 + by_volume * own.area();
      slopes[own.kAngle] = by_area * turned;
    }
    for (int i = 0; i < 7; ++i) {
      const int column = Solid::column_of(i, is_flat);
      if (column >= 0) target.set(row * (is_flat ? 5 : 7) + column, slopes[i] + otherwise);
    }
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

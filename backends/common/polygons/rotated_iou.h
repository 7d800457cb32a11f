// The differentiable IoU of pairs of rotated 2-D or 3-D boxes, as a portable kernel (see
// common/core/portable.h). It works in the first box's frame, where equal angles give exactly
// parallel edges.
#pragma once

#include "common/boxes/geometry.h"
#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

using namespace polygons;

// A box that is rotated about the z axis. kLength is its size along z, and a 2-D box is given a
// length of 1.
struct Box3d {
  enum { kX, kY, kZ, kWidth, kHeight, kLength, kAngle };
  double values[7];

  CVOPS_INLINE static int column_of(int field, bool is_2d) {
    return !is_2d ? field : field % 3 == 2 ? -1 : field - field / 3;
  }
  CVOPS_INLINE Box3d(const DynamicFloatView<double>& boxes, int64_t row, bool is_2d) {
    for (int i = 0; i < 7; ++i) {
      const int column = column_of(i, is_2d);
      values[i] = column < 0 ? i == kLength : boxes[row * (is_2d ? 5 : 7) + column];
    }
  }

  CVOPS_INLINE double area() const { return values[kWidth] * values[kHeight]; }
  CVOPS_INLINE double top() const { return values[kZ] + values[kLength] / 2; }
  CVOPS_INLINE double bottom() const { return values[kZ] - values[kLength] / 2; }
  CVOPS_INLINE bool is_valid() const { return boxes::is_valid<7>(values) && area() >= kMinArea; }

  // Returns corner i in the box's own frame, as a multiple of its width and height.
  CVOPS_INLINE static Point corner(int i) { return {i % 3 ? -0.5 : 0.5, i < 2 ? 0.5 : -0.5}; }
  CVOPS_INLINE Quadrilateral outline(Point centre, double cos, double sin) const {
    Quadrilateral q;
    for (int i = 0; i < 4; ++i)
      q.at[i] = centre + Point{corner(i).x * values[kWidth], corner(i).y * values[kHeight]}.rotated(
                             cos, sin);
    return q;
  }
};

// `boxes1` and `boxes2` are (B, N, 5) for 2-D boxes or (B, N, 7) for 3-D boxes. Without `grad`,
// `result` is the IoU, (B, N). With `grad`, which is (B, N), `result` and `second_result` are the
// gradients of `boxes1` and `boxes2`, and either may be absent. All are contiguous. Each iteration
// takes one pair, and in the backward pass one of its two boxes.
CVOPS_KERNEL(diff_iou_rotated, const Context& context, Arg<kPortable, 3> boxes1,
             Arg<kPortable, 3> boxes2, OptionalArg<kPortable, 2> grad,
             OptionalArg<kSame, 2, 3> result, OptionalArg<kPortable, 3> second_result) {
  const DynamicFloatView<double> firsts(boxes1), seconds(boxes2), upstream(grad), output(result),
      second_output(second_result);
  const bool is_2d = boxes1.sizes[2] == 5;
  const auto compute = [=] CVOPS_DEVICE(int which, int64_t row) {
    const Box3d a(firsts, row, is_2d), b(seconds, row, is_2d);
    const double depth = min_of(a.top(), b.top()) - max_of(a.bottom(), b.bottom());
    const double cos = std::cos(a.values[a.kAngle]), sin = std::sin(a.values[a.kAngle]),
                 angle = b.values[b.kAngle] - a.values[a.kAngle];
    const double angle_cos = std::cos(angle), angle_sin = std::sin(angle);
    const Point centre =
        Point{b.values[b.kX] - a.values[a.kX], b.values[b.kY] - a.values[a.kY]}.rotated(cos, -sin);
    const Quadrilateral first = a.outline({0, 0}, 1, 0),
                        second = b.outline(centre, angle_cos, angle_sin);
    const double area =
        a.is_valid() && b.is_valid() && depth > 0 ? intersection_area(first, second) : 0;
    const double inter_area = area > 0 ? area * depth : 0,
                 volumes = a.area() * a.values[a.kLength] + b.area() * b.values[b.kLength];
    // A loss must not hide a non-finite prediction, so one makes the results NaN.
    const double zero_or_nan =
        boxes::are_finite<7>(a.values) && boxes::are_finite<7>(b.values) ? 0 : NAN;
    if (!upstream)
      return output.set(
          row, inter_area > 0 ? min_of(inter_area / (volumes - inter_area), 1.0) : zero_or_nan);

    const DynamicFloatView<double> target = which ? second_output : output;
    double gradients[7] = {};
    if (!target) return;
    if (inter_area > 0) {
      const Box3d box = which ? b : a, other = which ? a : b;
      const Quadrilateral outline = which ? second : first;
      Point by_centre{0, 0}, by_size{0, 0};
      double by_angle = 0;
      differentiate_intersection_area(outline, which ? first : second, !which, [&](int i, Point g) {
        const Point local = which ? g.rotated(angle_cos, -angle_sin) : g, unit = Box3d::corner(i);
        by_centre = by_centre + g, by_size = by_size + Point{local.x * unit.x, local.y * unit.y};
        by_angle +=
            cross({unit.x * box.values[box.kWidth], unit.y * box.values[box.kHeight]}, local);
      });
      const double scale = upstream[row] / ((volumes - inter_area) * (volumes - inter_area));
      const double by_area = scale * volumes * depth, by_depth = scale * volumes * area,
                   by_volume = -scale * inter_area;
      const auto step = [](double lead) { return lead > 0 ? 1 : lead == 0 ? 0.5 : 0; };
      const double top = step(other.top() - box.top()),
                   bottom = step(box.bottom() - other.bottom());
      by_centre = by_centre.rotated(cos, sin) * by_area;
      gradients[box.kX] = by_centre.x, gradients[box.kY] = by_centre.y,
      gradients[box.kZ] = by_depth * (top - bottom);
      gradients[box.kWidth] =
          by_area * by_size.x + by_volume * box.values[box.kHeight] * box.values[box.kLength];
      gradients[box.kHeight] =
          by_area * by_size.y + by_volume * box.values[box.kWidth] * box.values[box.kLength];
      gradients[box.kLength] = by_depth * (top + bottom) / 2 + by_volume * box.area();
      gradients[box.kAngle] = by_area * by_angle;
    }
    for (int i = 0; i < 7; ++i) {
      const int column = Box3d::column_of(i, is_2d);
      if (column >= 0) target.set(row * (is_2d ? 5 : 7) + column, gradients[i] + zero_or_nan);
    }
  };
#ifdef __CUDACC__
  float32::diff_iou_rotated(context, {boxes1, boxes2, grad, result, second_result}, compute);
#else
  for_each(context, 1 + bool(second_result), boxes1.sizes[0] * boxes1.sizes[1], compute);
#endif
}

}  // namespace
}  // namespace CVOPS_BACKEND

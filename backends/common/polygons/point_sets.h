// Portable kernels (see common/core/portable.h) for sets of nine points, as RepPoints predicts
// them, and for points in quadrilaterals.
#pragma once

#include "common/boxes/geometry.h"
#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

using namespace polygons;
using Coordinates = DynamicFloatView<double>;

// Reads one row's points relative to `origin`. Returns whether all the coordinates are valid, which
// means that they are within boxes::kMaxCoordinate, and not NaN.
template <int Count>
CVOPS_INLINE bool read_points(const Coordinates& coordinates, int64_t row, Point origin,
                              Point* points) {
  double values[2 * Count];
  coordinates.visit([&](const auto* data) {
    for (int i = 0; i < 2 * Count; ++i)
      values[i] = Working<std::decay_t<decltype(*data)>>(data[row * 2 * Count + i]);
  });
  for (int i = 0; i < Count; ++i) points[i] = Point{values[2 * i], values[2 * i + 1]} - origin;
  return boxes::is_valid<2 * Count>(values);
}

CVOPS_INLINE Point first_point(const Coordinates& sets, int64_t row) {
  return {sets[18 * row], sets[18 * row + 1]};
}

// The bounding box of some points, with a margin for rounding. It starts empty, and stays empty for
// invalid points.
struct alignas(16) BoundingBox {
  float left = INFINITY, top = INFINITY, right = -INFINITY, bottom = -INFINITY;

  CVOPS_INLINE void include(Point p) {
    const double x = std::fabs(p.x) * 0x1p-22 + 0x1p-140, y = std::fabs(p.y) * 0x1p-22 + 0x1p-140;
    left = min_of<float>(left, p.x - x), right = max_of<float>(right, p.x + x);
    top = min_of<float>(top, p.y - y), bottom = max_of<float>(bottom, p.y + y);
  }
  CVOPS_INLINE bool intersects(const BoundingBox& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) &
           (other.top <= bottom);
  }
};

// Computes the IoU of each point set's convex hull with each quadrilateral. `pointsets` is (N, 18),
// `polygons` is (K, 8) and `result` is (N, K), all contiguous.
//
// The first loop builds every hull and bounding box once. The second has an iteration per pair, and
// skips pairs whose bounding boxes are disjoint. Consecutive iterations take consecutive point
// sets, which mostly touch the same quadrilaterals, so a warp diverges little.
CVOPS_KERNEL(convex_iou, const Context& context, Arg<kPortable, 2> pointsets,
             Arg<kPortable, 2> polygons, Arg<kSame, 2> result) {
#ifdef __CUDACC__
  if (float32::are_narrow(pointsets, polygons))
    return float32::convex_iou(context, pointsets, polygons, result);
#endif
  const Coordinates sets(pointsets), corners(polygons), ious(result);
  const int64_t rows = result.sizes[0], columns = result.sizes[1];
  Tensor all_hulls = Tensor::dense(Dtype::uint8, {rows, sizeof(Hull<9>)});
  Tensor all_bounding_boxes = Tensor::dense(Dtype::uint8, {rows + columns, sizeof(BoundingBox)});
  context.allocate({&all_hulls, &all_bounding_boxes});
  auto* hulls = all_hulls.data<Hull<9>>();
  auto* bounding_boxes = all_bounding_boxes.data<BoundingBox>();
  fill_bytes(context, result, 0);
  for_each_heavy(context, rows + columns, [=] CVOPS_DEVICE(int64_t i) {
    Point points[9], origin = i < rows ? first_point(sets, i) : Point{0, 0};
    BoundingBox box;
    if (i < rows ? read_points<9>(sets, i, origin, points)
                 : read_points<4>(corners, i - rows, origin, points)) {
      for (int k = 0; k < 9; ++k) box.include(points[i < rows || k < 4 ? k : 0] + origin);
      if (i < rows) hulls[i] = Hull<9>(points);
    }
    bounding_boxes[i] = box;
  });
  for_each(context, columns, rows, [=] CVOPS_DEVICE(int64_t column, int64_t row) {
    if (!bounding_boxes[row].intersects(bounding_boxes[rows + column])) return;
    const Quadrilateral q = quadrilateral_at(corners, 8 * column, first_point(sets, row));
    ious.set(row * columns + column,
             iou_of(intersection_area(hulls[row], q), hulls[row].signed_area(), q.signed_area()));
  });
}

// Computes the generalised IoU (GIoU) of each point set's convex hull with its own quadrilateral,
// and the derivative by the points. `pointsets` and `gradient` are (N, 18), `polygons` is (N, 8)
// and `result` is (N), all contiguous. Each iteration takes one pair.
CVOPS_KERNEL(convex_giou, const Context& context, Arg<kPortable, 2> pointsets,
             Arg<kPortable, 2> polygons, Arg<kSame, 1> result, Arg<kSame, 2> gradient) {
  const Coordinates sets(pointsets), corners(polygons), gious(result), gradients(gradient);
#ifdef __CUDACC__
  const float32::ConvexGiou in_float32{pointsets, polygons, result, gradient};
#endif
  for_each_heavy(context, result.numel(), [=] CVOPS_DEVICE(int64_t row) {
#ifdef __CUDACC__
    if (in_float32(row)) return;
#endif
    const Point origin = first_point(sets, row);
    Point set_points[9], all[13], sums[13] = {};
    double giou = 0;
    if (read_points<9>(sets, row, origin, set_points) &
        read_points<4>(corners, row, origin, all + 9)) {
      for (int i = 0; i < 9; ++i) all[i] = set_points[i];
      const Hull<9> hull(set_points);
      const Hull<13> enclosing_hull(all);
      const Quadrilateral q = quadrilateral_at(corners, 8 * row, origin);
      const double area = hull.signed_area(), other = q.signed_area(),
                   inter_area = intersection_area(hull, q);
      const double union_area = area + other - inter_area, enclosing = enclosing_hull.signed_area();
      const double per_union =
          area < kMinArea || other < kMinArea || union_area <= 0 ? 0 : 1 / union_area;
      const double per_enclosing = enclosing < kMinArea ? 0 : 1 / enclosing;
      giou = inter_area * per_union - (enclosing - union_area) * per_enclosing;
      // This is the GIoU's derivative by the union's area. The names with `per_` are reciprocals.
      const double by_union = per_enclosing - inter_area * per_union * per_union;
      const auto adding = [&](const auto& polygon, double factor) {
        return [&, factor](int corner, Point g) {
          Point& sum = sums[polygon.index_of(corner)];
          sum = sum + g * factor;
        };
      };
      differentiate_intersection_area(hull, q, true, adding(hull, per_union - by_union));
      differentiate_area(hull, adding(hull, by_union));
      differentiate_area(enclosing_hull,
                         adding(enclosing_hull, -union_area * per_enclosing * per_enclosing));
    } else {
      // A loss must not hide a non-finite coordinate, so multiplying by 0 makes this pair's GIoU
      // and gradient NaN. A finite coordinate that is too large makes them 0.
      CVOPS_NO_UNROLL for (int i = 0; i < 18; ++i) giou += sets[18 * row + i] * 0;
      CVOPS_NO_UNROLL for (int i = 0; i < 8; ++i) giou += corners[8 * row + i] * 0;
      CVOPS_NO_UNROLL for (int i = 0; i < 9; ++i) sums[i] = {giou, giou};
    }
    gious.set(row, giou);
    CVOPS_NO_UNROLL for (int i = 0; i < 9; ++i) gradients.set(18 * row + 2 * i, sums[i].x),
        gradients.set(18 * row + 2 * i + 1, sums[i].y);
  });
}

// Computes the minimum-area rectangle around each point set. `pointsets` is (N, 18) and `result` is
// (N, 8), both contiguous. Each iteration takes one set. The best rectangle has a side along an
// edge of the convex hull, so it tries each edge.
CVOPS_KERNEL(min_area_polygons, const Context& context, Arg<kPortable, 2> pointsets,
             Arg<kSame, 2> result) {
  const Coordinates sets(pointsets), corners(result);
#ifdef __CUDACC__
  const float32::MinAreaPolygon in_float32{pointsets, result};
#endif
  for_each_heavy(context, result.sizes[0], [=] CVOPS_DEVICE(int64_t row) {
#ifdef __CUDACC__
    if (in_float32(row)) return;
#endif
    Point points[9], origin = first_point(sets, row), low{0, 0}, high = low, direction = low;
    if (!read_points<9>(sets, row, origin, points)) {
      origin = {0, 0};
    } else {
      const Hull<9> hull(points);
      double least = INFINITY;
      CVOPS_NO_UNROLL for (int i = 0; i < hull.count; ++i) {
        Point e = hull.at[hull.after(i)] - hull.at[i];
        if (e.y < 0 || (e.y == 0 && e.x < 0)) e = e * -1;
        if (e.x <= 0) e = {e.y > 0 ? e.y : 1, -e.x};
        Point from{0, 0}, to{0, 0};  // The first point is the origin, so the loop skips it.
        for (int k = 1; k < 9; ++k) {
          const double u = dot(e, points[k]), v = cross(e, points[k]);
          // These are selects because a GPU's min and max of doubles spend four more instructions
          // on NaN.
          from = {u < from.x ? u : from.x, v < from.y ? v : from.y};
          to = {u > to.x ? u : to.x, v > to.y ? v : to.y};
        }
        const double scale = 1 / dot(e, e), area = (to.x - from.x) * (to.y - from.y) * scale;
        if (area < least * (1 - 1e-6)) least = area, low = from, high = to, direction = e * scale;
      }
    }
    for (int i = 0; i < 4; ++i) {
      const Point corner =
          Point{i % 3 ? low.x : high.x, i < 2 ? low.y : high.y}.rotated(direction.x, direction.y) +
          origin;
      corners.set(8 * row + 2 * i, corner.x), corners.set(8 * row + 2 * i + 1, corner.y);
    }
  });
}

// The even-odd (ray casting) test. A point on the boundary is outside.
template <typename A>
CVOPS_INLINE bool is_within(const A* corners, A x, A y) {
  const Point p{x, y};
  bool is_inside = false;
  for (int i = 0; i < 8; i += 2) {
    const Point a = Point{corners[i], corners[i + 1]} - p,
                b = Point{corners[(i + 2) % 8], corners[(i + 3) % 8]} - p;
    const double turn = cross(a, b);
    if (turn == 0 && dot(a, b) <= 0) return false;
    is_inside ^= (a.y < 0) != (b.y < 0) && (turn > 0) == (a.y < 0);
  }
  return is_inside;
}

#ifdef __CUDACC__
// This is not inlined, or the compiler would convert the corners to float64 before the loop below.
__device__ __noinline__ bool is_within_in_float64(const float* corners, float x, float y) {
  return is_within(corners, x, y);
}
#endif

// Each iteration tests one quadrilateral against eight points: first by its bounding box, and then
// exactly. The eight are far apart in the list, because neighbouring points would all need the
// exact test in the same iteration.
template <typename A>
void test_points(const Context& context, const A* points, const A* polygons, const Tensor& result) {
  constexpr int kPoints = 8;
  const int64_t rows = result.sizes[0], columns = result.sizes[1],
                row_stride = ceil_div(rows, kPoints);
  for_each(context, row_stride, columns,
           [=, answers = result.data<float>()] CVOPS_DEVICE(int64_t first, int64_t column) {
    A corners[8], xs[kPoints], ys[kPoints];
    for (int i = 0; i < 8; ++i) corners[i] = polygons[8 * column + i];
    const auto least = [&](int i) {
      return min_of(min_of(corners[i], corners[i + 2]), min_of(corners[i + 4], corners[i + 6]));
    };
    const auto most = [&](int i) {
      return max_of(max_of(corners[i], corners[i + 2]), max_of(corners[i + 4], corners[i + 6]));
    };
    // A row past the end is replaced by the iteration's first row.
    const auto row_of = [&](int i) {
      return first + i * row_stride < rows ? first + i * row_stride : first;
    };
    for (int i = 0; i < kPoints; ++i)
      xs[i] = points[2 * row_of(i)], ys[i] = points[2 * row_of(i) + 1];
    unsigned near = 0;
    for (int i = 0; i < kPoints; ++i) {
      near |=
          unsigned((xs[i] > least(0)) & (xs[i] < most(0)) & (ys[i] > least(1)) & (ys[i] < most(1)))
          << i;
      answers[row_of(i) * columns + column] = 0;
    }
    CVOPS_NO_UNROLL for (; near && boxes::is_valid<8>(corners); near &= near - 1) {
      const int64_t row = row_of(popcount(~near & (near - 1)));
      const A x = points[2 * row], y = points[2 * row + 1];
#ifdef __CUDACC__
      if constexpr (std::is_same_v<A, float>) {
        bool is_inside;
        if (!float32::locate(corners, {x, y}, is_inside))
          is_inside = is_within_in_float64(polygons + 8 * column, x, y);
        answers[row * columns + column] = is_inside;
        continue;
      }
#endif
      answers[row * columns + column] = is_within(corners, x, y);
    }
  });
}

// `points` is (N, 2) and `polygons` is (K, 8). `result` is (N, K), with 1 where the point is inside
// the quadrilateral and 0 elsewhere. All are contiguous.
CVOPS_KERNEL(points_in_polygons, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kSame, 2> polygons, Arg<kFloat32, 2> result) {
  dispatch_working_type(points.dtype, [&](auto number) {
    test_points(context, points.data<const decltype(number)>(),
                polygons.data<const decltype(number)>(), result);
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

// The plans of the ops on point sets, and of the differentiable IoU.
#include "common/core/plan_parts.h"

namespace cvops {
namespace {

// A point set has nine points, and a polygon four corners.
constexpr int64_t kSetColumns = 18, kPolygonColumns = 8;

CVOPS_OP(convex_iou, (overlaps), const Plan& plan, Arg<kFloat, 2> pointsets,
         Arg<kFloat, 2> polygons) {
  plan.require_shape("pointsets", pointsets, {kAnySize, kSetColumns});
  plan.require_shape("polygons", polygons, {kAnySize, kPolygonColumns});
  const Tensor sets = plan.as_portable(pointsets);
  write_output(plan, 0, pointsets.dtype, {pointsets.sizes[0], polygons.sizes[0]}, sets.dtype,
               [&](const Tensor& overlaps) {
    plan.launch("convex_iou", {sets, plan.as_portable(polygons), overlaps});
  });
}

CVOPS_OP(convex_giou, (overlaps, gradient), const Plan& plan, Arg<kFloat, 2> pointsets,
         Arg<kFloat, 2> polygons) {
  const int64_t count = pointsets.sizes[0];
  plan.require_shape("pointsets", pointsets, {count, kSetColumns});
  plan.require_shape("polygons", polygons, {count, kPolygonColumns});
  const Tensor sets = plan.as_portable(pointsets);
  write_output(plan, 0, pointsets.dtype, {count}, sets.dtype, [&](const Tensor& overlaps) {
    write_output(plan, 1, pointsets.dtype, Sizes::of(sets), sets.dtype,
                 [&](const Tensor& gradient) {
      plan.launch("convex_giou", {sets, plan.as_portable(polygons), overlaps, gradient});
    });
  });
}

CVOPS_OP(min_area_polygons, (polygons), const Plan& plan, Arg<kFloat, 2> pointsets) {
  plan.require_shape("pointsets", pointsets, {kAnySize, kSetColumns});
  const Tensor sets = plan.as_portable(pointsets);
  write_output(plan, 0, pointsets.dtype, {pointsets.sizes[0], kPolygonColumns}, sets.dtype,
               [&](const Tensor& polygons) { plan.launch("min_area_polygons", {sets, polygons}); });
}

CVOPS_OP(points_in_polygons, (membership), const Plan& plan, Arg<kFloat, 2> points,
         Arg<kFloat, 2> polygons) {
  plan.require_shape("points", points, {kAnySize, 2});
  plan.require_shape("polygons", polygons, {kAnySize, kPolygonColumns});
  const Dtype dtype = common_dtype({points, polygons});
  plan.launch("points_in_polygons",
              {plan.dense(points, dtype), plan.dense(polygons, dtype),
               plan.output(0, Dtype::float32, {points.sizes[0], polygons.sizes[0]})});
}

CVOPS_OP(diff_iou_rotated, (overlaps), const Plan& plan, Arg<kFloat, 3> box1, Arg<kFloat, 3> box2) {
  plan.require(box1.sizes[2] == 5 || box1.sizes[2] == 7,
               {"box1 has shape ", box1, "; expected 5 or 7 columns"});
  plan.require_shape("box2", box2, Sizes::of(box1));
  const Tensor first = plan.as_portable(box1);
  write_output(plan, 0, box1.dtype, Sizes::of(box1, 0, 2), first.dtype,
               [&](const Tensor& overlaps) {
    plan.launch("diff_iou_rotated", {first, plan.as_portable(box2), {}, overlaps, {}});
  });
}

}  // namespace
}  // namespace cvops

// The plans of the ops that test points against 3-D boxes.
#include "common/points/checks.h"

namespace cvops {
namespace {

void check_scenes(const Plan& plan, const Tensor& points, const Tensor& boxes) {
  plan.require_shape("points", points, {kAnySize, kAnySize, 3});
  require_int32_rows(plan, "points", points.sizes[1]);
  plan.require_shape("boxes", boxes, {points.sizes[0], kAnySize, 7});
}

// Returns points (..., N, 3) as (..., 3, N). The CPU's SIMD loads need that layout to be
// contiguous, and the CUDA kernels take any strides.
Tensor as_columns(const Plan& plan, const Tensor& points, Dtype dtype) {
  const Sizes axes = points.dims == 2 ? Sizes{1, 0} : Sizes{0, 2, 1};
  if (!plan.is_cuda()) return plan.dense(permuted(points, axes), dtype);
  return permuted(points.dtype == dtype ? points : plan.dense(points, dtype), axes);
}

CVOPS_OP(points_in_boxes, (membership), const Plan& plan, Arg<kFloat, 3> points,
         Arg<kFloat, 3> boxes, bool every_box) {
  check_scenes(plan, points, boxes);
  const Tensor result = plan.output(
      0, Dtype::int32, Sizes::of(points, 0, 2) + (every_box ? Sizes{boxes.sizes[1]} : Sizes{}));
  if (result.numel() == 0) return;
  const Dtype dtype = common_dtype({points, boxes});
  plan.launch("points_in_boxes", {plan.dense(points, dtype), plan.dense(boxes, dtype), result});
}

CVOPS_OP(points_of_boxes, (indices), const Plan& plan, Arg<kFloat, 3> points, Arg<kFloat, 3> boxes,
         int64_t num_sampled_points) {
  check_scenes(plan, points, boxes);
  plan.require_range("num_sampled_points", num_sampled_points, 1, kMaxCount);
  const Tensor result =
      plan.output(0, Dtype::int64, Sizes::of(boxes, 0, 2) + Sizes{num_sampled_points});
  if (result.numel() == 0) return;
  const Dtype dtype = common_dtype({points, boxes});
  plan.launch("points_of_boxes",
              {as_columns(plan, points, dtype), plan.dense(boxes, dtype), result});
}

// Lists the (point, cell) pairs in two passes: one counts them, and one writes them.
CVOPS_OP(points_of_box_cells, (points, cells, counts), const Plan& plan, Arg<kFloat, 2> pts,
         Arg<kFloat, 2> rois, IntList<3> out_size, int64_t max_pts_per_voxel) {
  constexpr int64_t kMaxSide = 1 << 14;
  plan.require_shape("pts", pts, {kAnySize, 3});
  require_int32_rows(plan, "pts", pts.sizes[0]);
  plan.require_shape("rois", rois, {kAnySize, 7});
  plan.require_range("out_size", out_size, 1, kMaxSide);
  plan.require_range("max_pts_per_voxel", max_pts_per_voxel, 1, kMaxCount + 1);
  const Dtype dtype = common_dtype({pts, rois});
  const Tensor xyz = as_columns(plan, pts, dtype), boxes = plan.dense(rois, dtype);
  const Sizes grids{rois.sizes[0], out_size[0], out_size[1], out_size[2]};
  const Tensor counts = reshaped(plan.output(2, Dtype::int32, {grids.product()}), grids);
  const Tensor ends = plan.scratch(Dtype::int64, {rois.sizes[0]});
  const auto run_pass = [&](const Tensor& points, const Tensor& cells) {
    // A cell keeps one point fewer, as in mmcv, whose first slot holds the count.
    return plan.launch("points_of_box_cells", {xyz, boxes, counts, ends, points, cells},
                       {{"max_points", max_pts_per_voxel - 1}})[0];
  };
  const int64_t pairs = run_pass({}, {});
  const Tensor points = plan.output(0, Dtype::int64, {pairs});
  run_pass(points, plan.output(1, Dtype::int64, {pairs}));
}

}  // namespace
}  // namespace cvops

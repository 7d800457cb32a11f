// The plans of bird's-eye pooling and of its gradients. README.md describes the kernels.
#include "common/bev/points.h"
#include "common/core/plan_parts.h"

namespace cvops::bev {
namespace {

int64_t rows_of(const Tensor& features) {
  return Sizes::of(features, 0, features.dims - 1).product();
}

// Takes a contiguous tensor (..., C).
Tensor as_rows(const Tensor& features) {
  return reshaped(features, {rows_of(features), features.sizes[features.dims - 1]});
}

Tensor as_scores(const Plan& plan, const Tensor& depth, const Tensor& features) {
  return reshaped(plan.dense(depth, working_dtype(features.dtype)), {depth.numel()});
}

// A dropped point is never read, so padding may have any indices.
void check_kept_points(const Plan& plan, const char* name, const Tensor& indices, int64_t count,
                       const Tensor& cell_indices, int64_t num_cells) {
  if (are_within(indices, 0, count - 1)) return;
  const Indices entries(indices), cells(cell_indices);
  for (int64_t point = 0, end = indices.sizes[0]; point < end; ++point) {
    if (!is_below(entries[point], count) && is_below(cells[point], num_cells))
      plan.require_range(name, entries[point], 0, count - 1);
  }
}

CVOPS_OP(bev_pool, (output), const Plan& plan, Arg<kFloat, 2, 3, 4, 5, 6, 7, 8> features,
         Arg<kFloat, 1, 2, 3, 4, 5, 6, 7, 8> depth, Arg<kInteger, 1> feature_indices,
         Arg<kInteger, 1> depth_indices, Arg<kInteger, 1> cell_indices, int64_t num_cells) {
  constexpr int64_t kMaxCells = 1 << 28;
  const auto require_countable = [&](const char* name, int64_t count, const char* items) {
    plan.require(count < INT32_MAX, {name, " has ", count, items, "; expected under 2^31 - 1"});
  };
  const int64_t points = feature_indices.sizes[0];
  plan.require_shape("depth_indices", depth_indices, {points});
  plan.require_shape("cell_indices", cell_indices, {points});
  plan.require_range("num_cells", num_cells, 0, kMaxCells);
  require_countable("features", rows_of(features), " rows");
  require_countable("depth", depth.numel(), " scores");
  require_countable("feature_indices", points, " points");
  const Tensor pixels = plan.as_indices(feature_indices), scores = plan.as_indices(depth_indices),
               cells = plan.as_indices(cell_indices);
  if (!plan.is_cuda()) {
    check_kept_points(plan, "feature_indices", pixels, rows_of(features), cells, num_cells);
    check_kept_points(plan, "depth_indices", scores, depth.numel(), cells, num_cells);
  }
  const Tensor rows = as_rows(plan.as_portable(features));
  write_output(plan, 0, features.dtype, {num_cells, rows.sizes[1]}, rows.dtype,
               [&](const Tensor& output) {
    plan.launch(
        "bev_pool_sums", {rows, as_scores(plan, depth, rows), pixels, scores, cells, output},
        {{"transposed", false}, {"fixed_order", plan.is_cuda() && plan.is_deterministic()}});
  });
}

// Each gradient reads only the other factor's values.
CVOPS_PRIVATE_OP(bev_pool_backward, (grad_features, grad_depth), const Plan& plan,
                 Arg<kFloat, 2> grad, Arg<kSame> features, Arg<kFloat> depth,
                 Arg<kInteger, 1> feature_indices, Arg<kInteger, 1> depth_indices,
                 Arg<kInteger, 1> cell_indices, bool needs_features, bool needs_depth) {
  const Tensor upstream = plan.as_portable(grad), pixels = plan.as_indices(feature_indices),
               scores = plan.as_indices(depth_indices), cells = plan.as_indices(cell_indices);
  if (needs_features) {
    const ScratchScope scope(plan);
    plan.launch("bev_pool_sums",
                {upstream, as_scores(plan, depth, grad), pixels, scores, cells,
                 as_rows(plan.output(0, upstream.dtype, Sizes::of(features)))},
                {{"transposed", true}, {"fixed_order", true}});
  }
  if (!needs_depth) return;
  const Tensor dots = plan.scratch(working_dtype(grad.dtype), {cells.sizes[0], 1});
  {
    const ScratchScope scope(plan);
    plan.launch("bev_pool_dots",
                {as_rows(plan.as_portable(features)), upstream, pixels, cells, dots});
  }
  // Depth indices may repeat, so the products are summed.
  const Tensor sums = reshaped(plan.output(1, dots.dtype, Sizes::of(depth)), {depth.numel(), 1});
  plan.launch("reduce_rows", {dots, scores, {}, sums},
              {{"kind", "sum"},
               {"deterministic", plan.is_cuda() && plan.is_deterministic()},
               {"wide", false}});
}

}  // namespace
}  // namespace cvops::bev

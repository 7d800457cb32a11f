// The plans that find each point's cell, the voxels of a cloud, and the distinct cells of a list.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "common/points/checks.h"

namespace cvops {
namespace {

// Checks the points and the grid, and returns the grid as the kernels' options.
Options checked_grid(const Plan& plan, const Tensor& points, const FloatList<3>& voxel_size,
                     const FloatList<6>& coors_range) {
  constexpr double kMaxCells = 1 << 30;  // along an axis
  plan.require(points.sizes[1] >= 3,
               {"points has shape ", points, "; expected at least 3 columns"});
  for (const double size : voxel_size.items) {
    plan.require(size >= FLT_MIN && size <= FLT_MAX,
                 {"voxel_size has ", size, "; expected 3 positive numbers"});
  }
  for (const double limit : coors_range.items) {
    plan.require(std::fabs(limit) <= FLT_MAX / 2,
                 {"coors_range has ", limit, "; expected 6 finite numbers"});
  }
  for (int axis = 0; axis < 3; ++axis) {
    const double low = coors_range[axis], high = coors_range[axis + 3];
    const double cells = (high - low) / voxel_size[axis];
    plan.require(cells > 0 && cells <= kMaxCells,
                 {"coors_range runs from ", low, " to ", high,
                  "; expected it to rise by at most 2^30 times voxel_size=", voxel_size[axis]});
  }
  return {{"size", voxel_size}, {"range", coors_range}};
}

void find_cells(const Plan& plan, const Tensor& points, const Options& grid, const Tensor& cells) {
  const ScratchScope scope(plan);
  const Dtype dtype = working_dtype(points.dtype);
  const bool is_readable = points.dtype == dtype && points.strides[1] == 1;
  plan.launch("voxel_cells",
              {is_readable ? points : plan.dense(points.narrow(1, 0, 3), dtype), cells}, grid);
}

CVOPS_OP(voxel_cells, (cells), const Plan& plan, Arg<kFloat, 2> points, FloatList<3> voxel_size,
         FloatList<6> coors_range) {
  const Options grid = checked_grid(plan, points, voxel_size, coors_range);
  find_cells(plan, points, grid, plan.output(0, Dtype::int32, {points.sizes[0], 3}));
}

// The outputs of fill_voxels.
struct Voxels {
  Tensor slots, cells, counts;

  Voxels(const Plan& plan, int64_t count, int64_t max_points)
      : slots(plan.output(0, Dtype::int32, {count, max_points})),
        cells(plan.output(1, Dtype::int32, {count, 3})),
        counts(plan.output(2, Dtype::int32, {count})) {}
};

CVOPS_OP(fill_voxels, (slots, cells, counts), const Plan& plan, Arg<kFloat, 2> points,
         FloatList<3> voxel_size, FloatList<6> coors_range, int64_t max_points,
         int64_t max_voxels) {
  const Options grid = checked_grid(plan, points, voxel_size, coors_range);
  const int64_t size = points.sizes[0];
  require_int32_rows(plan, "points", size);
  plan.require_range("max_points", max_points, 0, kMaxCount);
  plan.require_range("max_voxels", max_voxels, 0, INT64_MAX);
  const Tensor cells = plan.scratch(Dtype::int32, {size, 3});
  find_cells(plan, points, grid, cells);
  if (plan.is_cuda()) {
    const Tensor state = plan.scratch(Dtype::int32, {3, size});
    const int64_t occupied = plan.launch("sort_by_cell", {cells, state}, grid)[0];
    const Voxels voxels(plan, std::min(occupied, max_voxels), max_points);
    plan.launch("fill_slots", {cells, state, voxels.slots, voxels.cells, voxels.counts});
  } else {
    const Tensor voxel_of_point = plan.scratch(Dtype::int32, {size});
    const Tensor cell_of_voxel = plan.scratch(Dtype::int32, {std::min(size, max_voxels), 3});
    const int64_t count = plan.launch("open_voxels", {cells, voxel_of_point, cell_of_voxel})[0];
    const Voxels voxels(plan, count, max_points);
    plan.launch("fill_slots", {voxel_of_point, voxels.slots, voxels.counts});
    plan.copy(cell_of_voxel.narrow(0, 0, count), voxels.cells);
  }
}

CVOPS_OP(distinct_cells, (cells, groups, counts), const Plan& plan, Arg<kInteger, 2> coors) {
  const int64_t size = coors.sizes[0];
  require_int32_rows(plan, "coors", size);
  const Tensor groups = plan.output(1, Dtype::int32, {size});
  const Tensor lists = plan.scratch(Dtype::int32, {2, size});
  const Tensor first_rows = selected(lists, 0, 0), counts = selected(lists, 0, 1);
  const Tensor rows = plan.is_cuda() ? plan.as_indices(coors) : plan.dense(coors, Dtype::int64);
  const int64_t count =
      size ? plan.launch("distinct_rows", {rows, groups, first_rows, counts})[0] : 0;
  plan.launch("gather_rows",
              {rows.dtype == coors.dtype ? rows : plan.dense(coors), first_rows.narrow(0, 0, count),
               plan.output(0, coors.dtype, {count, coors.sizes[1]})});
  plan.copy(counts.narrow(0, 0, count), plan.output(2, Dtype::int32, {count}));
}

}  // namespace
}  // namespace cvops

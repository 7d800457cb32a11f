// Voxelization on CUDA, by a stable sort of the points by cell. Consecutive points with equal cells
// then form a voxel, already in the order of its slots. Each voxel's first point is flagged, and a
// scan of the flags in the points' original order numbers the voxels as the CPU does. The result is
// deterministic, and each step has a thread for each point or slot.
#include "common/voxels/grid.h"
#include "cuda/core/sorted_rows.cuh"

namespace cvops::cuda {
namespace {

template <typename A>
void find_cells(const Context& context, const Tensor& points, int* cells, VoxelGrid<A> grid) {
  for_each(context, points.sizes[0],
           [=, rows = points.data<const A>(), stride = points.strides[0]] __device__(int64_t i) {
    int coords[3];
    for (int axis = 0; axis < 3; ++axis) coords[axis] = grid.cell(rows[i * stride + axis], axis);
    // This is -1 if any coordinate is negative, and otherwise 0.
    const int outside = (coords[0] | coords[1] | coords[2]) >> 31;
    for (int axis = 0; axis < 3; ++axis) cells[3 * i + 2 - axis] = coords[axis] | outside;
  });
}

// Writes to `cells` (N, 3) each point's cell as (z, y, x), or -1 in all three if it is outside.
// `points` (N, 3 or more) needs a stride of 1 along its columns.
CVOPS_KERNEL(voxel_cells, const Context& context, Arg<kFloat32Or64, 2> points, Arg<kInt32, 2> cells,
             VoxelGridOptions options) {
  dispatch_working_type(points.dtype, [&](auto number) {
    find_cells(context, points, cells.data<int>(), VoxelGrid<decltype(number)>(options));
  });
}

// Sorts the contiguous `cells` (N, 3), and synchronises to return the number of occupied `voxels`.
// It leaves three rows in `state` (3, N) for fill_slots:
// - the points' indices, sorted by cell;
// - for each point, how many voxels have their first point at or before it;
// - for each voxel's first point, its position in the sorted order, and -1 for other points.
CVOPS_KERNEL(sort_by_cell, const Context& context, Arg<kInt32, 2> cells, Arg<kInt32, 2> state,
             VoxelGridOptions options, int64_t& voxels) {
  const IntegerRows rows(cells);
  if (rows.count == 0) return;
  std::vector<ValueRange> spans;
  for (int axis = 2; axis >= 0; --axis) {
    // The points were float32 or float64, which may round the grid's size differently.
    const int64_t count = std::max<double>(VoxelGrid<float>(options).cells[axis],
                                           VoxelGrid<double>(options).cells[axis]);
    spans.push_back({0, std::max<int64_t>(count - 1, 0)});
  }
  const int* sorted = lexicographic_order(context, rows, spans);
  int *order = state.data<int>(), *voxels_so_far = order + rows.count,
      *sorted_positions = voxels_so_far + rows.count;
  for_each(context, rows.count, [=] __device__(int64_t position) {
    const int point = order[position] = sorted[position];
    const bool is_first =
        rows.at(point, 0) >= 0 && (position == 0 || !rows.are_equal(point, sorted[position - 1]));
    voxels_so_far[point] = is_first, sorted_positions[point] = is_first ? position : -1;
  });
  inclusive_scan(context, voxels_so_far, rows.count);
  int count;
  copy_to_host(context, &count, voxels_so_far + rows.count - 1, sizeof(count));
  voxels = count;
}

// Fills the first V voxels from sort_by_cell's `state`. `slots` (V, max points) gets their points,
// padded with -1, `voxel_cells` (V, 3) their cells, and `counts` (V) the number of filled slots.
// All are contiguous.
CVOPS_KERNEL(fill_slots, const Context& context, Arg<kInt32, 2> cells, Arg<kInt32, 2> state,
             Arg<kInt32, 2> slots, Arg<kInt32, 2> voxel_cells, Arg<kInt32, 1> counts) {
  const IntegerRows rows(cells);
  const int64_t voxels = slots.sizes[0], width = slots.sizes[1];
  const int *order = state.data<int>(), *voxels_so_far = order + rows.count,
            *sorted_positions = voxels_so_far + rows.count;
  Tensor scratch = Tensor::dense(Dtype::int32, {voxels});
  context.allocate({&scratch});
  int *starts = scratch.data<int>(), *filled = counts.data<int>();
  // Each voxel's first point records the voxel's cell, and where it starts in the sorted order.
  for_each(context, rows.count, [=, cell_data = voxel_cells.data<int>()] __device__(int64_t point) {
    const int64_t start = sorted_positions[point], voxel = voxels_so_far[point] - 1;
    if (start < 0 || voxel >= voxels) return;
    starts[voxel] = start, filled[voxel] = 0;
    for (int c = 0; c < 3; ++c) cell_data[3 * voxel + c] = rows.at(point, c);
  });
  // A thread fills one slot. That of the last filled slot also writes the voxel's count.
  for_each(context, voxels, width,
           [=, slot_data = slots.data<int>()] __device__(int64_t voxel, int64_t slot) {
    const int64_t start = starts[voxel];
    const auto is_filled = [&](int64_t i) {
      return i < width && start + i < rows.count && rows.are_equal(order[start], order[start + i]);
    };
    const bool has_point = is_filled(slot);
    slot_data[voxel * width + slot] = has_point ? order[start + slot] : -1;
    if (has_point && !is_filled(slot + 1)) filled[voxel] = slot + 1;
  });
}

}  // namespace
}  // namespace cvops::cuda

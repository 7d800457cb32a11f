// Finds the distinct rows of an integer matrix on CUDA, like torch.unique(dim=0). It radix-sorts
// the rows by only the bits that their values need. A thread for each sorted row then flags whether
// it starts a group, and a scan of the flags numbers the groups.
#include "common/voxels/marks.h"
#include "cuda/core/copy.h"
#include "cuda/core/sorted_rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

// Returns each column's range of values, widened to include 0, and synchronises to do so. The lower
// limit ignores -1, which marks a dropped row. A warp reduces 256 rows of one column.
std::vector<ValueRange> column_spans(const Context& context, IntegerRows rows) {
  constexpr int kRowsPerWarp = 8 * kWarpSize;
  Tensor scratch = Tensor::dense(Dtype::int64, {rows.columns, 2});
  context.allocate({&scratch});
  fill_with_zeros(context, scratch);
  auto* limits = scratch.data<long long>();
  for_each(context, rows.columns, ceil_div(rows.count, kRowsPerWarp) * kWarpSize,
           [=] __device__(int64_t column, int64_t thread) {
    const int64_t first = thread / kWarpSize * kRowsPerWarp + thread % kWarpSize;
    int64_t least = 0, greatest = 0;
    for (int i = 0; i < kRowsPerWarp; i += kWarpSize) {
      const int64_t value = rows.at(min(first + i, rows.count - 1), column);
      least = min(least, value), greatest = max(greatest, value);
    }
    greatest = warp_reduce_max(greatest);
    if (lane_id() == 0) atomicMax(limits + 2 * column + 1, greatest);
    if (least < -1) atomicMin(limits + 2 * column, least);
  });
  std::vector<ValueRange> spans(rows.columns);
  copy_to_host(context, spans.data(), limits, scratch.bytes());
  return spans;
}

void check_marks(const Context& context, const Tensor& coors) {
  const IntegerRows rows(coors);
  Tensor scratch = Tensor::dense(Dtype::int32, {1});
  context.allocate({&scratch});
  fill_bytes(context, scratch, 0xff);
  for_each(context, rows.count, [=, first = scratch.data<unsigned>()] __device__(int64_t row) {
    if (is_ambiguous(rows.entries, row, rows.columns)) atomicMin(first, unsigned(row));
  });
  int row;
  copy_to_host(context, &row, scratch.address, sizeof(row));
  if (row < 0) return;
  std::vector<int64_t> memory(rows.columns);
  const Tensor cell = Tensor::dense(coors.dtype, {rows.columns}, memory.data());
  copy_to_host(context, cell.address, coors.narrow(0, row, 1).address, cell.bytes());
  reject_ambiguous(cell, row);
}

// `coors` is (N, D) and contiguous, and the other tensors are (N). `group_of_row` gets each row's
// rank among the distinct rows, or -1 if the row contains -1. The first `distinct` entries of
// `first_rows` and `counts` get each group's first row and size. It rejects ambiguous marks.
CVOPS_KERNEL(distinct_rows, const Context& context, Arg<kIndex, 2> coors,
             Arg<kInt32, 1> group_of_row, Arg<kInt32, 1> first_rows, Arg<kInt32, 1> counts,
             int64_t& distinct) {
  const IntegerRows rows(coors);
  if (rows.count == 0) return;
  const std::vector<ValueRange> spans = column_spans(context, rows);
  if (std::any_of(spans.begin(), spans.end(), [](ValueRange s) { return s.least; }))
    check_marks(context, coors);
  const int* order = lexicographic_order(context, rows, spans);
  Tensor scratch = Tensor::dense(Dtype::int32, {2, rows.count + 1});
  context.allocate({&scratch});
  int *groups_so_far = scratch.data<int>(), *starts = groups_so_far + scratch.strides[0];
  for_each(context, rows.count, [=] __device__(int64_t position) {
    const int row = order[position];
    groups_so_far[position] =
        !rows.is_dropped(row) && (position == 0 || !rows.are_equal(row, order[position - 1]));
  });
  inclusive_scan(context, groups_so_far, rows.count);
  for_each(context, rows.count,
           [=, groups = group_of_row.data<int>(),
            firsts = first_rows.data<int>()] __device__(int64_t position) {
    const int row = order[position],
              group = rows.is_dropped(row) ? -1 : groups_so_far[position] - 1;
    groups[row] = group;
    if (group < 0) return;
    if (position == 0 || groups_so_far[position - 1] == group)
      firsts[group] = row, starts[group] = position;
    if (position + 1 == rows.count || rows.is_dropped(order[position + 1]))
      starts[group + 1] = position + 1;
  });
  for_each(context, rows.count, [=, lengths = counts.data<int>()] __device__(int64_t group) {
    if (group < groups_so_far[rows.count - 1]) lengths[group] = starts[group + 1] - starts[group];
  });
  int count;
  copy_to_host(context, &count, groups_so_far + rows.count - 1, sizeof(count));
  distinct = count;
}

}  // namespace
}  // namespace cvops::cuda

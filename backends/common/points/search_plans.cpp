// The plans of the ops that choose points: farthest point sampling, and the searches for
// neighbours.
#include <algorithm>

#include "common/points/checks.h"

namespace cvops {
namespace {

void require_positive(const Plan& plan, const char* name, double radius) {
  plan.require(radius > 0, {name, " is ", radius, "; expected a positive number"});
}

// ---- Batches of clouds of one size

CVOPS_OP(furthest_point_sample, (indices), const Plan& plan, Arg<kFloat, 3> points_xyz,
         int64_t num_points) {
  require_int32_rows(plan, "points_xyz", points_xyz.sizes[1]);
  plan.require_range("num_points", num_points, 0, kMaxCount);
  const Tensor samples = plan.output(0, Dtype::int32, {points_xyz.sizes[0], num_points});
  if (samples.numel() == 0) return;
  plan.launch("furthest_point_sample",
              {plan.dense(points_xyz, working_dtype(points_xyz.dtype)), samples});
}

CVOPS_OP(furthest_point_sample_with_dist, (indices), const Plan& plan, Arg<kFloat, 3> points_dist,
         int64_t num_points) {
  const int64_t batch = points_dist.sizes[0], count = points_dist.sizes[1];
  plan.require_shape("points_dist", points_dist, {batch, count, count});
  plan.require_range("num_points", num_points, 0, kMaxCount);
  const Tensor samples = plan.output(0, Dtype::int32, {batch, num_points});
  if (samples.numel()) plan.launch("sample_by_distances", {plan.dense(points_dist), samples});
}

CVOPS_OP(knn, (indices, squared_distances), const Plan& plan, Arg<kFloat, 3> points,
         Arg<kFloat, 3> queries, int64_t k) {
  require_int32_rows(plan, "points", points.sizes[1]);
  plan.require_shape("queries", queries, {points.sizes[0], kAnySize, points.sizes[2]});
  plan.require_range("k", k, 1, kMaxCount);
  const Dtype dtype = common_dtype({points, queries});
  const Sizes shape{queries.sizes[0], queries.sizes[1], k};
  const Tensor indices = plan.output(0, Dtype::int32, shape);
  const Tensor distances = plan.output(1, dtype, shape);
  if (indices.numel() == 0) return;
  plan.launch("nearest_points",
              {plan.dense(points, dtype), plan.dense(queries, dtype), indices, distances});
}

// Returns the sizes of stacked clouds as int64. On the CPU they must add up to `total`.
Tensor checked_counts(const Plan& plan, const char* name, const Tensor& given, int64_t total) {
  const Tensor counts = plan.dense(given, Dtype::int64);
  if (!counts || plan.is_cuda()) return counts;
  int64_t left = total;
  for (int64_t i = 0; i < counts.sizes[0]; ++i) {
    const int64_t count = counts.data<int64_t>()[i];
    plan.require(count >= 0 && count <= left,
                 {name, " has ", count, " at ", i, "; expected counts that add up to ", total});
    left -= count;
  }
  plan.require(left == 0, {name, " adds up to ", total - left, "; expected ", total});
  return counts;
}

CVOPS_OP(ball_query, (indices), const Plan& plan, Arg<kFloat, 2, 3> xyz,
         Arg<kFloat, 2, 3> center_xyz, OptionalArg<kInteger, 1> xyz_batch_cnt,
         OptionalArg<kInteger, 1> center_xyz_batch_cnt, double min_radius, double max_radius,
         int64_t sample_num) {
  plan.require(bool(xyz_batch_cnt) == bool(center_xyz_batch_cnt),
               {xyz_batch_cnt ? "center_xyz_batch_cnt" : "xyz_batch_cnt",
                " is absent; expected both tensors of counts, or neither"});
  plan.require_shape("center_xyz_batch_cnt", center_xyz_batch_cnt, Sizes::of(xyz_batch_cnt));
  const Sizes shape =
      (xyz_batch_cnt ? Sizes{} : Sizes{xyz.sizes[0]}) + Sizes{kAnySize, xyz.sizes[xyz.dims - 1]};
  plan.require_shape("xyz", xyz, shape);
  plan.require_shape("center_xyz", center_xyz, shape);
  require_int32_rows(plan, "xyz", xyz.sizes[xyz.dims - 2]);
  plan.require(min_radius < max_radius,
               {"min_radius is ", min_radius, "; expected less than max_radius=", max_radius});
  require_positive(plan, "max_radius", max_radius);
  plan.require_range("sample_num", sample_num, 1, kMaxCount);
  const Tensor point_counts = checked_counts(plan, "xyz_batch_cnt", xyz_batch_cnt, xyz.sizes[0]);
  const Tensor centre_counts =
      checked_counts(plan, "center_xyz_batch_cnt", center_xyz_batch_cnt, center_xyz.sizes[0]);
  const Tensor hits =
      plan.output(0, Dtype::int32, Sizes::of(center_xyz, 0, xyz.dims - 1) + Sizes{sample_num});
  if (hits.numel() == 0) return;
  const Dtype dtype = common_dtype({xyz, center_xyz});
  plan.launch(
      "ball_query",
      {plan.dense(xyz, dtype), plan.dense(center_xyz, dtype), point_counts, centre_counts, hits},
      {{"inner", std::max(min_radius, 0.0)}, {"outer", max_radius}});
}

// ---- Ragged batches

// Returns the offsets as the kernels take them. On the CPU they must rise from 0 to `total`.
Tensor checked_offsets(const Plan& plan, const char* name, const Tensor& given, int64_t total) {
  const int64_t length = given.sizes[0];
  plan.require(length > 0, {name, " is empty; expected B + 1 entries, of which the first is 0"});
  const Tensor offsets = plan.as_indices(given);
  if (plan.is_cuda()) return offsets;
  const int64_t first = Indices(offsets)[0], last = Indices(offsets)[length - 1];
  plan.require(first == 0 && last == total,
               {name, " runs from ", first, " to ", last, "; expected 0 to ", total});
  require_rising(plan, name, offsets);
  return offsets;
}

// The operands of a search, ready for the kernels. The queries default to the points.
struct RaggedSearch {
  Tensor points, offsets, queries, query_offsets;
};

RaggedSearch checked_search(const Plan& plan, const Tensor& points, const Tensor& offsets,
                            const Tensor& queries, const Tensor& query_offsets) {
  require_int32_rows(plan, "points", points.sizes[0]);
  plan.require(bool(queries) == bool(query_offsets),
               {queries ? "query_offsets" : "queries",
                " is absent; expected both queries and query_offsets, or neither"});
  plan.require_shape("queries", queries, {kAnySize, points.sizes[1]});
  const Tensor bounds = checked_offsets(plan, "offsets", offsets, points.sizes[0]);
  plan.require_shape("query_offsets", query_offsets, Sizes::of(offsets));
  const Tensor rows = plan.dense(points, common_dtype({points, queries}));
  if (!queries) return {rows, bounds, rows, bounds};
  return {rows, bounds, plan.dense(queries, rows.dtype),
          checked_offsets(plan, "query_offsets", query_offsets, queries.sizes[0])};
}

CVOPS_OP(ragged_knn, (indices, squared_distances), const Plan& plan, Arg<kFloat, 2> points,
         Arg<kInteger, 1> offsets, int64_t k, OptionalArg<kFloat, 2> queries,
         OptionalArg<kInteger, 1> query_offsets) {
  plan.require_range("k", k, 1, kMaxCount);
  const RaggedSearch search = checked_search(plan, points, offsets, queries, query_offsets);
  const Sizes shape{search.queries.sizes[0], k};
  plan.launch("ragged_knn",
              {search.points, search.offsets, search.queries, search.query_offsets,
               plan.output(0, Dtype::int32, shape), plan.output(1, search.points.dtype, shape)});
}

CVOPS_OP(ragged_ball_query, (indices), const Plan& plan, Arg<kFloat, 2> points,
         Arg<kInteger, 1> offsets, double radius, int64_t max_neighbours,
         OptionalArg<kFloat, 2> queries, OptionalArg<kInteger, 1> query_offsets) {
  require_positive(plan, "radius", radius);
  plan.require_range("max_neighbours", max_neighbours, 1, kMaxCount);
  const RaggedSearch search = checked_search(plan, points, offsets, queries, query_offsets);
  plan.launch("ragged_ball_query",
              {search.points, search.offsets, search.queries, search.query_offsets,
               plan.output(0, Dtype::int32, {search.queries.sizes[0], max_neighbours})},
              {{"radius", radius}});
}

CVOPS_OP(ragged_furthest_point_sample, (indices), const Plan& plan, Arg<kFloat, 2> points,
         Arg<kInteger, 1> offsets, Arg<kInteger, 1> sample_offsets, int64_t num_samples,
         bool lowest_index_wins) {
  require_int32_rows(plan, "points", points.sizes[0]);
  plan.require_range("num_samples", num_samples, 0, kMaxCount);
  const Tensor bounds = checked_offsets(plan, "offsets", offsets, points.sizes[0]);
  plan.require_shape("sample_offsets", sample_offsets, Sizes::of(offsets));
  plan.launch("ragged_sample",
              {plan.dense(points, working_dtype(points.dtype)), bounds,
               checked_offsets(plan, "sample_offsets", sample_offsets, num_samples),
               plan.output(0, Dtype::int32, {num_samples})},
              {{"lowest_index_wins", lowest_index_wins}});
}

// ---- Queries of regions

CVOPS_OP(voxel_query, (indices), const Plan& plan, Arg<kFloat, 2> points, Arg<kInteger, 4> table,
         Arg<kFloat, 2> queries, Arg<kInteger, 2> cells, double radius, IntList<3> max_range,
         int64_t max_neighbours) {
  constexpr int64_t kMaxRange = 1 << 9;  // A query then visits fewer than 2^31 cells.
  const int64_t count = queries.sizes[0];
  plan.require_shape("points", points, {kAnySize, 3});
  require_int32_rows(plan, "points", points.sizes[0]);
  plan.require_shape("queries", queries, {count, 3});
  plan.require_shape("cells", cells, {count, 4});
  require_positive(plan, "radius", radius);
  plan.require_range("max_range", max_range, 0, kMaxRange);
  plan.require_range("max_neighbours", max_neighbours, 1, kMaxCount);
  if (!plan.is_cuda()) {
    plan.require_values("the first column of cells", plan.as_indices(selected(cells, 1, 0)), 0,
                        table.sizes[0] - 1);
  }
  const Tensor rows = checked_int32(plan, "table", table, INT64_MIN, points.sizes[0] - 1);
  const Tensor hits = plan.output(0, Dtype::int32, {count, max_neighbours});
  if (count == 0) return;
  const Dtype dtype = common_dtype({points, queries});
  plan.launch(
      "voxel_query",
      {plan.dense(points, dtype), rows, plan.dense(queries, dtype), plan.as_indices(cells), hits},
      {{"radius", radius}, {"max_range", max_range}});
}

CVOPS_OP(cylinder_query, (indices), const Plan& plan, Arg<kFloat, 3> points, Arg<kFloat, 3> centres,
         Arg<kFloat, 4> rotations, double radius, double min_height, double max_height,
         int64_t max_neighbours) {
  const int64_t batch = points.sizes[0], count = centres.sizes[1];
  plan.require_shape("points", points, {batch, kAnySize, 3});
  require_int32_rows(plan, "points", points.sizes[1]);
  plan.require_shape("centres", centres, {batch, count, 3});
  plan.require_shape("rotations", rotations, {batch, count, 3, 3});
  require_positive(plan, "radius", radius);
  plan.require(min_height < max_height,
               {"min_height is ", min_height, "; expected less than max_height=", max_height});
  plan.require_range("max_neighbours", max_neighbours, 1, kMaxCount);
  const Tensor hits = plan.output(0, Dtype::int32, {batch, count, max_neighbours});
  if (hits.numel() == 0) return;
  const Dtype dtype = common_dtype({points, centres, rotations});
  plan.launch("cylinder_query",
              {plan.dense(permuted(points, {0, 2, 1}), dtype), plan.dense(centres, dtype),
               plan.dense(rotations, dtype), hits},
              {{"radius", radius}, {"min_height", min_height}, {"max_height", max_height}});
}

}  // namespace
}  // namespace cvops

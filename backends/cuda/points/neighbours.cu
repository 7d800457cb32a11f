// The entry points of k nearest neighbours and ball query on CUDA. The two share their kernels, and
// differ only in how they rank a point (see warp_top_k.cuh). This file chooses the kernel.
#include "cuda/points/offsets.cuh"
#include "cuda/points/search_1nn.cuh"
#include "cuda/points/search_brute_force.cuh"
#include "cuda/points/search_bvh.cuh"
#include "cuda/points/search_scan.cuh"

namespace cvops::cuda {
namespace {

// Up to this many points, sorting a cloud takes longer than searching it by brute force.
constexpr int kMinPointsForBvh = 128;

template <typename A>
void search_in(const Context& context, const Tensor& points, const Search<A>& search) {
  if (search.query_clouds.rows == 0) return;
  if constexpr (std::is_same_v<A, float>) {
    if (search_1nn::search_in(context, points.data<const A>(), search)) return;
    if (search_scan::search_in(context, points.data<const A>(), search)) return;
  }
  const bool is_large = search.clouds.max_points > kMinPointsForBvh;
  (is_large && search.num_dims <= 3
       ? bvh::search_in<A>
       : brute_force::search_in<A>)(context, points.data<const A>(), search);
}

// Without `point_ends` and `query_ends`, the clouds are a batch (B, N, C). Without `distances`, the
// search is a ball query.
void search(const Context& context, const Tensor& points, const Tensor& queries,
            const Tensor& point_ends, const Tensor& query_ends, const Tensor& indices,
            const Tensor& distances, double inner, double outer, bool is_ragged = false) {
  const auto search_part = [&](int64_t first, int64_t count) {
    const auto part = [&](const Tensor& x) { return point_ends ? x : x.narrow(0, first, count); };
    dispatch_working_type(points.dtype, [&](auto number) {
      using A = decltype(number);
      search_in(context, part(points),
                Search<A>{part(queries).template data<A>(), Clouds::of(part(points), point_ends),
                          Clouds::of(part(queries), query_ends), points.sizes[points.dims - 1],
                          int(indices.sizes[indices.dims - 1]), !distances, A(inner) * A(inner),
                          A(outer) * A(outer), part(indices).template data<int>(),
                          part(distances).template data<A>(), is_ragged});
    });
  };
  point_ends ? search_part(0, 0) : hilbert::for_each_int32_batch(points, search_part);
}

// For each of `queries` (B, M, C), finds the k nearest of `points` (B, N, C), and writes `indices`
// and squared `distances` (B, M, k) in ascending order. A missing neighbour has index 0 and an
// infinite distance. All are contiguous.
CVOPS_KERNEL(nearest_points, const Context& context, Arg<kFloat32Or64, 3> points,
             Arg<kSame, 3> queries, Arg<kInt32, 3> indices, Arg<kSame, 3> distances) {
  search(context, points, queries, {}, {}, indices, distances, 0, 0);
}

// Returns the inclusive scan of the stacked clouds' sizes, which one warp computes. Nothing has
// checked the sizes, so they are clamped and the sum saturates. A spare entry is allocated so that
// the pointer is not null even with no clouds.
Tensor cloud_ends(const Context& context, const Tensor& counts) {
  if (!counts) return {};
  const int64_t count = counts.sizes[0];
  Tensor ends = Tensor::dense(Dtype::int64, {count + 1});
  context.allocate({&ends});
  for_each(context, kWarpSize,
           [=, sizes = counts.data<int64_t>(), totals = ends.data<int64_t>()] __device__(int lane) {
    constexpr int64_t kSaturation = int64_t(1) << 40;
    int64_t before = 0;
    for (int64_t i = lane; i - lane < count; i += kWarpSize) {
      int64_t total = i < count ? min(max(sizes[i], int64_t(0)), kSaturation) : 0;
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int64_t earlier = shuffle(total, lane - step);
        if (lane >= step) total += earlier;
      }
      total = min(before + total, kSaturation), before = shuffle(total, kWarpSize - 1);
      if (i < count) totals[i] = total;
    }
  });
  return ends.narrow(0, 0, count);
}

// For each of `centres` (B, M, C), writes to `hits` (B, M, k) the first k of `points` (B, N, C)
// that are in range, padded with the first hit. An empty ball gets zeros. Stacked clouds have no B
// axis, but `point_counts` and `centre_counts` (B), and there an empty ball starts with -1. All are
// contiguous.
CVOPS_KERNEL(ball_query, const Context& context, Arg<kFloat32Or64, 2, 3> points,
             Arg<kSame, 2, 3> centres, OptionalArg<kInt64, 1> point_counts,
             OptionalArg<kInt64, 1> centre_counts, Arg<kInt32, 2, 3> hits, double inner,
             double outer) {
  search(context, points, centres, cloud_ends(context, point_counts),
         cloud_ends(context, centre_counts), hits, {}, inner, outer);
}

// For each of `queries` (M, C), finds the k nearest of `points` (N, C) in its own cloud, and writes
// their rows to `indices` and their squared `distances` (M, k), in ascending order. An empty slot
// has -1 and an infinite distance. The offsets are (B + 1). All are contiguous.
CVOPS_KERNEL(ragged_knn, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kSame, 2> queries, Arg<kIndex, 1> query_offsets,
             Arg<kInt32, 2> indices, Arg<kSame, 2> distances) {
  const auto [ends, query_ends] = ends_of(context, offsets, query_offsets);
  search(context, points, queries, ends, query_ends, indices, distances, 0, 0, true);
}

// For each of `queries` (M, C), writes to `hits` (M, k) the first k rows of `points` (N, C) that
// are in its own cloud and nearer than `radius`. Empty slots get -1. The offsets are (B + 1). All
// are contiguous.
CVOPS_KERNEL(ragged_ball_query, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kSame, 2> queries, Arg<kIndex, 1> query_offsets,
             Arg<kInt32, 2> hits, double radius) {
  const auto [ends, query_ends] = ends_of(context, offsets, query_offsets);
  search(context, points, queries, ends, query_ends, hits, {}, 0, radius, true);
}

}  // namespace
}  // namespace cvops::cuda

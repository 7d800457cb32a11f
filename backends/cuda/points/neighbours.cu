// knn and ball_query, which differ only in how they rank a point.
#include "cuda/points/search_1nn.cuh"
#include "cuda/points/search_brute_force.cuh"
#include "cuda/points/search_bvh.cuh"

namespace cvops::cuda {
namespace {

// Below this, sorting a cloud takes longer than comparing all of it.
constexpr int kMinPointsForBvh = 128;

template <typename A>
void search_in(const Context& context, const Tensor& points, const Search<A>& search) {
  if (search.query_clouds.rows == 0) return;
  if constexpr (std::is_same_v<A, float>) {
    if (search_1nn::search_in(context, points.data<const A>(), search)) return;
  }
  const bool is_large = search.clouds.max_points > kMinPointsForBvh;
  (is_large && search.num_dims <= 3
       ? bvh::search_in<A>
       : brute_force::search_in<A>)(context, points.data<const A>(), search);
}

// Without the two tensors of ends, the clouds are (B, N, C). Without squares, it is a ball.
void search(const Context& context, const Tensor& points, const Tensor& queries,
            const Tensor& point_ends, const Tensor& query_ends, const Tensor& indices,
            const Tensor& distances, double inner, double outer) {
  const auto search_part = [&](int64_t first, int64_t count) {
    const auto part = [&](const Tensor& x) { return point_ends ? x : x.narrow(0, first, count); };
    with_working_type(points.dtype, [&](auto number) {
      using A = decltype(number);
      search_in(context, part(points),
                Search<A>{part(queries).template data<A>(), Clouds::of(part(points), point_ends),
                          Clouds::of(part(queries), query_ends), points.sizes[points.dims - 1],
                          int(indices.sizes[indices.dims - 1]), !distances, A(inner) * A(inner),
                          A(outer) * A(outer), part(indices).template data<int>(),
                          part(distances).template data<A>()});
    });
  };
  point_ends ? search_part(0, 0) : hilbert::for_each_int32_batch(points, search_part);
}

CVOPS_KERNEL(nearest_points, const Context& context, Arg<kWideFloat, 3> points,
             Arg<kSame, 3> queries, Arg<kInt32, 3> indices, Arg<kSame, 3> distances) {
  search(context, points, queries, {}, {}, indices, distances, 0, 0);
}

// The running totals of counts that may be wrong, with a spare entry so that there is memory.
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

CVOPS_KERNEL(ball_query, const Context& context, Arg<kWideFloat, 2, 3> points,
             Arg<kSame, 2, 3> centres, OptionalArg<kInt64, 1> point_counts,
             OptionalArg<kInt64, 1> centre_counts, Arg<kInt32, 2, 3> hits, double inner,
             double outer) {
  search(context, points, centres, cloud_ends(context, point_counts),
         cloud_ends(context, centre_counts), hits, {}, inner, outer);
}

}  // namespace
}  // namespace cvops::cuda

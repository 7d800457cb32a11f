// Paired squared distances on the CPU. The threads divide the queries, which are independent.
#include "common/points/pairs.h"

#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// `queries` is (B, M, C), `points` (B, N, C) and `indices` (B, M), all contiguous. Without `grad`
// and `rows`, `results` (B, M) gets the squared distances. With `grad` (B, M), `results` (B, M, C)
// gets the queries' gradient, and `rows` (B * M) the row of each query's point.
CVOPS_KERNEL(paired_distances, const Context& context, Arg<kFloat32Or64, 3> queries,
             Arg<kSame, 3> points, Arg<kIndex, 2> indices, OptionalArg<kSame, 2> grad,
             Arg<kSame, 2, 3> results, OptionalArg<kInt64, 1> rows) {
  dispatch_working_type(queries.dtype, [&](auto number) {
    using A = decltype(number);
    const PointPairs<A> pairs(queries, points, indices);
    parallel_region(context, queries.sizes[0], pairs.queries_per_cloud, 8 * queries.numel(),
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t cloud, int64_t first, int64_t last) {
        const auto run = [&](int64_t num_dims) CVOPS_INLINE_LAMBDA {
          PointPairs<A> local = pairs;
          local.num_dims = num_dims;
          const int64_t start = cloud * local.queries_per_cloud;
          const A* upstream = grad.data<A>();
          A* target = results.data<A>();
          int64_t* point_rows = rows.data<int64_t>();
          for (int64_t i = start + first; i < start + last; ++i)
            upstream ? local.backward(i, cloud, upstream, target, point_rows)
                     : void(target[i] = local.distance_of(i, cloud));
        };
        pairs.num_dims == 3 ? run(3) : run(pairs.num_dims);  // A constant unrolls the loops.
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

// Paired squared distances on CUDA, with a thread for each query.
#include "common/points/pairs.h"
#include "cuda/core/each.cuh"

namespace cvops::cuda {
namespace {

template <typename A>
void compute_pairs(const Context& context, PointPairs<A> pairs, const A* grad, A* results,
                   int64_t* rows) {
  for_each(context, pairs.count, [=] __device__(int64_t i) {
    const int64_t cloud = i / pairs.queries_per_cloud;
    grad ? pairs.backward(i, cloud, grad, results, rows)
         : void(results[i] = pairs.distance_of(i, cloud));
  });
}

// `queries` is (B, M, C), `points` (B, N, C) and `indices` (B, M), all contiguous. Without `grad`
// and `rows`, `results` (B, M) gets the squared distances. With `grad` (B, M), `results` (B, M, C)
// gets the queries' gradient, and `rows` (B * M) the row of each query's point.
CVOPS_KERNEL(paired_distances, const Context& context, Arg<kFloat32Or64, 3> queries,
             Arg<kSame, 3> points, Arg<kIndex, 2> indices, OptionalArg<kSame, 2> grad,
             Arg<kSame, 2, 3> results, OptionalArg<kInt64, 1> rows) {
  dispatch_working_type(queries.dtype, [&](auto number) {
    using A = decltype(number);
    compute_pairs<A>(context, {queries, points, indices}, grad.data<A>(), results.data<A>(),
                     rows.data<int64_t>());
  });
}

}  // namespace
}  // namespace cvops::cuda

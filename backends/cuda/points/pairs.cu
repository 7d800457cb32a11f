#include "common/points/pairs.h"
#include "cuda/core/each.cuh"

namespace cvops::cuda {
namespace {

template <typename A>
void measure(const Context& context, PointPairs<A> pairs, const A* grad, A* results,
             int64_t* rows) {
  for_each(context, pairs.count, [=] __device__(int64_t i) {
    const int64_t cloud = i / pairs.queries_a_cloud;
    grad ? pairs.differentiate(i, cloud, grad, results, rows)
         : void(results[i] = pairs.square(i, cloud));
  });
}

// Without `grad` and `rows`, the results are the squares. With them, they are the queries'
// gradient.
void paired_distances(const Context& context, const Tensor& queries, const Tensor& points,
                      const Tensor& indices, const Tensor& grad, const Tensor& results,
                      const Tensor& rows) {
  with_working_type(queries.dtype, [&](auto number) {
    using A = decltype(number);
    measure<A>(context, {queries, points, indices}, grad.data<A>(), results.data<A>(),
               rows.data<int64_t>());
  });
}
CVOPS_KERNEL(paired_distances);

}  // namespace
}  // namespace cvops::cuda

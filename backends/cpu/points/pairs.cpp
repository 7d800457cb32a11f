#include "common/points/pairs.h"

#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

// Without `grad` and `rows`, the results are the squares. With them, they are the queries'
// gradient.
void paired_distances(const Context& context, const Tensor& queries, const Tensor& points,
                      const Tensor& indices, const Tensor& grad, const Tensor& results,
                      const Tensor& rows) {
  with_working_type(queries.dtype, [&](auto number) {
    using A = decltype(number);
    const PointPairs<A> pairs(queries, points, indices);
    in_parallel(context, 1, pairs.count, 8 * queries.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t, int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) {
          grad ? pairs.differentiate(i, grad.data<A>(), results.data<A>(), rows.data<int64_t>())
               : void(results.data<A>()[i] = pairs.square(i));
        }
      });
    });
  });
}
CVOPS_KERNEL(paired_distances);

}  // namespace
}  // namespace cvops::cpu

// The squared distance from each query (B, M, C) to one given point (B, N, C) of its cloud, and its
// gradient. The chamfer distance finds the nearest points first, and then differentiates this.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/indices.h"

namespace cvops {

template <typename A>
struct PointPairs {
  const A *queries, *points;
  Indices indices;
  int64_t count, num_dims, queries_per_cloud, points_per_cloud;

  PointPairs(const Tensor& queries, const Tensor& points, const Tensor& indices)
      : queries(queries.data<A>()),
        points(points.data<A>()),
        indices(indices),
        count(indices.numel()),
        num_dims(queries.sizes[2]),
        queries_per_cloud(queries.sizes[1]),
        points_per_cloud(points.sizes[1]) {}

  // Returns the row of the query's point among all clouds' rows, or -1 if its index is out of
  // range.
  CVOPS_INLINE int64_t row_of(int64_t query, int64_t cloud) const {
    const int64_t index = indices[query];
    return index >= 0 && index < points_per_cloud ? cloud * points_per_cloud + index : -1;
  }
  CVOPS_INLINE A difference(int64_t query, int64_t row, int64_t dim) const {
    return queries[query * num_dims + dim] - points[row * num_dims + dim];
  }

  // Returns NaN if a coordinate of the query is not finite, and otherwise 0.
  CVOPS_INLINE A nan_unless_finite(int64_t query) const {
    A sum = 0;
    for (int64_t c = 0; c < num_dims; ++c) sum += queries[query * num_dims + c] * 0;
    return sum;
  }

  // Returns the squared distance. If there is no point or the distance is not finite, it returns
  // infinity, or NaN if the query has a NaN.
  CVOPS_INLINE A distance_of(int64_t query, int64_t cloud) const {
    const int64_t row = row_of(query, cloud);
    A sum = 0;
    for (int64_t c = 0; row >= 0 && c < num_dims; ++c)
      sum += rounded_product(difference(query, row, c), difference(query, row, c));
    if (row >= 0 && sum < INFINITY) return sum;
    sum = INFINITY;
    for (int64_t c = 0; c < num_dims; ++c) sum += std::fabs(queries[query * num_dims + c]);
    return sum;
  }

  // Writes the query's gradient, and its point's row (or -1) to `rows`. The point's gradient is the
  // negative of the query's, and the launcher scatters it to that row.
  CVOPS_INLINE void backward(int64_t query, int64_t cloud, const A* grad, A* grad_queries,
                             int64_t* rows) const {
    const int64_t row = rows[query] =
        distance_of(query, cloud) < INFINITY ? row_of(query, cloud) : -1;
    const A unpaired_grad = row < 0 ? nan_unless_finite(query) : 0;
    for (int64_t c = 0; c < num_dims; ++c)
      grad_queries[query * num_dims + c] =
          row < 0 ? unpaired_grad : 2 * grad[query] * difference(query, row, c);
  }
};

}  // namespace cvops

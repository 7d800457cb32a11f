// The squared distance from each query (B, M, C) to one point (B, N, C) of its cloud, and its
// slope.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/indices.h"

namespace cvops {

template <typename A>
struct PointPairs {
  const A *queries, *points;
  Indices indices;
  int64_t count, columns, queries_a_cloud, points_a_cloud;

  PointPairs(const Tensor& queries, const Tensor& points, const Tensor& indices)
      : queries(queries.data<A>()),
        points(points.data<A>()),
        indices(indices),
        count(indices.numel()),
        columns(queries.sizes[2]),
        queries_a_cloud(queries.sizes[1]),
        points_a_cloud(points.sizes[1]) {}

  // Among all clouds' rows, or -1.
  CVOPS_INLINE int64_t row_of(int64_t query, int64_t cloud) const {
    const int64_t index = indices[query];
    return index >= 0 && index < points_a_cloud ? cloud * points_a_cloud + index : -1;
  }
  CVOPS_INLINE A difference(int64_t query, int64_t row, int64_t column) const {
    return queries[query * columns + column] - points[row * columns + column];
  }

  // The sum of a query's coordinates, each times 0: NaN if one is not finite, and otherwise 0.
  CVOPS_INLINE A nan_unless_finite(int64_t query) const {
    A sum = 0;
    for (int64_t c = 0; c < columns; ++c) sum += queries[query * columns + c] * 0;
    return sum;
  }

  CVOPS_INLINE A square(int64_t query, int64_t cloud) const {
    const int64_t row = row_of(query, cloud);
    A sum = 0;
    for (int64_t c = 0; row >= 0 && c < columns; ++c)
      sum += rounded_product(difference(query, row, c), difference(query, row, c));
    if (row >= 0 && sum < INFINITY) return sum;
    sum = INFINITY;
    for (int64_t c = 0; c < columns; ++c) sum += std::fabs(queries[query * columns + c]);
    return sum;
  }

  // The point's gradient is the opposite of the query's, and goes to `rows`.
  CVOPS_INLINE void differentiate(int64_t query, int64_t cloud, const A* grad, A* slopes,
                                  int64_t* rows) const {
    const int64_t row = rows[query] = square(query, cloud) < INFINITY ? row_of(query, cloud) : -1;
    const A otherwise = row < 0 ? nan_unless_finite(query) : 0;
    for (int64_t c = 0; c < columns; ++c)
      slopes[query * columns + c] =
          row < 0 ? otherwise : 2 * grad[query] * difference(query, row, c);
  }
};

}  // namespace cvops

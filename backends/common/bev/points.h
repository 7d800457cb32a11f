// The points of bird's-eye pooling, as the entries of a sparse matrix.
#pragma once

#include <cmath>

#include "common/core/indices.h"

namespace cvops::bev {

CVOPS_INLINE bool is_below(int64_t index, int64_t count) {
  return uint64_t(index) < uint64_t(count);
}

// What one point adds to its target: a row of the input, times a weight.
template <typename A>
struct alignas(2 * sizeof(A)) Term {
  int source;  // This is -1 if there is no row to read.
  A weight;
};

// In the forward pass a point's source is its pixel, and its target is its cell. In the transposed
// product, which gives the features' gradient, the two change places.
template <typename A>
struct Points {
  Indices sources, targets, depth_indices;
  const A* depth;
  int64_t count, source_count, target_count, depth_count;
  bool transposed;

  Points(const Tensor& input, const Tensor& depth, const Tensor& feature_indices,
         const Tensor& depth_indices, const Tensor& cell_indices, const Tensor& output,
         bool transposed)
      : sources(transposed ? cell_indices : feature_indices),
        targets(transposed ? feature_indices : cell_indices),
        depth_indices(depth_indices),
        depth(depth.data<A>()),
        count(cell_indices.sizes[0]),
        source_count(input.sizes[0]),
        target_count(output.sizes[0]),
        depth_count(depth.sizes[0]),
        transposed(transposed) {}

  // Returns the row of the output that a point adds to, or target_count if the point is dropped.
  CVOPS_INLINE int64_t target(int64_t point) const {
    const int64_t row = targets[point];
    const bool has_cell = !transposed || is_below(sources[point], source_count);
    return has_cell && is_below(row, target_count) ? row : target_count;
  }

  // An index that is out of range gives a weight of NaN.
  CVOPS_INLINE Term<A> term(int64_t point) const {
    const int64_t row = sources[point], score = depth_indices[point];
    if (!is_below(row, source_count) || !is_below(score, depth_count)) return {-1, A(NAN)};
    return {int(row), depth[score]};
  }
};

}  // namespace cvops::bev

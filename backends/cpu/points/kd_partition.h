// Splits a cloud recursively as a k-d tree does, for any number of dimensions. It keeps only the
// leaves: an order of the points in which each leaf is a consecutive range of nearby ones.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "common/core/tensor.h"

namespace cvops::cpu {

template <typename A>
class KdPartition {
 public:
  std::vector<int> indices;  // the points leaf by leaf, and then those that are not finite
  std::vector<int> sizes;    // the number of points in each leaf

  // With a `fanout`, empty leaves are inserted so that no aligned group of fanout^k leaves
  // straddles a higher split. A tree that groups `fanout` consecutive nodes then follows the
  // splits.
  KdPartition(const A* points, int count, int64_t num_dims, int leaf_size, int fanout = 0)
      : indices(count),
        points_(points),
        num_dims_(num_dims),
        leaf_size_(leaf_size),
        fanout_(fanout) {
    std::vector<int> scratch(count);
    int finite = 0;
    for (int i = 0; i < count; ++i) {
      A zero = 0;
      for (int64_t c = 0; c < num_dims; ++c) zero += row(i)[c] * 0;
      indices[finite] = scratch[i - finite] = i, finite += zero == 0;
    }
    std::copy_n(scratch.begin(), count - finite, indices.begin() + finite);
    if (finite) split(indices.data(), scratch.data(), finite);
  }

 private:
  const A* row(int index) const { return points_ + index * num_dims_; }

  static constexpr int kSampleSize = 9;

  // Splits at the median of a small sample, along the sample's widest dimension. No outlier can
  // move that median far. Returns the number of leaves in each aligned group of this subtree.
  int64_t split(int* order, int* scratch, int count) {
    if (count <= leaf_size_) return sizes.push_back(count), 1;
    int left = count / 2;
    if (num_dims_ > 0) {
      const auto [dim, pivot] = choose_pivot(order, count);
      const auto is_balanced = [&](int part) { return std::min(part, count - part) > count / 16; };
      int below = partition(order, scratch, count, dim, pivot);
      if (!is_balanced(below))
        below = partition(order, scratch, count, dim, std::nextafter(pivot, A(INFINITY)));
      if (is_balanced(below)) left = below;  // Otherwise the range is simply halved.
    }
    const int64_t start = sizes.size(), left_group_size = split(order, scratch, left),
                  middle = sizes.size();
    int64_t group_size = std::max(left_group_size, split(order + left, scratch, count - left));
    if (fanout_ == 0) return group_size;
    const int64_t before = middle - start, after = sizes.size() - middle;
    if (ceil_div(before, group_size) + ceil_div(after, group_size) > fanout_) group_size *= fanout_;
    sizes.insert(sizes.begin() + middle, ceil_div(before, group_size) * group_size - before, 0);
    return group_size;
  }

  std::pair<int64_t, A> choose_pivot(const int* order, int count) const {
    const A* rows[kSampleSize];
    for (int i = 0; i < kSampleSize; ++i) rows[i] = row(order[int64_t(count) * i / kSampleSize]);
    int64_t widest = 0;
    A extent = 0, values[kSampleSize];
    for (int64_t c = 0; c < num_dims_; ++c) {
      A low = rows[0][c], high = low;
      for (const A* sample_row : rows)
        low = std::min(low, sample_row[c]), high = std::max(high, sample_row[c]);
      if (high - low > extent) extent = high - low, widest = c;
    }
    for (int i = 0; i < kSampleSize; ++i) values[i] = rows[i][widest];
    std::nth_element(values, values + kSampleSize / 2, values + kSampleSize);
    return {widest, values[kSampleSize / 2]};
  }

  // Moves the points below the pivot to the front, without branches, and returns their number. It
  // is stable, so equal points stay in the order of their indices.
  int partition(int* order, int* scratch, int count, int64_t dim, A pivot) const {
    const A* values = points_ + dim;
    const int64_t stride = num_dims_;
    int below = 0;
    for (int i = 0; i < count; ++i) {
      const int index = order[i];
      order[below] = scratch[i - below] = index;
      below += values[index * stride] < pivot;
    }
    std::copy_n(scratch, count - below, order + below);
    return below;
  }

  const A* points_;
  int64_t num_dims_;
  int leaf_size_, fanout_;
};

}  // namespace cvops::cpu

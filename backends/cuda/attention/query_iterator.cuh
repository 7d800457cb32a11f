// The loop that each thread of per_query.cuh's kernels runs:
//
//   for each iteration           each lane group takes the next query of the block's list
//     for each batch of points   each lane of the group locates one of that query's points
//       body(LanePoint)
//
// The two loops are flattened into one, so that the next batch's points can always be loaded ahead,
// even if they belong to the next query.
#pragma once

#include "cuda/attention/lane_group.cuh"
#include "cuda/attention/query_list.cuh"

namespace cvops::cuda {

template <typename Layout, typename T, bool MayBeFused>
class QueryIterator {
 public:
  bool valid;  // This is false if the level table is invalid.

  // All threads of the block must construct this together.
  __device__ QueryIterator(const Problem& p, const Schedule& s, Points<T> points)
      : p_(p), s_(s), points_(points) {
    const unsigned rest = blockIdx.x / s.by_head_groups;
    valid = load_levels(p);
    image_ = rest / s.by_bands;
    const int first_head = blockIdx.x % s.by_head_groups * s.heads_per_block;
    head_ = first_head + group() % s.by_heads_per_block;
    points_ = points.from(image_offset(p.points_per_query));
    list().fill(p, s, valid, rest % s.by_bands, [&](int query) {
      const auto point = points_[(query * p.heads + first_head) * p.points_per_query];
      if (!MayBeFused) return point.y;
      return p.resolve(point, int64_t(image_) * p.queries + query, first_head, 0, shared_levels[0])
          .y;
    });
  }

  // Returns this image's offset in a tensor with `length` elements per query and head. Offsets
  // within the image fit in 32 bits.
  __device__ int64_t image_offset(int length) const {
    return int64_t(image_) * (p_.queries * p_.heads) * length;
  }
  // Returns the offset of this image's and head's first row in `value`.
  __device__ int64_t value_offset() const {
    return (int64_t(image_) * (p_.pixels * p_.heads) + head_) * p_.channels;
  }

  // Returns a row's query, counted through the whole batch.
  __device__ int64_t query_of(unsigned row) const {
    return int64_t(image_) * p_.queries + row / p_.by_heads;
  }

  // With BypassL1, the points are loaded without being cached in L1.
  template <bool BypassL1 = false, typename Body>
  __device__ __forceinline__ void for_each_point_batch(Body body) const {
    using A = Working<T>;
    const int size = list().size;
    if (size == 0) return;
    int slot = group() / s_.by_heads_per_block, first = 0;
    if (slot >= s_.queries_per_iteration) slot = size;  // This group has no query in any iteration.
    unsigned row = row_at(slot, size);
    auto next = load<BypassL1>(row, first);
    const bool is_fused = MayBeFused && p_.references;
    Normalizer<A> normalizer;
    if (is_fused) normalizer = p_.template normalizer<A>(query_of(row), head_);
#pragma unroll 1
    while (__any_sync(kFullMask, slot < size)) {
      const Level level = level_of(first + Layout::lane());
      Point<A> point = points_.value(next);
      if (is_fused && level.width > 0)
        point = p_.resolve(point, query_of(row), normalizer,
                           (first + Layout::lane()) / p_.by_points, level);
      const Cell<A> cell(point.x, point.y, level.height, level.width);
      const LanePoint<A> located{row,   slot < size, first,
                                 level, cell,        zero_unless(cell.inside, point.weight)};
      first += Layout::kLanes;
      if (first >= p_.points_per_query) {
        first = 0;
        row = row_at(slot += s_.queries_per_iteration, size);
      }
      next = load<BypassL1>(row, first);
      if (is_fused && first == 0) {
        normalizer = p_.template normalizer<A>(query_of(row), head_);
        prefetch(p_.references.template row<A>(query_of(row) * p_.levels));
      }
      body(located);
    }
  }

 private:
  // Returns query * heads + head for a slot of the list. Past the end, it repeats the last query.
  __device__ __forceinline__ unsigned row_at(int slot, int size) const {
    return list().queries[min(slot, size - 1)] * p_.heads + head_;
  }

  __device__ __forceinline__ Level level_of(int point) const {
    return point < p_.points_per_query && valid ? shared_levels[point / p_.by_points] : Level{};
  }

  template <bool BypassL1>
  __device__ __forceinline__ typename Points<T>::Loaded load(unsigned row, int first) const {
    const int point = first + Layout::lane();
    if (point >= p_.points_per_query) return {};
    if constexpr (BypassL1) {
      return points_.load_bypassing_l1(row * p_.points_per_query + point);
    } else {
      return points_.load(row * p_.points_per_query + point);
    }
  }

  __device__ static unsigned group() { return threadIdx.x / Layout::kLanes; }
  __device__ static QueryList& list() {
    __shared__ QueryList shared;
    return shared;
  }

  const Problem& p_;
  const Schedule& s_;
  int image_, head_;
  Points<T> points_;
};

}  // namespace cvops::cuda

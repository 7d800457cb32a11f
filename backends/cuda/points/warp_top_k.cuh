// Warp-level top-k selection for knn and ball query. A warp keeps a query's best 32 points in
// registers, sorted, with one in each lane. For k above 32 the search makes several passes, each of
// which finds the next 32.
#pragma once

#include "cuda/points/clouds.cuh"

namespace cvops::cuda {

// A key is (squared distance, row among all clouds' rows), and the lower key is the better, so one
// comparison also breaks ties. Ball query gives every hit the distance 0, and so keeps the hits
// with the lowest rows.
template <typename A>
struct Key {
  Bits<A> distance;
  unsigned index;

  __device__ __forceinline__ static Key none() { return {bits_of(A(INFINITY)), 0}; }
  __device__ __forceinline__ bool exists() const { return distance < none().distance; }

  __device__ __forceinline__ bool operator<(const Key& other) const {
    if constexpr (sizeof(A) == 4) {
      return (uint64_t(distance) << 32 | index) < (uint64_t(other.distance) << 32 | other.index);
    } else {
      return distance < other.distance || (distance == other.distance && index < other.index);
    }
  }
  __device__ __forceinline__ Key from_lane(int lane) const {
    return {shuffle(distance, lane), shuffle(index, lane)};
  }
};

// The arguments of a search. `indices` and `distances` are (queries, k), and ball query has no
// `distances`.
template <typename A>
struct Search {
  const A* queries;
  Clouds clouds, query_clouds;
  int64_t num_dims;
  int k;
  bool is_ball;
  A inner, outer;  // squared
  int* indices;
  A* distances;
  bool is_ragged;  // If so, indices count from the first row of all, and empty slots have -1.

  __device__ __forceinline__ Key<A> key_of(A distance, unsigned index) const {
    if (is_ball) distance = distance == 0 || (distance >= inner && distance < outer) ? 0 : INFINITY;
    return {bits_of(distance), index};
  }

  // Returns a lower bound on the key of any point with at least this distance and this index.
  __device__ __forceinline__ Key<A> lower_bound(A distance, unsigned index) const {
    if (is_ball) distance = distance == 0 || distance < outer ? 0 : INFINITY;
    return {bits_of(distance), index};
  }

  // Returns an eligible lane whose key is the lowest or nearly so, since only 32 of its bits are
  // compared. At least one lane must be eligible.
  __device__ __forceinline__ int closest_lane(bool is_eligible, Key<A> key) const {
    const unsigned rank = is_ball ? key.index : key.distance >> (8 * sizeof(A) - 32);
    return __ffs(ballot(is_eligible & (rank == warp_reduce_min(is_eligible ? rank : ~0u)))) - 1;
  }
};

template <typename A>
class WarpTopK {
 public:
  Key<A> kept = Key<A>::none();   // ascending from lane to lane
  Key<A> worst = Key<A>::none();  // the key that a new point must beat
  bool is_done = false;

  __device__ __forceinline__ bool wants(Key<A> key) const {
    return key < worst && !(key < min_key_);
  }

  // Ball query orders by index alone. Points below this index were already offered or written.
  __device__ __forceinline__ unsigned& min_index() { return min_key_.index; }

  // Each lane offers one point. If many of them qualify they are sorted and merged in, and
  // otherwise they are inserted one at a time by shuffles.
  __device__ __forceinline__ void offer(const Search<A>& search, Key<A> key) {
    constexpr int kMinKeysToSort = 8;
    const int capacity = min(search.k - written_, kWarpSize);
    bool is_wanted = wants(key);
    if (min(__popc(ballot(is_wanted)), capacity) >= kMinKeysToSort) {
      merge(is_wanted ? key : Key<A>::none());
      worst = kept.from_lane(capacity - 1);
      return;
    }
    while (ballot(is_wanted)) {
      const int lane = search.closest_lane(is_wanted, key);
      const Key<A> newcomer = key.from_lane(lane), before = kept.from_lane(lane_id() - 1);
      if (newcomer < kept) kept = lane_id() && newcomer < before ? before : newcomer;
      worst = kept.from_lane(capacity - 1);
      is_wanted &= lane_id() != lane && key < worst;
    }
  }

  // Writes this pass's results, and resets for the next. If the cloud has no more points, it pads
  // the rest: with index 0 for knn, and with the first hit for ball query. An empty ball of a
  // stacked cloud starts with -1, and a ragged search pads with -1 throughout.
  __device__ __forceinline__ void finish_pass(const Search<A>& search, int64_t query,
                                              int64_t first_row) {
    const int lane = lane_id();
    const bool is_exhausted = !worst.exists();
    const int end = is_exhausted ? search.k : min(search.k, written_ + kWarpSize);
    if (search.is_ragged) first_row = 0;
    if (written_ == 0 && search.is_ball) padding_ = shuffle(kept_index(first_row), 0);
    for (int i = written_ + lane; i < end; i += kWarpSize, kept = Key<A>::none()) {
      const int padding = search.is_ragged || (i == 0 && search.clouds.ends) ? -1 : padding_;
      search.indices[query * search.k + i] = kept.exists() ? kept_index(first_row) : padding;
      if (search.distances) search.distances[query * search.k + i] = float_of(kept.distance);
    }
    min_key_ = {worst.distance, worst.index + 1};
    kept = worst = Key<A>::none();
    written_ = end, is_done = end == search.k;
  }

 private:
  __device__ __forceinline__ int kept_index(int64_t first_row) const {
    return kept.exists() ? kept.index - first_row : 0;
  }

  __device__ __forceinline__ static void compare_exchange(Key<A>& key, int step, bool keeps_lower) {
    const Key<A> other = key.from_lane(lane_id() ^ step);
    if ((other < key) == keeps_lower) key = other;
  }

  // Sorts the new keys in descending order with a bitonic sort. Their lanewise minimum with `kept`
  // then holds the best 32 of both as a bitonic sequence, which one bitonic merge sorts.
  __device__ __forceinline__ void merge(Key<A> key) {
    const int lane = lane_id();
#pragma unroll
    for (int length = 2; length <= kWarpSize; length *= 2) {
#pragma unroll
      for (int step = length / 2; step > 0; step /= 2)
        compare_exchange(key, step, !(lane & step) != !(lane & length));
    }
    if (key < kept) kept = key;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      compare_exchange(kept, step, !(lane & step));
  }

  Key<A> min_key_ = {0, 0};  // Lower keys were written in earlier passes.
  int written_ = 0, padding_ = 0;
};

}  // namespace cvops::cuda

// How a warp keeps a query's best points, one in each lane. More than 32 take several rounds.
#pragma once

#include "cuda/points/clouds.cuh"

namespace cvops::cuda {

// The lower is the better, so one comparison also breaks ties. In a ball every hit's square is 0.
template <typename A>
struct Key {
  Bits<A> square;
  unsigned number;

  __device__ __forceinline__ static Key none() { return {bits_of(A(INFINITY)), 0}; }
  __device__ __forceinline__ bool exists() const { return square < none().square; }

  __device__ __forceinline__ bool operator<(const Key& other) const {
    if constexpr (sizeof(A) == 4) {
      return (uint64_t(square) << 32 | number) < (uint64_t(other.square) << 32 | other.number);
    } else {
      return square < other.square || (square == other.square && number < other.number);
    }
  }
  __device__ __forceinline__ Key of_lane(int lane) const {
    return {shuffle(square, lane), shuffle(number, lane)};
  }
};

template <typename A>
struct Search {
  const A* queries;
  Clouds clouds, query_clouds;
  int64_t columns;
  int wanted;
  bool is_ball;
  A inner, outer;  // squared
  int* indices;
  A* squares;

  __device__ __forceinline__ Key<A> key_of(A square, unsigned number) const {
    if (is_ball) square = square == 0 || (square >= inner && square < outer) ? 0 : INFINITY;
    return {bits_of(square), number};
  }

  // No point with at least this square and this number has a lower key.
  __device__ __forceinline__ Key<A> least_key(A square, unsigned number) const {
    if (is_ball) square = square == 0 || square < outer ? 0 : INFINITY;
    return {bits_of(square), number};
  }

  // Of the lanes that are eligible, one whose key is low. There must be one.
  __device__ __forceinline__ int promising_lane(bool is_eligible, Key<A> key) const {
    const unsigned rank = is_ball ? key.number : key.square >> (8 * sizeof(A) - 32);
    return __ffs(ballot(is_eligible & (rank == warp_reduce_min(is_eligible ? rank : ~0u)))) - 1;
  }
};

template <typename A>
class Selection {
 public:
  Key<A> held = Key<A>::none();   // rising from lane to lane
  Key<A> worst = Key<A>::none();  // what a point must beat
  bool is_done = false;

  __device__ __forceinline__ bool wants(Key<A> key) const { return key < worst && !(key < least_); }

  // For a ball, whose keys are numbers. Those below were offered or written.
  __device__ __forceinline__ unsigned& least_number() { return least_.number; }

  // Each lane brings a point.
  __device__ __forceinline__ void offer(const Search<A>& search, Key<A> key) {
    constexpr int kWorthSorting = 8;
    const int places = min(search.wanted - written_, kWarpSize);
    bool is_wanted = wants(key);
    if (min(__popc(ballot(is_wanted)), places) >= kWorthSorting) {
      merge(is_wanted ? key : Key<A>::none());
      worst = held.of_lane(places - 1);
      return;
    }
    while (ballot(is_wanted)) {
      const int lane = search.promising_lane(is_wanted, key);
      const Key<A> newcomer = key.of_lane(lane), before = held.of_lane(lane_id() - 1);
      if (newcomer < held) held = lane_id() && newcomer < before ? before : newcomer;
      worst = held.of_lane(places - 1);
      is_wanted &= lane_id() != lane && key < worst;
    }
  }

  // Writes what is held, and pads the rest if the cloud has no more.
  __device__ __forceinline__ void end_round(const Search<A>& search, int64_t query,
                                            int64_t first_row) {
    const int lane = lane_id();
    const bool is_exhausted = !worst.exists();
    const int end = is_exhausted ? search.wanted : min(search.wanted, written_ + kWarpSize);
    if (written_ == 0 && search.is_ball) padding_ = shuffle(index(first_row), 0);
    for (int i = written_ + lane; i < end; i += kWarpSize, held = Key<A>::none()) {
      const int padding = i == 0 && search.clouds.ends ? -1 : padding_;
      search.indices[query * search.wanted + i] = held.exists() ? index(first_row) : padding;
      if (search.squares) search.squares[query * search.wanted + i] = number_of(held.square);
    }
    least_ = {worst.square, worst.number + 1};
    held = worst = Key<A>::none();
    written_ = end, is_done = end == search.wanted;
  }

 private:
  __device__ __forceinline__ int index(int64_t first_row) const {
    return held.exists() ? held.number - first_row : 0;
  }

  __device__ __forceinline__ static void exchange(Key<A>& key, int step, bool keeps_lower) {
    const Key<A> other = key.of_lane(lane_id() ^ step);
    if ((other < key) == keeps_lower) key = other;
  }

  // A bitonic sort, falling. The lanewise minimum with `held` then has the best of both, and needs
  // only the sort's last stage.
  __device__ __forceinline__ void merge(Key<A> key) {
    const int lane = lane_id();
#pragma unroll
    for (int length = 2; length <= kWarpSize; length *= 2) {
#pragma unroll
      for (int step = length / 2; step > 0; step /= 2)
        exchange(key, step, !(lane & step) != !(lane & length));
    }
    if (key < held) held = key;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) exchange(held, step, !(lane & step));
  }

  Key<A> least_ = {0, 0};  // lower keys were written in earlier rounds
  int written_ = 0, padding_ = 0;
};

}  // namespace cvops::cuda

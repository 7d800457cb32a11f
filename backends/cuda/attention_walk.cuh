// How the passes of deformable attention that go query by query share out and order their work.
//
// They wait on L1 misses more than on anything else. So each multiprocessor runs one large block,
// whose queries read the same rows: those of one head, and neighbours.
#pragma once

#include "cuda/attention.cuh"

namespace cvops::cuda {

constexpr int kWalkThreads = 1024;
// Bounds a block's list of queries. In an encoder this makes a band some ten rows high.
constexpr int kQueriesPerBlock = 3072;

// A block takes one band of the queries of one image, for a few heads. In a pass, each of its
// groups of lanes serves one query and head.
struct Schedule {
  int heads_per_block, bands, queries_per_pass;
  Divisor by_heads_per_block, by_head_groups, by_bands;

  Schedule(const Problem& p, int heads_per_block, int bands, int queries_per_pass)
      : heads_per_block(heads_per_block),
        bands(bands),
        queries_per_pass(queries_per_pass),
        by_heads_per_block(heads_per_block),
        by_head_groups(p.heads / heads_per_block),
        by_bands(bands) {}

  int64_t blocks(const Problem& p) const { return p.batch * (p.heads / heads_per_block) * bands; }
};

template <typename T, typename Layout>
Schedule make_schedule(const Context& context, const Problem& p) {
  constexpr int kCacheLine = 128, kWavesTried = 6;
  int heads = 1;  // as many as share a cache line
  while (2 * heads * Layout::kChannels * sizeof(T) <= kCacheLine && p.heads % (2 * heads) == 0) {
    heads *= 2;
  }
  // Blocks run in waves, and the last should be nearly full. Starting a block costs about a pass.
  const int64_t units = p.batch * (p.heads / heads), slots = multiprocessors(context);
  const int pass = kWalkThreads / Layout::kLanes / heads;
  const int64_t fewest = ceil_div(p.queries, kQueriesPerBlock), most = ceil_div(p.queries, kWarp);
  const auto cost = [&](int64_t bands) {
    return ceil_div(units * bands, slots) * (ceil_div<int64_t>(p.queries, bands) + pass);
  };
  int64_t best = fewest;
  for (int extra = 0; extra < kWavesTried; ++extra) {
    const int64_t bands = std::min(most, (ceil_div(units * fewest, slots) + extra) * slots / units);
    if (cost(bands) < cost(best)) best = bands;
  }
  // Even passes: a last one with few warps would leave memory idle.
  const int band = ceil_div(p.queries, best), warp = kWarp / Layout::kLanes;
  const int even_pass = ceil_div(ceil_div(band, ceil_div(band, pass)), warp) * warp;
  return Schedule(p, heads, best, even_pass);
}

// A block's queries, in shared memory, in an order that sweeps across the image: a row is then read
// again soon or never, and so comes from memory once. The order affects only speed.
struct QueryList {
  int size;
  int queries[kQueriesPerBlock + kMaxLevels];  // a band's share of each level may be rounded up
  int bucket_ends[kWarp];

  // The whole block calls this, after load_levels. `points` starts at one of its heads in query 0.
  template <typename G>
  __device__ void fill(const Problem& p, const Schedule& s, bool valid, int band,
                       Points<G> points) {
    const int first = edge(p.queries, band, s.bands), end = edge(p.queries, band + 1, s.bands);
    if (valid && p.queries == p.pixels) {
      // An encoder's query looks around its own pixel on every level. So take the same band of all
      // levels, and go from left to right.
      sort([&](auto visit) {
#pragma unroll 1
        for (int number = 0; number < p.levels; ++number) {
          const Level level = shared_levels[number];
          for_each(edge(level.area(), band, s.bands), edge(level.area(), band + 1, s.bands),
                   [&](int i) {
            visit(level.start + i, __fdividef(i % level.width + 0.5f, level.width));
          });
        }
      });
    } else if (end - first > s.queries_per_pass && p.points_per_query > 0) {
      // Any other query's points are usually near its first. Go from top to bottom.
      sort([&](auto visit) {
        for_each(first, end, [&](int i) { visit(i, points[i * p.heads * p.points_per_query].y); });
      });
    } else {
      for_each(first, end, [&](int i) { queries[i - first] = i; });
      if (threadIdx.x == 0) size = end - first;
    }
    __syncthreads();
  }

 private:
  __device__ static int edge(unsigned total, unsigned band, unsigned bands) {
    return total / bands * band + min(total % bands, band);
  }

  template <typename Body>
  __device__ static void for_each(int first, int end, Body body) {
#pragma unroll 1
    for (int i = first + threadIdx.x; i < end; i += kWalkThreads) body(i);
  }

  // A counting sort. visit_all(visit) calls visit(query, position from 0 to 1) for each query.
  template <typename VisitAll>
  __device__ void sort(VisitAll visit_all) {
    const auto bucket = [&](float position) {
      return &bucket_ends[min(int(__saturatef(position) * kWarp), kWarp - 1)];  // NaN gives 0
    };
    if (threadIdx.x < kWarp) bucket_ends[threadIdx.x] = 0;
    __syncthreads();
    visit_all([&](int, float position) { atomicAdd(bucket(position), 1); });
    __syncthreads();
    if (threadIdx.x < kWarp) {
      bucket_ends[threadIdx.x] = running_sum(bucket_ends[threadIdx.x]);
      if (threadIdx.x == kWarp - 1) size = bucket_ends[threadIdx.x];
    }
    __syncthreads();
    visit_all(
        [&](int query, float position) { queries[atomicSub(bucket(position), 1) - 1] = query; });
  }
};

// A group of lanes serves one query and head, in rounds. In each, every lane locates one point.
template <typename A>
struct Round {
  unsigned row;  // query * heads + head
  bool active;   // a group with no query left stays, for its warp's shuffles
  int first;     // the point of lane 0
  Level level;   // empty for a lane without a point, which so adds nothing
  Cell<A> cell;
  A weight;
};

template <typename Layout, typename G>
class Walk {
 public:
  bool valid;  // false for a bad level table

  // The whole block calls this.
  __device__ Walk(const Problem& p, const Schedule& s, Points<G> points) : p_(p), s_(s) {
    const unsigned rest = blockIdx.x / s.by_head_groups;
    valid = load_levels(p);
    image_ = rest / s.by_bands;
    const int first_head = blockIdx.x % s.by_head_groups * s.heads_per_block;
    head_ = first_head + group() % s.by_heads_per_block;
    points_ = points.from(image_offset(p.points_per_query));
    list().fill(p, s, valid, rest % s.by_bands, points_.from(first_head * p.points_per_query));
  }

  // To this image, in a tensor with `length` elements a row. Offsets from there take 32 bits.
  __device__ int64_t image_offset(int length) const {
    return int64_t(image_) * (p_.queries * p_.heads) * length;
  }
  // To this head's first row.
  __device__ int64_t value_offset() const {
    return (int64_t(image_) * (p_.pixels * p_.heads) + head_) * p_.channels;
  }

  // Calls body(round). The next round's points are on their way from memory meanwhile.
  template <typename A, bool Streamed = false, typename Body>
  __device__ __forceinline__ void for_each_round(Body body) const {
    const int size = list().size, count = p_.points_per_query;
    const auto row_at = [&](int slot) {
      return list().queries[min(slot, size - 1)] * p_.heads + head_;
    };
    const auto fetch = [&](unsigned row, int i) {
      if constexpr (Streamed) {
        if (i < count) return points_.streamed(row * count + i);
      }
      return i < count ? points_[row * count + i] : StoredPoint<G>{};
    };

    int slot = group() / s_.by_heads_per_block, first = 0;
    if (size == 0) return;
    if (slot >= s_.queries_per_pass) slot = size;  // this group is spare
    unsigned row = row_at(slot);
    StoredPoint<G> next = fetch(row, Layout::lane());
#pragma unroll 1
    while (__any_sync(kWholeWarp, slot < size)) {
      const int i = first + Layout::lane();
      const Level level = i < count && valid ? shared_levels[i / p_.by_points] : Level{};
      const Cell<A> cell(next.x, next.y, level.height, level.width);
      const A weight = zero_unless(cell.inside, A(next.weight));
      const Round<A> round{row, slot < size, first, level, cell, weight};
      first += Layout::kLanes;
      if (first >= count) {
        first = 0;
        row = row_at(slot += s_.queries_per_pass);
      }
      next = fetch(row, first + Layout::lane());
      body(round);
    }
  }

 private:
  __device__ static unsigned group() { return threadIdx.x / Layout::kLanes; }
  __device__ static QueryList& list() {
    __shared__ QueryList shared;
    return shared;
  }

  const Problem& p_;
  const Schedule& s_;
  int image_, head_;
  Points<G> points_;
};

}  // namespace cvops::cuda

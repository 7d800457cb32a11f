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

// A block's queries, in shared memory. The order affects only speed.
struct QueryList {
  int size;
  int queries[kQueriesPerBlock + kMaxLevels];  // a band's share of each level may be rounded up
  int column_ends[kWarp];

  // The whole block calls this, after load_levels.
  __device__ void fill(const Problem& p, bool valid, int band, int bands) {
    if (valid && p.queries == p.pixels) {
      fill_by_position(p, band, bands);
    } else {
      const int first = edge(p.queries, band, bands);
      const int count = edge(p.queries, band + 1, bands) - first;
      for (int i = threadIdx.x; i < count; i += kWalkThreads) queries[i] = first + i;
      if (threadIdx.x == 0) size = count;
    }
    __syncthreads();
  }

 private:
  __device__ static int edge(unsigned total, unsigned band, unsigned bands) {
    return total / bands * band + min(total % bands, band);
  }

  // With a query for each pixel, as in an encoder, each usually looks around its own pixel on every
  // level. So take the same band of all levels, and sort it into columns to sweep across.
  __device__ void fill_by_position(const Problem& p, int band, int bands) {
    const auto for_each_query = [&](auto body) {
#pragma unroll 1
      for (int number = 0; number < p.levels; ++number) {
        const Level level = shared_levels[number];
        const int end = edge(level.area(), band + 1, bands);
#pragma unroll 1
        for (int i = edge(level.area(), band, bands) + threadIdx.x; i < end; i += kWalkThreads) {
          const int column = __fdividef(i % level.width + 0.5f, level.width) * kWarp;
          body(level.start + i, &column_ends[min(column, kWarp - 1)]);
        }
      }
    };
    if (threadIdx.x < kWarp) column_ends[threadIdx.x] = 0;
    __syncthreads();
    for_each_query([&](int, int* column) { atomicAdd(column, 1); });
    __syncthreads();
    if (threadIdx.x < kWarp) {
      column_ends[threadIdx.x] = running_sum(column_ends[threadIdx.x]);
      if (threadIdx.x == kWarp - 1) size = column_ends[threadIdx.x];
    }
    __syncthreads();
    for_each_query([&](int query, int* column) { queries[atomicSub(column, 1) - 1] = query; });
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

template <typename Layout>
class Walk {
 public:
  bool valid;  // false for a bad level table

  // The whole block calls this.
  __device__ Walk(const Problem& p, const Schedule& s) : p_(p), s_(s) {
    const unsigned rest = blockIdx.x / s.by_head_groups;
    valid = load_levels(p);
    image_ = rest / s.by_bands;
    head_ = blockIdx.x % s.by_head_groups * s.heads_per_block + group() % s.by_heads_per_block;
    list().fill(p, valid, rest % s.by_bands, s.bands);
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
  template <typename A, typename G, typename Body>
  __device__ __forceinline__ void for_each_round(Points<G> all_points, Body body) const {
    const Points<G> points = all_points.from(image_offset(p_.points_per_query));
    const int size = list().size, count = p_.points_per_query;
    const auto row_at = [&](int slot) {
      return list().queries[min(slot, size - 1)] * p_.heads + head_;
    };
    const auto fetch = [&](unsigned row, int i) {
      return i < count ? points[row * count + i] : StoredPoint<G>{};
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
};

}  // namespace cvops::cuda

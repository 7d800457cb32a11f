// k nearest neighbours and ball query on the CPU, by searching a bounding volume hierarchy (BVH).
//
// Both are a top-k search for the smallest keys. For knn a key is (squared distance, index), and
// for ball query it is the index alone, among the points in range. One thread builds each cloud's
// BVH, and then all threads take queries, 128 at a time. SIMD lanes test several boxes or points
// against one query.
#include "cpu/core/parallel.h"
#include "cpu/points/bvh.h"
#include "cpu/points/offsets.h"

namespace cvops::cpu {
namespace {

// A key has the distance's bits above the index, so one integer comparison orders by distance and
// breaks ties by index. That works because a squared distance is never negative.
template <typename A>
struct Keys {
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  using Key = std::conditional_t<sizeof(A) == 4, uint64_t, __uint128_t>;

  // A padding lane has index -1, which sign-extends to the greatest key of all.
  static Key of(A distance, int index) { return Key(read_as<Bits>(&distance)) << 32 | index; }
  static int index(Key key) { return uint32_t(key); }
  static A distance(Key key) {
    const Bits bits = key >> 32;
    return read_as<A>(&bits);
  }
};

constexpr int kLeafSize = 48;

// Keeps the k smallest keys of those offered. They are appended unsorted and pruned now and then,
// because a sorted insertion would cost a mispredicted branch.
template <typename Key>
class TopK {
 public:
  explicit TopK(int64_t k) : k_(k), keys_(2 * k + 2 * kLeafSize), scratch_(kMaxRankSort) {}

  void reset(Key limit) { count_ = 0, prune_at_ = k_, limit_ = limit; }
  Key limit() const { return limit_; }  // Only keys below this are wanted.

  // The caller writes up to one leaf's keys from here, and then calls accept_up_to.
  Key* end() { return keys_.data() + count_; }

  void accept_up_to(const Key* end) {
    count_ = end - keys_.data();
    if (count_ < prune_at_) return;
    if (count_ <= kMaxRankSort) {
      rank_sort();
    } else {
      std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.begin() + count_);
    }
    count_ = k_, prune_at_ = k_ + k_ / 2 + 1, limit_ = keys_[k_ - 1];
  }

  // Sorts the keys, and returns how many there are, up to k.
  int64_t sort() {
    count_ <= kMaxRankSort ? rank_sort() : std::sort(keys_.begin(), keys_.begin() + count_);
    return std::min(count_, k_);
  }
  Key operator[](int64_t rank) const { return keys_[rank]; }

 private:
  static constexpr int kMaxRankSort = 2 * kVectorBytes, kKeysPerVector = kVectorBytes / 8;
  typedef int64_t KeyVector __attribute__((vector_size(kVectorBytes)));

  // A SIMD sort for few keys. All keys differ, so a key's position is the number of smaller ones.
  void rank_sort() {
    if constexpr (sizeof(Key) == 8) {
      Key* keys = keys_.data();
      const int count = count_;
      for (int first = 0; first < count; first += 2 * kKeysPerVector) {
        const KeyVector low = read_as<KeyVector>(keys + first),
                        high = read_as<KeyVector>(keys + first + kKeysPerVector);
        KeyVector ranks[2] = {};
        for (int i = 0; i < count; ++i) {
          const int64_t key = keys[i];
          ranks[0] = key < low ? ranks[0] + 1 : ranks[0];
          ranks[1] = key < high ? ranks[1] + 1 : ranks[1];
        }
        for (int i = 0; i < std::min(2 * kKeysPerVector, count - first); ++i)
          scratch_[ranks[i / kKeysPerVector][i % kKeysPerVector]] = keys[first + i];
      }
      std::copy_n(scratch_.data(), count, keys);
    } else {
      std::sort(keys_.begin(), keys_.begin() + count_);
    }
  }

  int64_t k_, count_ = 0, prune_at_ = 0;
  Key limit_ = 0;
  std::vector<Key> keys_, scratch_;
};

// A rule gives the distance that goes into a key, and says which boxes and points can still matter,
// given the distance `limit` of the worst key that is kept.
template <typename A>
struct KnnRule {
  CVOPS_INLINE static A sort_distance(A distance) { return distance; }
  CVOPS_INLINE auto box_may_match(Vector<A> box_distances, A limit) const {
    return box_distances <= limit;
  }
  CVOPS_INLINE auto point_may_match(Vector<A> distances, A limit) const {
    return distances <= limit;
  }
};

// A point matches if it lies in [inner, outer), or exactly at the centre.
template <typename A>
struct BallRule {
  A inner, outer;  // squared
  CVOPS_INLINE static A sort_distance(A) { return 0; }
  CVOPS_INLINE auto box_may_match(Vector<A> box_distances, A) const {
    return box_distances <= outer;
  }
  CVOPS_INLINE auto point_may_match(Vector<A> distances, A) const {
    return (distances == 0) | ((distances >= inner) & (distances < outer));
  }
};

// The search for one query.
template <typename A, typename Rule>
struct Search {
  using Key = typename Keys<A>::Key;
  const PointBvh<A>& tree;
  const Rule rule;
  const A* query;
  TopK<Key>& best;

  A limit() const { return Keys<A>::distance(best.limit()); }

  void run(int64_t num_dims) const {
    best.reset(Keys<A>::of(INFINITY, 0));
    const bool is_finite =
        std::all_of(query, query + num_dims, [](A x) { return std::isfinite(x); });
    if (is_finite && tree.level(0).boxes) visit(tree.height() - 1, 0);
  }

  // Visits a group of sibling boxes depth first, starting with the lowest key. A box's key includes
  // its smallest index, so that a search among many equal points still ends early.
  void visit(int height, int64_t group) const {
    const auto& level = tree.level(height);
    const int64_t first = group * kLanes<A>;
    const Vector<A> box_distances = tree.min_distances(level, group, query);
    unsigned unvisited = (1u << std::min<int64_t>(level.boxes - first, kLanes<A>)) - 1;
    while ((unvisited &= movemask(rule.box_may_match(box_distances, limit())))) {
      Key lowest = ~Key(0);
      int next = 0;
      for_each_bit(unvisited, [&](int lane) {
        const Key key =
            Keys<A>::of(Rule::sort_distance(box_distances[lane]), level.min_index[first + lane]);
        next = key < lowest ? lane : next, lowest = std::min(key, lowest);
      });
      if (lowest >= best.limit()) return;
      unvisited &= ~(1u << next);
      height ? visit(height - 1, first + next) : scan_leaf(first + next);
    }
  }

  CVOPS_INLINE void scan_leaf(int64_t leaf) const {
    const Key bound = best.limit();
    Key* next = best.end();
    for (int64_t packet = tree.first_packet(leaf), last = tree.first_packet(leaf + 1);
         packet < last; ++packet) {
      const Vector<A> distances = tree.squared_distances(packet, query);
      const int* indices = tree.indices(packet);
      for_each_true_lane(rule.point_may_match(distances, Keys<A>::distance(bound)), [&](int lane) {
        *next = Keys<A>::of(Rule::sort_distance(distances[lane]), indices[lane]);
        next += *next < bound;
      });
    }
    best.accept_up_to(next);
  }
};

// Returns each cloud's first row, and then the end of the last. `rows` is a batch (B, N, C), or
// stacked clouds (N, C) with their `counts`.
std::vector<int64_t> cloud_offsets(const Tensor& rows, const Tensor& counts) {
  std::vector<int64_t> starts(1, 0);
  for (int64_t i = 0; i < (counts ? counts : rows).sizes[0]; ++i)
    starts.push_back(starts.back() + (counts ? counts.data<int64_t>()[i] : rows.sizes[1]));
  return starts;
}

struct Clouds {
  const Tensor &points, &queries;
  std::vector<int64_t> point_starts, query_starts;

  int64_t num_dims() const { return points.sizes[points.dims - 1]; }
  template <typename A>
  const A* query(int64_t row) const {
    return queries.data<A>() + row * num_dims();
  }
};

// A cloud's BVH, and an order for its queries that keeps nearby ones together, so that each finds
// the previous one's leaves in the cache.
template <typename A>
struct PreparedCloud {
  PointBvh<A> tree;
  std::vector<int> order;  // If this is empty, the queries keep their given order.

  void build(const Clouds& clouds, int64_t cloud) {
    const int64_t num_dims = clouds.num_dims(),
                  query_count = clouds.query_starts[cloud + 1] - clouds.query_starts[cloud];
    const int64_t start = clouds.point_starts[cloud];
    tree.build(clouds.points.data<A>() + start * num_dims, clouds.point_starts[cloud + 1] - start,
               num_dims, kLeafSize, true);
    order.clear();
    if (tree.height() == 1 || query_count > INT_MAX) return;
    order = KdPartition<A>(clouds.query<A>(clouds.query_starts[cloud]), query_count, num_dims, 16)
                .indices;
  }
};

// Calls write(query, its cloud's first row, its sorted keys, their number) for every query. To
// bound memory, BVHs are built for only two clouds a thread at a time.
template <typename A, typename Rule, typename Write>
void search(const Context& context, const Clouds& clouds, Rule rule, int64_t k, Write write) {
  constexpr int kQueriesPerTask = 128;
  const auto &points = clouds.point_starts, &queries = clouds.query_starts;
  const int64_t count = points.size() - 1;
  std::vector<PreparedCloud<A>> prepared(std::min<int64_t>(count, 2 * context.threads));
  for (int64_t first = 0; first < count; first += prepared.size()) {
    const int64_t last = std::min<int64_t>(first + prepared.size(), count);
    const int64_t point_count = points[last] - points[first],
                  query_count = queries[last] - queries[first];
    parallel_for(context, last - first, 64 * point_count,
                 [&](int64_t i) { prepared[i].build(clouds, first + i); });
    parallel_region(context, ceil_div(query_count, kQueriesPerTask), 1, 1024 * query_count,
                    [&](WorkQueue& queue) {
      TopK<typename Keys<A>::Key> best(std::clamp<int64_t>(point_count, 1, k));
      queue.for_each_range([&](int64_t task, int64_t, int64_t) {
        const int64_t begin = queries[first] + task * kQueriesPerTask;
        for (int64_t i = begin, cloud = first; i < std::min(begin + kQueriesPerTask, queries[last]);
             ++i) {
          while (i >= queries[cloud + 1]) ++cloud;
          const auto& [tree, order] = prepared[cloud - first];
          const int64_t query = order.empty() ? i : queries[cloud] + order[i - queries[cloud]];
          Search<A, Rule>{tree, rule, clouds.query<A>(query), best}.run(clouds.num_dims());
          write(query, points[cloud], best, best.sort());
        }
      });
    });
  }
}

// For each of `queries` (B, M, C), finds the k nearest of `points` (B, N, C), and writes `indices`
// and squared `distances` (B, M, k) in ascending order. A missing neighbour has index 0 and an
// infinite distance. All are contiguous.
CVOPS_KERNEL(nearest_points, const Context& context, Arg<kFloat32Or64, 3> points,
             Arg<kSame, 3> queries, Arg<kInt32, 3> indices, Arg<kSame, 3> distances) {
  const Clouds clouds{points, queries, cloud_offsets(points, {}), cloud_offsets(queries, {})};
  const int64_t k = indices.sizes[2];
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    search<A>(context, clouds, KnnRule<A>{}, k,
              [&](int64_t query, int64_t, const auto& best, int64_t found) {
      for (int64_t i = 0; i < k; ++i) {
        indices.data<int>()[query * k + i] = i < found ? Keys<A>::index(best[i]) : 0;
        distances.data<A>()[query * k + i] = i < found ? Keys<A>::distance(best[i]) : INFINITY;
      }
    });
  });
}

// For each of `centres` (B, M, C), writes to `hits` (B, M, k) the first k of `points` (B, N, C)
// that are in range, padded with the first hit. An empty ball gets zeros. Stacked clouds have no B
// axis, but `point_counts` and `centre_counts` (B), and there an empty ball starts with -1. All are
// contiguous.
CVOPS_KERNEL(ball_query, const Context& context, Arg<kFloat32Or64, 2, 3> points,
             Arg<kSame, 2, 3> centres, OptionalArg<kInt64, 1> point_counts,
             OptionalArg<kInt64, 1> centre_counts, Arg<kInt32, 2, 3> hits, double inner,
             double outer) {
  const Clouds clouds{points, centres, cloud_offsets(points, point_counts),
                      cloud_offsets(centres, centre_counts)};
  const int64_t k = hits.sizes[hits.dims - 1];
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const BallRule<A> rule{A(inner) * A(inner), A(outer) * A(outer)};
    search<A>(context, clouds, rule, k,
              [&](int64_t centre, int64_t, const auto& best, int64_t found) {
      int* row = hits.data<int>() + centre * k;
      for (int64_t i = 0; i < found; ++i) row[i] = Keys<A>::index(best[i]);
      std::fill(row + found, row + k, found ? row[0] : 0);
      if (!found && point_counts) row[0] = -1;
    });
  });
}

// For each of `queries` (M, C), finds the k nearest of `points` (N, C) in its own cloud, and writes
// their rows to `indices` and their squared `distances` (M, k), in ascending order. An empty slot
// has -1 and an infinite distance. The offsets are (B + 1). All are contiguous.
CVOPS_KERNEL(ragged_knn, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kSame, 2> queries, Arg<kIndex, 1> query_offsets,
             Arg<kInt32, 2> indices, Arg<kSame, 2> distances) {
  const Clouds clouds{points, queries, read_offsets(offsets), read_offsets(query_offsets)};
  const int64_t k = indices.sizes[1];
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    search<A>(context, clouds, KnnRule<A>{}, k,
              [&](int64_t query, int64_t first_row, const auto& best, int64_t found) {
      for (int64_t i = 0; i < k; ++i) {
        indices.data<int>()[query * k + i] = i < found ? first_row + Keys<A>::index(best[i]) : -1;
        distances.data<A>()[query * k + i] = i < found ? Keys<A>::distance(best[i]) : INFINITY;
      }
    });
  });
}

// For each of `queries` (M, C), writes to `hits` (M, k) the first k rows of `points` (N, C) that
// are in its own cloud and nearer than `radius`. Empty slots get -1. The offsets are (B + 1). All
// are contiguous.
CVOPS_KERNEL(ragged_ball_query, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kSame, 2> queries, Arg<kIndex, 1> query_offsets,
             Arg<kInt32, 2> hits, double radius) {
  const Clouds clouds{points, queries, read_offsets(offsets), read_offsets(query_offsets)};
  const int64_t k = hits.sizes[1];
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    search<A>(context, clouds, BallRule<A>{0, A(radius) * A(radius)}, k,
              [&](int64_t query, int64_t first_row, const auto& best, int64_t found) {
      int* row = hits.data<int>() + query * k;
      for (int64_t i = 0; i < found; ++i) row[i] = first_row + Keys<A>::index(best[i]);
      std::fill(row + found, row + k, -1);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

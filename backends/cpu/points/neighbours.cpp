// Nearest neighbours and ball query. Both keep the k least keys: of a distance and a point's
// number, or of the number alone among the points in a shell.
#include "cpu/core/parallel.h"
#include "cpu/points/tree.h"

namespace cvops::cpu {
namespace {

// A squared distance is not negative, so its bits rise with it. They go above the number's.
template <typename A>
struct Keys {
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  using Key = std::conditional_t<sizeof(A) == 4, uint64_t, __uint128_t>;

  // Padding, numbered -1, gets the greatest key of all.
  static Key of(A distance, int number) { return Key(read_as<Bits>(&distance)) << 32 | number; }
  static int number(Key key) { return uint32_t(key); }
  static A distance(Key key) {
    const Bits bits = key >> 32;
    return read_as<A>(&bits);
  }
};

constexpr int kLeafSize = 48;

// The k least keys of those offered. They are thinned out now and then, not kept sorted: an
// insertion would cost a mispredicted branch.
template <typename Key>
class Least {
 public:
  explicit Least(int64_t k) : k_(k), keys_(2 * k + 2 * kLeafSize), spare_(kFew) {}

  void reset(Key limit) { count_ = 0, crowded_ = k_, limit_ = limit; }
  Key limit() const { return limit_; }  // from here up, no key is wanted

  // Keys below the limit are written from here, at most a leaf's, and then accepted.
  Key* end() { return keys_.data() + count_; }

  void accept_up_to(const Key* end) {
    count_ = end - keys_.data();
    if (count_ < crowded_) return;
    if (count_ <= kFew) {
      sort_by_counting();
    } else {
      std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.begin() + count_);
    }
    count_ = k_, crowded_ = k_ + k_ / 2 + 1, limit_ = keys_[k_ - 1];
  }

  // Returns how many there are.
  int64_t sort() {
    count_ <= kFew ? sort_by_counting() : std::sort(keys_.begin(), keys_.begin() + count_);
    return std::min(count_, k_);
  }
  Key operator[](int64_t place) const { return keys_[place]; }

 private:
  static constexpr int kFew = 2 * kVectorBytes, kRun = kVectorBytes / 8;
  typedef int64_t Run __attribute__((vector_size(kVectorBytes)));

  // Keys differ, so a key's place is the number of those below it.
  void sort_by_counting() {
    if constexpr (sizeof(Key) == 8) {
      Key* keys = keys_.data();
      const int count = count_;
      for (int first = 0; first < count; first += 2 * kRun) {
        const Run low = read_as<Run>(keys + first), high = read_as<Run>(keys + first + kRun);
        Run places[2] = {};
        for (int i = 0; i < count; ++i) {
          const int64_t key = keys[i];
          places[0] = key < low ? places[0] + 1 : places[0];
          places[1] = key < high ? places[1] + 1 : places[1];
        }
        for (int i = 0; i < std::min(2 * kRun, count - first); ++i)
          spare_[places[i / kRun][i % kRun]] = keys[first + i];
      }
      std::copy_n(spare_.data(), count, keys);
    } else {
      std::sort(keys_.begin(), keys_.begin() + count_);
    }
  }

  int64_t k_, count_ = 0, crowded_ = 0;
  Key limit_ = 0;
  std::vector<Key> keys_, spare_;
};

template <typename A>
struct ByDistance {
  CVOPS_INLINE static A ranked(A distance) { return distance; }
  CVOPS_INLINE auto may_hold(Vector<A> least, A limit) const { return least <= limit; }
  CVOPS_INLINE auto may_want(Vector<A> distances, A limit) const { return distances <= limit; }
};

template <typename A>
struct InShell {
  A inner, outer;  // squared
  CVOPS_INLINE static A ranked(A) { return 0; }
  CVOPS_INLINE auto may_hold(Vector<A> least, A) const { return least <= outer; }
  CVOPS_INLINE auto may_want(Vector<A> distances, A) const {
    return (distances == 0) | ((distances >= inner) & (distances < outer));
  }
};

template <typename A, typename Rule>
struct Search {
  using Key = typename Keys<A>::Key;
  const PointTree<A>& tree;
  const Rule rule;
  const A* query;
  Least<Key>& best;

  A limit() const { return Keys<A>::distance(best.limit()); }

  void run(int64_t columns) const {
    best.reset(Keys<A>::of(INFINITY, 0));
    const bool is_finite =
        std::all_of(query, query + columns, [](A x) { return std::isfinite(x); });
    if (is_finite && tree.level(0).boxes) visit(tree.height() - 1, 0);
  }

  // Best box first. A box's key has its first number, so that a heap of equal points is cut short.
  void visit(int height, int64_t group) const {
    const auto& level = tree.level(height);
    const int64_t first = group * kLanes<A>;
    const Vector<A> least = tree.least_distances(level, group, query);
    unsigned open = (1u << std::min<int64_t>(level.boxes - first, kLanes<A>)) - 1;
    while ((open &= movemask(rule.may_hold(least, limit())))) {
      Key lowest = ~Key(0);
      int next = 0;
      for_each_bit(open, [&](int lane) {
        const Key key = Keys<A>::of(Rule::ranked(least[lane]), level.first_number[first + lane]);
        next = key < lowest ? lane : next, lowest = std::min(key, lowest);
      });
      if (lowest >= best.limit()) return;
      open &= ~(1u << next);
      height ? visit(height - 1, first + next) : scan(first + next);
    }
  }

  CVOPS_INLINE void scan(int64_t leaf) const {
    const Key bound = best.limit();
    Key* next = best.end();
    for (int64_t block = tree.first_block(leaf), last = tree.first_block(leaf + 1); block < last;
         ++block) {
      const Vector<A> distances = tree.squared_distances(block, query);
      const int* numbers = tree.numbers(block);
      for_each_true_lane(rule.may_want(distances, Keys<A>::distance(bound)), [&](int lane) {
        *next = Keys<A>::of(Rule::ranked(distances[lane]), numbers[lane]);
        next += *next < bound;
      });
    }
    best.accept_up_to(next);
  }
};

// Where each cloud's rows start, and the last one's end: of (B, N, C), or of (N, C) and counts.
std::vector<int64_t> starts_of(const Tensor& rows, const Tensor& counts) {
  std::vector<int64_t> starts(1, 0);
  for (int64_t i = 0; i < (counts ? counts : rows).sizes[0]; ++i)
    starts.push_back(starts.back() + (counts ? counts.data<int64_t>()[i] : rows.sizes[1]));
  return starts;
}

struct Clouds {
  const Tensor &points, &queries;
  std::vector<int64_t> point_starts, query_starts;

  int64_t columns() const { return points.sizes[points.dims - 1]; }
  template <typename A>
  const A* query(int64_t row) const {
    return queries.data<A>() + row * columns();
  }
};

// A cloud's tree, and its queries in an order in which each finds the last one's leaves in the
// cache.
template <typename A>
struct Prepared {
  PointTree<A> tree;
  std::vector<int> order;  // empty for the order given

  void build(const Clouds& clouds, int64_t cloud) {
    const int64_t columns = clouds.columns(),
                  asked = clouds.query_starts[cloud + 1] - clouds.query_starts[cloud];
    const int64_t start = clouds.point_starts[cloud];
    tree.build(clouds.points.data<A>() + start * columns, clouds.point_starts[cloud + 1] - start,
               columns, kLeafSize, true);
    order.clear();
    if (tree.height() == 1 || asked > INT_MAX) return;
    order = Splitting<A>(clouds.query<A>(clouds.query_starts[cloud]), asked, columns, 16).numbers;
  }
};

// Calls write(query, its keys, how many). Trees are built for a few clouds at a time.
template <typename A, typename Rule, typename Write>
void search(const Context& context, const Clouds& clouds, Rule rule, int64_t k, Write write) {
  constexpr int kQueriesATask = 128;
  const auto &points = clouds.point_starts, &queries = clouds.query_starts;
  const int64_t count = points.size() - 1;
  std::vector<Prepared<A>> wave(std::min<int64_t>(count, 2 * context.threads));
  for (int64_t first = 0; first < count; first += wave.size()) {
    const int64_t last = std::min<int64_t>(first + wave.size(), count);
    const int64_t held = points[last] - points[first], asked = queries[last] - queries[first];
    for_each_in_parallel(context, last - first, 64 * held,
                         [&](int64_t i) { wave[i].build(clouds, first + i); });
    in_parallel(context, ceil_div(asked, kQueriesATask), 1, 1024 * asked, [&](WorkQueue& queue) {
      Least<typename Keys<A>::Key> best(std::clamp<int64_t>(held, 1, k));
      queue.take([&](int64_t task, int64_t, int64_t) {
        const int64_t begin = queries[first] + task * kQueriesATask;
        for (int64_t i = begin, cloud = first; i < std::min(begin + kQueriesATask, queries[last]);
             ++i) {
          while (i >= queries[cloud + 1]) ++cloud;
          const auto& [tree, order] = wave[cloud - first];
          const int64_t query = order.empty() ? i : queries[cloud] + order[i - queries[cloud]];
          Search<A, Rule>{tree, rule, clouds.query<A>(query), best}.run(clouds.columns());
          write(query, best, best.sort());
        }
      });
    });
  }
}

CVOPS_KERNEL(nearest_points, const Context& context, Arg<kWideFloat, 3> points,
             Arg<kSame, 3> queries, Arg<kInt32, 3> indices, Arg<kSame, 3> squares) {
  const Clouds clouds{points, queries, starts_of(points, {}), starts_of(queries, {})};
  const int64_t k = indices.sizes[2];
  with_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    search<A>(context, clouds, ByDistance<A>{}, k,
              [&](int64_t query, const auto& best, int64_t found) {
      for (int64_t i = 0; i < k; ++i) {
        indices.data<int>()[query * k + i] = i < found ? Keys<A>::number(best[i]) : 0;
        squares.data<A>()[query * k + i] = i < found ? Keys<A>::distance(best[i]) : INFINITY;
      }
    });
  });
}

CVOPS_KERNEL(ball_query, const Context& context, Arg<kWideFloat, 2, 3> points,
             Arg<kSame, 2, 3> centres, OptionalArg<kInt64, 1> point_counts,
             OptionalArg<kInt64, 1> centre_counts, Arg<kInt32, 2, 3> hits, double inner,
             double outer) {
  const Clouds clouds{points, centres, starts_of(points, point_counts),
                      starts_of(centres, centre_counts)};
  const int64_t k = hits.sizes[hits.dims - 1];
  with_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const InShell<A> shell{A(inner) * A(inner), A(outer) * A(outer)};
    search<A>(context, clouds, shell, k, [&](int64_t centre, const auto& best, int64_t found) {
      int* own = hits.data<int>() + centre * k;
      for (int64_t i = 0; i < found; ++i) own[i] = Keys<A>::number(best[i]);
      std::fill(own + found, own + k, found ? own[0] : 0);
      if (!found && point_counts) own[0] = -1;
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

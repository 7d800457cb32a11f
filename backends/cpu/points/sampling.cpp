// Farthest point sampling. A pick changes only the leaves that it is nearer to than their farthest
// point is to all earlier picks.
#include "common/points/preference.h"
#include "cpu/core/parallel.h"
#include "cpu/points/tree.h"

namespace cvops::cpu {
namespace {

template <typename V>
using Ranks = decltype(V{} < V{});

constexpr int kLastRank = INT32_MAX;

// Keeps the least rank among the lanes whose distance is that one.
template <typename V>
struct LeastRank {
  Ranks<V> least = Ranks<V>{} + kLastRank;

  template <typename A>
  CVOPS_INLINE void offer(V distances, A distance, Ranks<V> ranks) {
    const Ranks<V> offered = distances == distance ? ranks : Ranks<V>{} + kLastRank;
    least = offered < least ? offered : least;
  }
  CVOPS_INLINE int result() const {
    auto rank = least[0];
    for (size_t lane = 1; lane < sizeof(V) / sizeof(rank); ++lane)
      rank = std::min(rank, least[lane]);
    return rank;
  }
};

template <typename A>
class Sampler {
 public:
  explicit Sampler(int count) : preference_(count) {}

  void start(const A* points, int count, int64_t columns) {
    // A pick tests every leaf's box and every point of a few leaves, so the two are balanced.
    tree_.build(points, count, columns, std::max<int>(64, std::sqrt(count)));
    const auto& leaves = tree_.level(0);
    nearest_.resize(tree_.first_block(leaves.boxes)), ranks_.resize(nearest_.size());
    for (size_t block = 0; block < nearest_.size(); ++block) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int number = tree_.numbers(block)[lane];
        nearest_[block][lane] = number < 0 ? 0 : INFINITY;
        ranks_[block][lane] = preference_.rank_of(number);
      }
    }
    farthest_.assign(leaves.groups(), V{});
    leaf_ranks_.assign(leaves.groups(), Ranks<V>{} + kUnknown);
    for (int64_t leaf = 0; leaf < leaves.boxes; ++leaf)
      farthest_[leaf / kWidth][leaf % kWidth] = INFINITY;
  }

  // The picks start as zeros, which is what remains once no point is at any distance.
  void pick(int* picks, int64_t count) {
    for (int64_t i = 1; i < count; ++i) {
      const A distance = approach(tree_.row(picks[i - 1]));
      if (distance == 0) return;
      picks[i] = preferred_at(distance);
    }
  }

 private:
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>, kUnknown = -1;

  // Takes a new pick into account, and returns the greatest distance that is left.
  A approach(const A* pick) {
    V greatest{};
    for (size_t group = 0; group < farthest_.size(); ++group) {
      const V least = tree_.least_distances(tree_.level(0), group, pick);
      for_each_true_lane(least < farthest_[group], [&](int lane) {
        const int64_t leaf = group * kWidth + lane;
        V farthest{};
        for (int64_t block = tree_.first_block(leaf); block < tree_.first_block(leaf + 1);
             ++block) {
          const V distances = tree_.squared_distances(block, pick), before = nearest_[block];
          nearest_[block] = distances < before ? distances : before;
          farthest = lanewise_max(nearest_[block], farthest);
        }
        farthest_[group][lane] = horizontal_max(farthest), leaf_ranks_[group][lane] = kUnknown;
      });
      greatest = lanewise_max(farthest_[group], greatest);
    }
    return horizontal_max(greatest);
  }

  // On a grid most leaves tie. Each is searched once, and again only after a pick came near it.
  int preferred_at(A distance) {
    LeastRank<V> best;
    for (size_t group = 0; group < farthest_.size(); ++group) {
      const Ranks<V> ranks = farthest_[group] == distance ? leaf_ranks_[group] : Ranks<V>{};
      for_each_true_lane(ranks == kUnknown, [&](int lane) {
        const int64_t leaf = group * kWidth + lane;
        LeastRank<V> own;
        for (int64_t block = tree_.first_block(leaf); block < tree_.first_block(leaf + 1); ++block)
          own.offer(nearest_[block], distance, ranks_[block]);
        leaf_ranks_[group][lane] = own.result();
      });
      best.offer(farthest_[group], distance, leaf_ranks_[group]);
    }
    return preference_.index_of(best.result());
  }

  const Preference preference_;
  PointTree<A> tree_;
  std::vector<V> nearest_;            // by block: each point's squared distance to the picks
  std::vector<V> farthest_;           // by group of leaves: the greatest of those in each
  std::vector<Ranks<V>> ranks_;       // by block: each point's rank among ties
  std::vector<Ranks<V>> leaf_ranks_;  // by group of leaves: the least of those at the greatest
};

template <typename T>
void pick_by_distances(const T* matrix, int count, int* picks, int64_t wanted) {
  using A = Working<T>;
  constexpr int width = kLanes<T>;
  const Preference preference(count);
  std::vector<Vector<T>> nearest(ceil_div(count, width), broadcast(A(INFINITY)));
  for (int lane = count % width; lane % width; ++lane) nearest.back()[lane] = NAN;
  std::vector<Ranks<Vector<T>>> ranks(nearest.size());
  for (int i = 0; i < count; ++i) ranks[i / width][i % width] = preference.rank_of(i);
  for (int64_t i = 1; i < wanted; ++i) {
    const T* row = matrix + int64_t(picks[i - 1]) * count;
    Vector<T> greatest = broadcast(A(-INFINITY));
    for_each_vector<T>(count, [&](auto part, int64_t first) {
      Vector<T>& held = nearest[first / width];
      const Vector<T> distances = part.read(row + first, 0);
      held = distances < held ? distances : held, greatest = lanewise_max(held, greatest);
    });
    const A distance = horizontal_max(greatest);
    LeastRank<Vector<T>> best;
    for (size_t block = 0; block < nearest.size(); ++block)
      best.offer(nearest[block], distance, ranks[block]);
    picks[i] = preference.index_of(best.result());
  }
}

// Each thread calls its own copy of body(cloud, its picks), which start as zeros.
template <typename Body>
void for_each_cloud(const Context& context, const Tensor& points, const Tensor& picks, Body body) {
  const int64_t count = picks.sizes[1], work = 64 * (points.numel() + picks.numel());
  std::fill_n(picks.data<int>(), picks.numel(), 0);
  if (points.sizes[1] == 0 || count < 2) return;
  in_parallel(context, picks.sizes[0], 1, work, [&](WorkQueue& queue) {
    Body own = body;
    queue.take(
        [&](int64_t cloud, int64_t, int64_t) { own(cloud, picks.data<int>() + cloud * count); });
  });
}

CVOPS_KERNEL(sample_points, const Context& context, Arg<kWideFloat, 3> points,
             Arg<kInt32, 2> picks) {
  const int64_t count = points.sizes[1], columns = points.sizes[2];
  with_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const auto sample = [&, sampler = Sampler<A>(std::max<int64_t>(count, 1))](int64_t cloud,
                                                                               int* own) mutable {
      sampler.start(points.data<A>() + cloud * count * columns, count, columns);
      sampler.pick(own, picks.sizes[1]);
    };
    for_each_cloud(context, points, picks, sample);
  });
}

CVOPS_KERNEL(sample_by_distances, const Context& context, Arg<kFloat, 3> distances,
             Arg<kInt32, 2> picks) {
  const int64_t count = distances.sizes[1];
  with_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    for_each_cloud(context, distances, picks, [&](int64_t cloud, int* own) {
      pick_by_distances(distances.data<T>() + cloud * count * count, count, own, picks.sizes[1]);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

// Farthest point sampling (FPS) on the CPU. Each sample depends on the one before, so a thread
// takes a whole cloud, and SIMD lanes take its points.
//
// The points are bucketed into the leaves of a k-d partition. Each leaf records the largest
// distance from any of its points to the samples so far. A new sample can only change a leaf whose
// box is nearer than that, so most leaves are skipped. Distances are squared throughout.
#include "common/points/tie_break.h"
#include "cpu/core/parallel.h"
#include "cpu/points/bvh.h"

namespace cvops::cpu {
namespace {

// A vector of integers with as many lanes as V, for the ranks of TieBreak.
template <typename V>
using Ranks = decltype(V{} < V{});

constexpr int kLastRank = INT32_MAX;

// Finds the lowest rank among the offered lanes whose distance equals `distance`.
template <typename V>
struct MinRank {
  Ranks<V> lowest = Ranks<V>{} + kLastRank;

  template <typename A>
  CVOPS_INLINE void offer(V distances, A distance, Ranks<V> ranks) {
    const Ranks<V> offered = distances == distance ? ranks : Ranks<V>{} + kLastRank;
    lowest = offered < lowest ? offered : lowest;
  }
  CVOPS_INLINE int result() const {
    auto rank = lowest[0];
    for (size_t lane = 1; lane < sizeof(V) / sizeof(rank); ++lane)
      rank = std::min(rank, lowest[lane]);
    return rank;
  }
};

template <typename A>
class Sampler {
 public:
  explicit Sampler(int count) : tie_break_(count) {}

  void start(const A* points, int count, int64_t num_dims) {
    // An iteration tests every leaf's box and every point of a few leaves. Leaves of about
    // sqrt(count) points balance the two.
    tree_.build(points, count, num_dims, std::max<int>(64, std::sqrt(count)));
    const auto& leaves = tree_.level(0);
    min_distance_.resize(tree_.first_packet(leaves.boxes)), ranks_.resize(min_distance_.size());
    for (size_t packet = 0; packet < min_distance_.size(); ++packet) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int index = tree_.indices(packet)[lane];
        min_distance_[packet][lane] = index < 0 ? 0 : INFINITY;
        ranks_[packet][lane] = tie_break_.rank_of(index);
      }
    }
    leaf_max_.assign(leaves.groups(), V{});
    leaf_ranks_.assign(leaves.groups(), Ranks<V>{} + kUnknown);
    for (int64_t leaf = 0; leaf < leaves.boxes; ++leaf)
      leaf_max_[leaf / kWidth][leaf % kWidth] = INFINITY;
  }

  // `samples` must start as zeros. The first sample is point 0, and so is every sample after all
  // distances have reached zero.
  void sample(int* samples, int64_t count) {
    for (int64_t i = 1; i < count; ++i) {
      const A distance = update_distances(tree_.row(samples[i - 1]));
      if (distance == 0) return;
      samples[i] = break_tie(distance);
    }
  }

 private:
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>, kUnknown = -1;

  // Updates the distances for a new sample, and returns the largest that remains.
  A update_distances(const A* newest) {
    V greatest{};
    for (size_t group = 0; group < leaf_max_.size(); ++group) {
      const V box_distances = tree_.min_distances(tree_.level(0), group, newest);
      for_each_true_lane(box_distances < leaf_max_[group], [&](int lane) {
        const int64_t leaf = group * kWidth + lane;
        V farthest{};
        for (int64_t packet = tree_.first_packet(leaf); packet < tree_.first_packet(leaf + 1);
             ++packet) {
          const V distances = tree_.squared_distances(packet, newest),
                  before = min_distance_[packet];
          min_distance_[packet] = distances < before ? distances : before;
          farthest = lanewise_max(min_distance_[packet], farthest);
        }
        leaf_max_[group][lane] = horizontal_max(farthest), leaf_ranks_[group][lane] = kUnknown;
      });
      greatest = lanewise_max(leaf_max_[group], greatest);
    }
    return horizontal_max(greatest);
  }

  // Returns the point of lowest rank among those at `distance`. On a regular grid most leaves tie,
  // so each leaf caches its best rank until a sample comes near it.
  int break_tie(A distance) {
    MinRank<V> best;
    for (size_t group = 0; group < leaf_max_.size(); ++group) {
      const Ranks<V> ranks = leaf_max_[group] == distance ? leaf_ranks_[group] : Ranks<V>{};
      for_each_true_lane(ranks == kUnknown, [&](int lane) {
        const int64_t leaf = group * kWidth + lane;
        MinRank<V> leaf_best;
        for (int64_t packet = tree_.first_packet(leaf); packet < tree_.first_packet(leaf + 1);
             ++packet)
          leaf_best.offer(min_distance_[packet], distance, ranks_[packet]);
        leaf_ranks_[group][lane] = leaf_best.result();
      });
      best.offer(leaf_max_[group], distance, leaf_ranks_[group]);
    }
    return tie_break_.index_of(best.result());
  }

  const TieBreak tie_break_;
  PointBvh<A> tree_;
  std::vector<V> min_distance_;       // by packet: each point's distance to its nearest sample
  std::vector<V> leaf_max_;           // by group of leaves: each leaf's largest such distance
  std::vector<Ranks<V>> ranks_;       // by packet: each point's rank among ties
  std::vector<Ranks<V>> leaf_ranks_;  // by group of leaves: each leaf's cached best rank
};

// FPS from a matrix of distances. It has no geometry to prune by, so each iteration reads a row.
template <typename T>
void sample_from_matrix(const T* matrix, int count, int* samples, int64_t num_samples) {
  using A = Working<T>;
  constexpr int width = kLanes<T>;
  const TieBreak tie_break(count);
  std::vector<Vector<T>> min_distance(ceil_div(count, width), broadcast(A(INFINITY)));
  for (int lane = count % width; lane % width; ++lane) min_distance.back()[lane] = NAN;
  std::vector<Ranks<Vector<T>>> ranks(min_distance.size());
  for (int i = 0; i < count; ++i) ranks[i / width][i % width] = tie_break.rank_of(i);
  for (int64_t i = 1; i < num_samples; ++i) {
    const T* row = matrix + int64_t(samples[i - 1]) * count;
    Vector<T> greatest = broadcast(A(-INFINITY));
    for_each_vector<T>(count, [&](auto part, int64_t first) {
      Vector<T>& current = min_distance[first / width];
      const Vector<T> distances = part.read(row + first, 0);
      current = distances < current ? distances : current,
      greatest = lanewise_max(current, greatest);
    });
    const A distance = horizontal_max(greatest);
    MinRank<Vector<T>> best;
    for (size_t packet = 0; packet < min_distance.size(); ++packet)
      best.offer(min_distance[packet], distance, ranks[packet]);
    samples[i] = tie_break.index_of(best.result());
  }
}

// Zeroes the samples, and calls body(cloud, its samples) in parallel. Each thread has its own copy
// of `body`, which may therefore hold scratch.
template <typename Body>
void for_each_cloud(const Context& context, const Tensor& points, const Tensor& samples,
                    Body body) {
  const int64_t count = samples.sizes[1], work = 64 * (points.numel() + samples.numel());
  std::fill_n(samples.data<int>(), samples.numel(), 0);
  if (points.sizes[1] == 0 || count < 2) return;
  parallel_region(context, samples.sizes[0], 1, work, [&](WorkQueue& queue) {
    Body thread_body = body;
    queue.for_each_range([&](int64_t cloud, int64_t, int64_t) {
      thread_body(cloud, samples.data<int>() + cloud * count);
    });
  });
}

// Writes to `samples` (B, M) the indices of the points sampled from `points` (B, N, C). Both are
// contiguous.
CVOPS_KERNEL(furthest_point_sample, const Context& context, Arg<kFloat32Or64, 3> points,
             Arg<kInt32, 2> samples) {
  const int64_t count = points.sizes[1], num_dims = points.sizes[2];
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const auto sample = [&, sampler = Sampler<A>(std::max<int64_t>(count, 1))](
                            int64_t cloud, int* cloud_samples) mutable {
      sampler.start(points.data<A>() + cloud * count * num_dims, count, num_dims);
      sampler.sample(cloud_samples, samples.sizes[1]);
    };
    for_each_cloud(context, points, samples, sample);
  });
}

// Writes to `samples` (B, M) the indices sampled by `distances` (B, N, N). Both are contiguous.
CVOPS_KERNEL(sample_by_distances, const Context& context, Arg<kFloat, 3> distances,
             Arg<kInt32, 2> samples) {
  const int64_t count = distances.sizes[1];
  dispatch_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    for_each_cloud(context, distances, samples, [&](int64_t cloud, int* cloud_samples) {
      sample_from_matrix(distances.data<T>() + cloud * count * count, count, cloud_samples,
                         samples.sizes[1]);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

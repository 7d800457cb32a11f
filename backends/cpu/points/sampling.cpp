// Farthest point sampling (FPS) on the CPU. Each sample depends on the one before, so a thread
// takes a whole cloud, and SIMD lanes take its points.
//
// The points are put in a bounding volume hierarchy. Each box records the largest distance from any
// of its points to the samples so far. A new sample can only change a box that is nearer than that,
// so it visits few paths through the tree. Distances are squared throughout.
#include "common/points/tie_break.h"
#include "cpu/core/parallel.h"
#include "cpu/points/bvh.h"
#include "cpu/points/offsets.h"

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
  // Writes the indices of up to `wanted` samples, of which the first is point 0. It stops when all
  // distances have reached zero, and returns how many it has written.
  int64_t sample(const A* points, int count, int64_t num_dims, TieBreak tie_break, int* samples,
                 int64_t wanted) {
    if (count == 0 || wanted == 0) return 0;
    samples[0] = 0;
    if (wanted > 1) start(points, count, num_dims, tie_break);
    for (int64_t i = 1; i < wanted; ++i) {
      const int top = tree_.height() - 1;
      if (tree_.level(top).boxes == 0) return i;  // No point is finite.
      const A distance = update_distances(top, 0, tree_.row(samples[i - 1]));
      if (distance == 0) return i;
      samples[i] = tie_break.index_of(best_rank(top, 0, distance));
    }
    return wanted;
  }

 private:
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>, kLeafSize = 128, kUnknown = -1;

  // For each box of a group: the largest distance of its points, and the lowest rank among those
  // at that distance, if it is known.
  struct Farthest {
    V distances;
    Ranks<V> ranks;
  };

  void start(const A* points, int count, int64_t num_dims, TieBreak tie_break) {
    tree_.build(points, count, num_dims, kLeafSize, true);
    min_distance_.resize(tree_.first_packet(tree_.level(0).boxes));
    ranks_.resize(min_distance_.size());
    for (size_t packet = 0; packet < min_distance_.size(); ++packet) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int index = tree_.indices(packet)[lane];
        min_distance_[packet][lane] = index < 0 ? 0 : INFINITY;
        ranks_[packet][lane] = tie_break.rank_of(index);
      }
    }
    farthest_.resize(tree_.height());
    for (int height = 0; height < tree_.height(); ++height) {
      const auto& level = tree_.level(height);
      farthest_[height].assign(level.groups(), {V{}, Ranks<V>{} + kUnknown});
      for (int64_t box = 0; box < level.boxes; ++box) {
        const bool has_points = level.min_index[box] != INT_MAX;
        farthest_[height][box / kWidth].distances[box % kWidth] = has_points ? INFINITY : 0;
      }
    }
  }

  // Updates the distances under a group of boxes for a new sample, and returns the largest.
  A update_distances(int height, int64_t group, const A* newest) {
    Farthest& boxes = farthest_[height][group];
    const V box_distances = tree_.min_distances(tree_.level(height), group, newest);
    for_each_true_lane(box_distances < boxes.distances, [&](int lane) {
      const int64_t box = group * kWidth + lane;
      boxes.distances[lane] =
          height ? update_distances(height - 1, box, newest) : update_leaf(box, newest);
      boxes.ranks[lane] = kUnknown;
    });
    return horizontal_max(boxes.distances);
  }

  CVOPS_INLINE A update_leaf(int64_t leaf, const A* newest) {
    V farthest{};
    for (int64_t packet = tree_.first_packet(leaf), last = tree_.first_packet(leaf + 1);
         packet < last; ++packet) {
      const V distances = tree_.squared_distances(packet, newest), before = min_distance_[packet];
      const V after = distances < before ? distances : before;
      min_distance_[packet] = after, farthest = lanewise_max(after, farthest);
    }
    return horizontal_max(farthest);
  }

  // Returns the lowest rank among the points at `distance`, the largest under a group of boxes. On
  // a regular grid most boxes tie, so each caches its rank until a sample comes near it.
  int best_rank(int height, int64_t group, A distance) {
    Farthest& boxes = farthest_[height][group];
    int lowest = kLastRank;
    for_each_true_lane(boxes.distances == distance, [&](int lane) {
      const int64_t box = group * kWidth + lane;
      int rank = boxes.ranks[lane];
      if (rank == kUnknown)
        rank = height ? best_rank(height - 1, box, distance) : best_rank_in_leaf(box, distance);
      boxes.ranks[lane] = rank, lowest = std::min(rank, lowest);
    });
    return lowest;
  }

  CVOPS_INLINE int best_rank_in_leaf(int64_t leaf, A distance) const {
    MinRank<V> best;
    for (int64_t packet = tree_.first_packet(leaf); packet < tree_.first_packet(leaf + 1); ++packet)
      best.offer(min_distance_[packet], distance, ranks_[packet]);
    return best.result();
  }

  PointBvh<A> tree_;
  std::vector<V> min_distance_;  // by packet: each point's distance to its nearest sample
  std::vector<Ranks<V>> ranks_;  // by packet: each point's rank among ties
  std::vector<std::vector<Farthest>> farthest_;  // by level and group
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
    const auto sample = [&, sampler = Sampler<A>()](int64_t cloud, int* cloud_samples) mutable {
      sampler.sample(points.data<A>() + cloud * count * num_dims, count, num_dims, TieBreak(count),
                     cloud_samples, samples.sizes[1]);
    };
    for_each_cloud(context, points, samples, sample);
  });
}

// Writes to `samples` (M) the rows sampled from the clouds of `points` (N, C), and -1 where a cloud
// has no distinct point left. The offsets are (B + 1). All are contiguous.
CVOPS_KERNEL(ragged_sample, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kIndex, 1> sample_offsets, Arg<kInt32, 1> samples,
             bool lowest_index_wins) {
  const auto rows = read_offsets(offsets), slots = read_offsets(sample_offsets);
  const int64_t num_dims = points.sizes[1], work = 64 * (points.numel() + samples.numel());
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, rows.size() - 1, 1, work, [&](WorkQueue& queue) {
      Sampler<A> sampler;
      queue.for_each_range([&](int64_t cloud, int64_t, int64_t) {
        const int count = rows[cloud + 1] - rows[cloud];
        const int64_t wanted = slots[cloud + 1] - slots[cloud];
        int* picks = samples.data<int>() + slots[cloud];
        const int64_t found =
            sampler.sample(points.data<A>() + rows[cloud] * num_dims, count, num_dims,
                           TieBreak(count, lowest_index_wins), picks, wanted);
        for (int64_t i = 0; i < wanted; ++i) picks[i] = i < found ? rows[cloud] + picks[i] : -1;
      });
    });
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

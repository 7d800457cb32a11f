// Farthest point sampling. A pick changes only the leaves that it is nearer to than their farthest
// point is to all earlier picks.
#include "cpu/core/parallel.h"
#include "cpu/points/tree.h"

namespace cvops::cpu {
namespace {

// mmcv's order among ties: by the reversed low bits of the number, and then by the number.
class Preference {
 public:
  explicit Preference(int count) {
    while (2 * (low_bits_ + 1) <= std::min(count, 1024)) low_bits_ = 2 * low_bits_ + 1;
  }

  // `held` is -1 before the first.
  int better(int held, int other) const {
    if (held < 0) return other;
    const int differing = (held ^ other) & low_bits_;
    if (!differing) return std::min(held, other);
    return held & differing & -differing ? other : held;
  }

 private:
  int low_bits_ = 0;
};

template <typename A>
class Sampler {
 public:
  explicit Sampler(int count) : preference_(count) {}

  void start(const A* points, int count, int64_t columns) {
    // A pick tests every leaf's box and every point of a few leaves, so the two are balanced.
    tree_.build(points, count, columns, std::max<int>(64, std::sqrt(count)));
    const auto& leaves = tree_.level(0);
    nearest_.resize(tree_.first_block(leaves.boxes));
    for (size_t block = 0; block < nearest_.size(); ++block) {
      for (int lane = 0; lane < kWidth; ++lane)
        nearest_[block][lane] = tree_.numbers(block)[lane] < 0 ? 0 : INFINITY;
    }
    farthest_.assign(leaves.groups(), V{});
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
  static constexpr int kWidth = kLanes<A>;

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
        farthest_[group][lane] = greatest_lane(farthest);
      });
      greatest = lanewise_max(farthest_[group], greatest);
    }
    return greatest_lane(greatest);
  }

  int preferred_at(A distance) const {
    int best = -1;
    for (size_t group = 0; group < farthest_.size(); ++group) {
      for_each_true_lane(farthest_[group] == distance, [&](int place) {
        const int64_t leaf = group * kWidth + place;
        for (int64_t block = tree_.first_block(leaf); block < tree_.first_block(leaf + 1);
             ++block) {
          for_each_true_lane(nearest_[block] == distance, [&](int lane) {
            best = preference_.better(best, tree_.numbers(block)[lane]);
          });
        }
      });
    }
    return best;
  }

  const Preference preference_;
  PointTree<A> tree_;
  std::vector<V> nearest_;   // by block: each point's squared distance to the picks
  std::vector<V> farthest_;  // by group of leaves: the greatest of those in each
};

template <typename T>
void pick_by_distances(const T* matrix, int count, int* picks, int64_t wanted) {
  using A = Working<T>;
  constexpr int width = kLanes<T>;
  const Preference preference(count);
  std::vector<Vector<T>> nearest(ceil_div(count, width), broadcast(A(INFINITY)));
  for (int lane = count % width; lane % width; ++lane) nearest.back()[lane] = NAN;
  for (int64_t i = 1; i < wanted; ++i) {
    const T* row = matrix + int64_t(picks[i - 1]) * count;
    Vector<T> greatest = broadcast(A(-INFINITY));
    for_each_vector<T>(count, [&](auto part, int64_t first) {
      Vector<T>& held = nearest[first / width];
      const Vector<T> distances = part.read(row + first, 0);
      held = distances < held ? distances : held, greatest = lanewise_max(held, greatest);
    });
    const A distance = greatest_lane(greatest);
    int best = -1;
    for (size_t block = 0; block < nearest.size(); ++block) {
      for_each_true_lane(nearest[block] == distance,
                         [&](int lane) { best = preference.better(best, block * width + lane); });
    }
    picks[i] = best;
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

void sample_points(const Context& context, const Tensor& points, const Tensor& picks) {
  const int64_t count = points.sizes[1], columns = points.sizes[2];
  with_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const auto sample = [&, sampler = Sampler<A>(count)](int64_t cloud, int* own) mutable {
      sampler.start(points.data<A>() + cloud * count * columns, count, columns);
      sampler.pick(own, picks.sizes[1]);
    };
    for_each_cloud(context, points, picks, sample);
  });
}
CVOPS_KERNEL(sample_points);

void sample_by_distances(const Context& context, const Tensor& distances, const Tensor& picks) {
  const int64_t count = distances.sizes[1];
  with_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    for_each_cloud(context, distances, picks, [&](int64_t cloud, int* own) {
      pick_by_distances(distances.data<T>() + cloud * count * count, count, own, picks.sizes[1]);
    });
  });
}
CVOPS_KERNEL(sample_by_distances);

}  // namespace
}  // namespace cvops::cpu

// Deformable aggregation on the CPU. SIMD lanes run along the channels of a group. There are no
// atomics, and results do not depend on the number of threads. The op has checked the level table.
#include "common/attention/aggregation.h"

#include <vector>

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

using attention::Cell;
using attention::kCorners;
using attention::Level;

struct Problem {
  int64_t batch, pixels, channels, queries, points, cameras, levels, groups;
  int64_t group_channels = channels / groups, places = points * cameras;
  std::vector<Level> table;

  Problem(const Tensor& value, const Tensor& shapes, const Tensor& starts, const Tensor& weights)
      : batch(value.sizes[0]),
        pixels(value.sizes[1]),
        channels(value.sizes[2]),
        queries(weights.sizes[1]),
        points(weights.sizes[2]),
        cameras(weights.sizes[3]),
        levels(weights.sizes[4]),
        groups(weights.sizes[5]) {
    for (int i = 0; i < cameras * levels; ++i)
      table.push_back(attention::LevelTable(shapes, starts)[i]);
  }

  int64_t work() const { return batch * queries * places * levels * channels; }
};

// One sample, with the rows of its corners. A corner that is off the map has a row of zeros.
template <typename T>
struct Sample {
  int64_t place, index;  // These count through (N, Q, P, K) and through (N, Q, P, K, L).
  Level level;
  Cell<Working<T>> cell;
  const T* rows[kCorners];
};

// Visits the samples of one query after another. Each thread has its own.
template <typename T>
class SampleIterator {
 public:
  using A = Working<T>;

  SampleIterator(const Problem& p, const Tensor& value, const Tensor& locations)
      : p_(p), value_(value.data<T>()), locations_(locations.data<A>()), zeros_(p.channels) {}

  // Calls body(sample) for each sample that a camera sees. `query` counts through the batch.
  template <typename Body>
  void for_each_sample(int64_t query, const Body& body) {
    const T* image = value_ + query / p_.queries * p_.pixels * p_.channels;
    for (int64_t place = query * p_.places; place < (query + 1) * p_.places; ++place) {
      const A x = locations_[2 * place], y = locations_[2 * place + 1];
      if (!attention::is_seen(x, y)) continue;
      // All the rows of a place are requested before the first is read.
      samples_.clear();
      for (int64_t l = 0, first = place % p_.cameras * p_.levels; l < p_.levels; ++l) {
        const Level level = p_.table[first + l];
        Sample<T> sample{
            place, place * p_.levels + l, level, {x, y, level.height, level.width}, {}};
        if (!sample.cell.inside) continue;
        for (int c = 0; c < kCorners; ++c) {
          sample.rows[c] = sample.cell.has_corner(c, level.height, level.width)
                               ? image + corner_pixel(level, sample.cell, c) * p_.channels
                               : zeros_.data();
          prefetch(sample.rows[c], std::min<int64_t>(p_.channels, 2 * kCacheLine / sizeof(T)));
        }
        samples_.push_back(sample);
      }
      for (const Sample<T>& sample : samples_) body(sample);
    }
  }

 private:
  const Problem& p_;
  const T* value_;
  const A* locations_;
  std::vector<T> zeros_;
  std::vector<Sample<T>> samples_;
};

template <typename A>
struct CornerWeights {
  Vector<A> of[kCorners];

  CVOPS_INLINE explicit CornerWeights(const Cell<A>& cell) {
    for (int c = 0; c < kCorners; ++c)
      of[c] = broadcast(attention::bilinear_weight(c, cell.frac_y, cell.frac_x));
  }
};

// Adds a sample, times the `weights` (G,) of its groups, to `sums` (C,).
template <typename T, typename A>
void add_sample(const Problem& p, const Sample<T> sample, const A* weights, A* sums) {
  const CornerWeights<A> bilinear(sample.cell);
  const int64_t groups = p.groups, channels = p.group_channels;
  for (int64_t group = 0; group < groups; ++group) {
    const Vector<A> weight = broadcast(weights[group]);
    for_each_vector<T>(channels, [&](auto part, int64_t offset) CVOPS_INLINE_LAMBDA {
      const int64_t channel = group * channels + offset;
      Vector<A> blend = bilinear.of[0] * part.read(sample.rows[0] + channel, 0);
      for (int c = 1; c < kCorners; ++c)
        blend = multiply_add(bilinear.of[c], part.read(sample.rows[c] + channel, 0), blend);
      part.write(sums + channel, 0, multiply_add(weight, blend, part.read(sums + channel, 0)));
    });
  }
}

// Computes output (N, Q, C) from value (N, S, C), the table of K * L levels, locations (N, Q, P, K,
// 2) and weights (N, Q, P, K, L, G). All but the table are contiguous. Threads divide the queries.
CVOPS_KERNEL(aggregation_forward, const Context& context, Arg<kFloat, 3> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kWorking, 5> locations,
             Arg<kWorking, 6> weights, Arg<kSame, 3> output) {
  if (output.numel() == 0) return;
  const Problem p(value, shapes, starts, weights);
  dispatch_float_type(value.dtype, [&](auto stored) {
    using T = decltype(stored);
    using A = Working<T>;
    parallel_region(context, p.batch * p.queries, 1, p.work(), [&](WorkQueue& queue) {
      SampleIterator<T> iterator(p, value, locations);
      const Buffer<A> sums(p.channels);
      queue.for_each_range([&](int64_t query, int64_t, int64_t) {
        std::fill_n(sums.data(), p.channels, 0);
        iterator.for_each_sample(query, [&](const Sample<T>& sample) {
          add_sample(p, sample, weights.data<A>() + sample.index * p.groups, sums.data());
        });
        convert(sums.data(), output.data<T>() + query * p.channels, p.channels);
      });
    });
  });
}

// Writes the gradients of a sample's `weights` (G,), and adds to that of its location. Either
// gradient may be null.
template <typename T, typename A>
void differentiate_sample(const Problem& p, const Sample<T> sample, const A* weights, const A* grad,
                          A* grad_location, A* grad_weights) {
  const int64_t groups = p.groups, channels = p.group_channels;
  A x = 0, y = 0;
  for (int64_t group = 0; group < groups; ++group) {
    Vector<A> sums[kCorners] = {};
    for_each_vector<T>(channels, [&](auto part, int64_t offset) CVOPS_INLINE_LAMBDA {
      const int64_t channel = group * channels + offset;
      const Vector<A> upstream = part.read(grad + channel, 0);
      for (int c = 0; c < kCorners; ++c)
        sums[c] = multiply_add(upstream, part.read(sample.rows[c] + channel, 0), sums[c]);
    });
    A dots[kCorners] = {};
    add_lane_sums<A>(sums, dots);
    const attention::PointGradient<A> gradient(sample.cell, sample.level.height, sample.level.width,
                                               weights[group], dots);
    x += gradient.x, y += gradient.y;
    if (grad_weights) grad_weights[group] = gradient.weight;
  }
  if (grad_location) grad_location[0] += x, grad_location[1] += y;
}

// Computes the gradients of the locations and weights from grad (N, Q, C). Threads divide the
// queries.
CVOPS_KERNEL(aggregation_point_gradients, const Context& context, Arg<kFloat, 3> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kWorking, 5> locations,
             Arg<kWorking, 6> weights, Arg<kWorking, 3> grad,
             OptionalArg<kWorking, 5> grad_locations, OptionalArg<kWorking, 6> grad_weights) {
  const Problem p(value, shapes, starts, weights);
  dispatch_float_type(value.dtype, [&](auto stored) {
    using T = decltype(stored);
    using A = Working<T>;
    const auto at = [](const Tensor& gradient, int64_t offset) {
      return gradient ? gradient.data<A>() + offset : nullptr;
    };
    const int64_t weights_per_query = p.places * p.levels * p.groups;
    parallel_region(context, p.batch * p.queries, 1, p.work(), [&](WorkQueue& queue) {
      SampleIterator<T> iterator(p, value, locations);
      queue.for_each_range([&](int64_t query, int64_t, int64_t) {
        if (grad_locations) std::fill_n(at(grad_locations, query * 2 * p.places), 2 * p.places, 0);
        if (grad_weights)
          std::fill_n(at(grad_weights, query * weights_per_query), weights_per_query, 0);
        iterator.for_each_sample(query, [&](const Sample<T>& sample) {
          differentiate_sample(p, sample, weights.data<A>() + sample.index * p.groups,
                               grad.data<A>() + query * p.channels,
                               at(grad_locations, 2 * sample.place),
                               at(grad_weights, sample.index * p.groups));
        });
      });
    });
  });
}

// Computes the gradient of the groups [first, last) on one level of one image. `table_index`
// counts through (K, L).
template <typename A>
void write_level_gradient(const Problem& p, int64_t image, int64_t table_index, int64_t first,
                          int64_t last, const A* locations, const A* weights, const A* grad,
                          A* grad_value) {
  const Level level = p.table[table_index];
  const int64_t camera = table_index / p.levels, channels = p.group_channels;
  grad_value += image * p.pixels * p.channels;
  for (int64_t pixel = level.start; pixel < level.end(); ++pixel)
    std::fill_n(grad_value + pixel * p.channels + first * channels, (last - first) * channels, 0);
  const int64_t points = p.queries * p.points;
  for (int64_t point = image * points; point < (image + 1) * points; ++point) {
    const int64_t place = point * p.cameras + camera;
    const A x = locations[2 * place], y = locations[2 * place + 1];
    if (!attention::is_seen(x, y)) continue;
    const Cell<A> cell(x, y, level.height, level.width);
    const A* source = grad + point / p.points * p.channels;
    const A* own_weights = weights + (point * p.cameras * p.levels + table_index) * p.groups;
    for (int c = 0; c < kCorners; ++c) {
      if (!cell.has_corner(c, level.height, level.width)) continue;
      A* target = grad_value + corner_pixel(level, cell, c) * p.channels;
      const A bilinear = attention::bilinear_weight(c, cell.frac_y, cell.frac_x);
      for (int64_t group = first; group < last; ++group) {
        const Vector<A> factor = broadcast(bilinear * own_weights[group]);
        for_each_vector<A>(channels, [&](auto part, int64_t offset) CVOPS_INLINE_LAMBDA {
          const int64_t i = group * channels + offset;
          part.write(target + i, 0,
                     multiply_add(factor, part.read(source + i, 0), part.read(target + i, 0)));
        });
      }
    }
  }
}

// Computes grad_value (N, S, C) from grad (N, Q, C). A thread owns whole levels, or some groups of
// a level if there are few, so the order of summation is fixed even without `deterministic`.
CVOPS_KERNEL(aggregation_value_gradient, const Context& context, Arg<kFloat32Or64, 3> grad_value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSame, 5> locations,
             Arg<kSame, 6> weights, Arg<kSame, 3> grad, bool deterministic) {
  if (grad_value.numel() == 0) return;
  const Problem p(grad_value, shapes, starts, weights);
  const int64_t maps = p.cameras * p.levels;
  dispatch_working_type(grad.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, p.batch * maps, p.groups, p.work() + grad_value.numel(),
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t map, int64_t first, int64_t last) {
        write_level_gradient(p, map / maps, map % maps, first, last, locations.data<A>(),
                             weights.data<A>(), grad.data<A>(), grad_value.data<A>());
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

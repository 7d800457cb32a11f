// Reading features (B, C, N) at indices (B, M, K), with or without weights, and the adjoint.
#include <optional>

#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu {
namespace {

// One channel, or a vector of them. A strip turns its channels' rows into a table with an entry for
// each point, so that an index moves a whole entry.
template <typename T, bool Wide>
struct Strip {
  using A = Working<T>;
  using Entry = std::conditional_t<Wide, Vector<T>, A>;
  static constexpr int kChannels = Wide ? kLanes<T> : 1;
  int channels;

  void read(const T* rows, int64_t stride, Entry* entries, int count) const {
    A* target = reinterpret_cast<A*>(entries);
    if (channels < kChannels) std::fill_n(entries, count, Entry{});
    Wide ? copy_transposed(rows, stride, target, kChannels, channels, count)
         : convert(rows, target, count);
  }
  void write(const Entry* entries, int count, T* rows, int64_t stride) const {
    const A* source = reinterpret_cast<const A*>(entries);
    Wide ? copy_transposed(source, kChannels, rows, stride, count, channels)
         : convert(source, rows, count);
  }
};

constexpr int kRun = 128;  // of results, which stay in the first cache

template <typename A>
struct Terms {
  const int* indices;
  const A* weights;  // absent for a plain read, which has one term
  int64_t each;
};

template <typename S, typename T, typename A>
void read_points(S strip, const T* features, int points, Terms<A> terms, T* output, int64_t count,
                 typename S::Entry* table) {
  typename S::Entry run[kRun];
  strip.read(features, points, table, points);
  for (int64_t first = 0; first < count; first += kRun) {
    const int length = std::min<int64_t>(kRun, count - first);
    if (!terms.weights) {
      for (int i = 0; i < length; ++i) run[i] = table[terms.indices[first + i]];
    } else {
      for (int64_t i = 0, term = first * terms.each; i < length; ++i) {
        typename S::Entry sum{};
        for (const int64_t end = term + terms.each; term < end; ++term)
          sum += table[terms.indices[term]] * terms.weights[term];
        run[i] = sum;
      }
    }
    strip.write(run, length, output + first, count);
  }
}

template <typename S, typename T, typename A>
void add_to_points(S strip, T* sums, int points, Terms<A> terms, const T* grad, int64_t count,
                   typename S::Entry* table) {
  typename S::Entry run[kRun];
  std::fill_n(table, points, typename S::Entry{});
  for (int64_t first = 0; first < count; first += kRun) {
    const int length = std::min<int64_t>(kRun, count - first);
    strip.read(grad + first, count, run, length);
    for (int64_t i = 0, term = first * terms.each; i < length; ++i) {
      for (const int64_t end = term + terms.each; term < end; ++term)
        table[terms.indices[term]] += terms.weights ? run[i] * terms.weights[term] : run[i];
    }
  }
  strip.write(table, points, sums, points);
}

// Calls body(strip, its features, points, terms, its results, how many, table).
template <typename T, bool Wide, typename Body>
void for_each_strip(const Context& context, const Tensor& features, const Tensor& indices,
                    const Tensor& weight, const Tensor& results, Body body) {
  using S = Strip<T, Wide>;
  using A = Working<T>;
  const int64_t channels = features.sizes[1], points = features.sizes[2], count = results.sizes[2];
  const int64_t strips = ceil_div(channels, S::kChannels), each = weight ? weight.sizes[2] : 1;
  const int64_t work = 4 * (features.numel() + results.numel());
  in_parallel(context, features.sizes[0] * strips, 1, work, [&](WorkQueue& queue) {
    std::optional<Buffer<typename S::Entry>> table;
    queue.take([&](int64_t task, int64_t, int64_t) {
      if (!table) table.emplace(points);
      const int64_t cloud = task / strips, channel = task % strips * S::kChannels;
      const int64_t row = cloud * channels + channel, term = cloud * count * each;
      const Terms<A> terms{indices.data<int>() + term, weight ? weight.data<A>() + term : nullptr,
                           each};
      body(S{int(std::min<int64_t>(S::kChannels, channels - channel))},
           features.data<T>() + row * points, points, terms, results.data<T>() + row * count, count,
           table->data());
    });
  });
}

template <typename Body>
void with_strips(const Context& context, const Tensor& features, const Tensor& indices,
                 const Tensor& weight, const Tensor& results, Body body) {
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    // Turning the table pays if its vectors are half full, and are read about once each.
    if (2 * features.sizes[1] >= kLanes<T> &&
        2 * indices.numel() >= features.sizes[0] * features.sizes[2])
      return for_each_strip<T, true>(context, features, indices, weight, results, body);
    for_each_strip<T, false>(context, features, indices, weight, results, body);
  });
}

CVOPS_KERNEL(gather_points, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> output) {
  with_strips(context, features, indices, weight, output,
              [](auto... args) { read_points(args...); });
}

CVOPS_KERNEL(scatter_to_points, const Context& context, Arg<kFloat, 3> grad,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> sums,
             bool deterministic) {
  with_strips(context, sums, indices, weight, grad, [](auto... args) { add_to_points(args...); });
}

// Here channels come last: features (B, N, C) and grad (B, M, C).
CVOPS_KERNEL(weight_gradient, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 3> indices, Arg<kSame, 3> grad, Arg<kWorking, 3> sums) {
  const int64_t points = features.sizes[1], channels = features.sizes[2];
  const int64_t count = indices.sizes[1], each = indices.sizes[2];
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    in_parallel(context, indices.sizes[0], count * each, indices.numel() * channels,
                [&](WorkQueue& queue) {
      queue.take([&](int64_t cloud, int64_t first, int64_t last) {
        for (int64_t i = cloud * count * each + first; i < cloud * count * each + last; ++i) {
          const T* row = features.data<T>() + (cloud * points + indices.data<int>()[i]) * channels;
          const T* upstream = grad.data<T>() + i / each * channels;
          Vector<T> products{};
          for_each_vector<T>(channels, [&](auto part, int64_t c) {
            products += part.read(row + c, 0) * part.read(upstream + c, 0);
          });
          Working<T> sum = 0;
          for (int lane = 0; lane < kLanes<T>; ++lane) sum += products[lane];
          sums.data<Working<T>>()[i] = sum;
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

// Gathers features (B, C, N) at indices on the CPU, and scatter-adds the gradient back. A result is
// either one point's features (gather, grouping) or a weighted sum of K terms (three_interpolate).
//
// A task is one block of channels of one cloud, in both directions, so the backward pass needs no
// atomics. The thread transposes its block to channels-last, so that an index moves a whole SIMD
// vector of channels. The indices must be in range.
#include <optional>

#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu {
namespace {

// One channel, or with IsVector a SIMD vector of them. `read` and `write` convert between the
// channels' rows and an array with one Entry for each point.
template <typename T, bool IsVector>
struct ChannelBlock {
  using A = Working<T>;
  using Entry = std::conditional_t<IsVector, Vector<T>, A>;
  static constexpr int kChannels = IsVector ? kLanes<T> : 1;
  int channels;

  void read(const T* rows, int64_t stride, Entry* entries, int count) const {
    A* target = reinterpret_cast<A*>(entries);
    if (channels < kChannels) std::fill_n(entries, count, Entry{});
    IsVector ? copy_transposed(rows, stride, target, kChannels, channels, count)
             : convert(rows, target, count);
  }
  void write(const Entry* entries, int count, T* rows, int64_t stride) const {
    const A* source = reinterpret_cast<const A*>(entries);
    IsVector ? copy_transposed(source, kChannels, rows, stride, count, channels)
             : convert(source, rows, count);
  }
};

constexpr int kChunk = 128;  // Results are made this many at a time, to stay in the L1 cache.

template <typename A>
struct Terms {
  const int* indices;
  const A* weights;  // null for a plain gather, which has one term for each result
  int64_t terms_per_result;
};

template <typename S, typename T, typename A>
void gather_block(S channel_block, const T* features, int points, Terms<A> terms, T* output,
                  int64_t count, typename S::Entry* channels_last) {
  typename S::Entry chunk[kChunk];
  channel_block.read(features, points, channels_last, points);
  for (int64_t first = 0; first < count; first += kChunk) {
    const int length = std::min<int64_t>(kChunk, count - first);
    if (!terms.weights) {
      for (int i = 0; i < length; ++i) chunk[i] = channels_last[terms.indices[first + i]];
    } else {
      for (int64_t i = 0, term = first * terms.terms_per_result; i < length; ++i) {
        typename S::Entry sum{};
        for (const int64_t end = term + terms.terms_per_result; term < end; ++term)
          sum += channels_last[terms.indices[term]] * terms.weights[term];
        chunk[i] = sum;
      }
    }
    channel_block.write(chunk, length, output + first, count);
  }
}

template <typename S, typename T, typename A>
void scatter_add_block(S channel_block, T* sums, int points, Terms<A> terms, const T* grad,
                       int64_t count, typename S::Entry* channels_last) {
  typename S::Entry chunk[kChunk];
  std::fill_n(channels_last, points, typename S::Entry{});
  for (int64_t first = 0; first < count; first += kChunk) {
    const int length = std::min<int64_t>(kChunk, count - first);
    channel_block.read(grad + first, count, chunk, length);
    for (int64_t i = 0, term = first * terms.terms_per_result; i < length; ++i) {
      for (const int64_t end = term + terms.terms_per_result; term < end; ++term)
        channels_last[terms.indices[term]] +=
            terms.weights ? chunk[i] * terms.weights[term] : chunk[i];
    }
  }
  channel_block.write(channels_last, points, sums, points);
}

// Calls body(block, its features, N, its terms, its results, M, scratch for N entries) for each
// block of channels of each cloud, in parallel.
template <typename T, bool IsVector, typename Body>
void for_each_channel_block(const Context& context, const Tensor& features, const Tensor& indices,
                            const Tensor& weight, const Tensor& results, Body body) {
  using S = ChannelBlock<T, IsVector>;
  using A = Working<T>;
  const int64_t channels = features.sizes[1], points = features.sizes[2], count = results.sizes[2];
  const int64_t channel_blocks = ceil_div(channels, S::kChannels),
                terms_per_result = weight ? weight.sizes[2] : 1;
  const int64_t work = 4 * (features.numel() + results.numel());
  parallel_region(context, features.sizes[0] * channel_blocks, 1, work, [&](WorkQueue& queue) {
    std::optional<Buffer<typename S::Entry>> channels_last;
    queue.for_each_range([&](int64_t task, int64_t, int64_t) {
      if (!channels_last) channels_last.emplace(points);
      const int64_t cloud = task / channel_blocks, channel = task % channel_blocks * S::kChannels;
      const int64_t row = cloud * channels + channel, term = cloud * count * terms_per_result;
      const Terms<A> terms{indices.data<int>() + term, weight ? weight.data<A>() + term : nullptr,
                           terms_per_result};
      body(S{int(std::min<int64_t>(S::kChannels, channels - channel))},
           features.data<T>() + row * points, points, terms, results.data<T>() + row * count, count,
           channels_last->data());
    });
  });
}

template <typename Body>
void dispatch_channel_blocks(const Context& context, const Tensor& features, const Tensor& indices,
                             const Tensor& weight, const Tensor& results, Body body) {
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    // The transpose pays if its vectors are at least half full, and there is at least one read for
    // every two points.
    if (2 * features.sizes[1] >= kLanes<T> &&
        2 * indices.numel() >= features.sizes[0] * features.sizes[2])
      return for_each_channel_block<T, true>(context, features, indices, weight, results, body);
    for_each_channel_block<T, false>(context, features, indices, weight, results, body);
  });
}

// Computes `output` (B, C, M) from `features` (B, C, N) and `indices` (B, M), or `indices` and
// `weight` (B, M, K). All are contiguous.
CVOPS_KERNEL(gather_points, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> output) {
  dispatch_channel_blocks(context, features, indices, weight, output,
                          [](auto... args) { gather_block(args...); });
}

// The adjoint of gather_points: it computes `sums` (B, C, N) from `grad` (B, C, M). All are
// contiguous. The CPU is always deterministic.
CVOPS_KERNEL(scatter_to_points, const Context& context, Arg<kFloat, 3> grad,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> sums,
             bool deterministic) {
  dispatch_channel_blocks(context, sums, indices, weight, grad,
                          [](auto... args) { scatter_add_block(args...); });
}

// The gradient of the interpolation weights. Each of `sums` (B, M, K) is the dot product of a row
// of `features` (B, N, C), chosen by `indices` (B, M, K), and a row of `grad` (B, M, C). All are
// contiguous, with channels last. Threads divide the terms, and SIMD lanes the channels.
CVOPS_KERNEL(weight_gradient, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 3> indices, Arg<kSame, 3> grad, Arg<kWorking, 3> sums) {
  const int64_t points = features.sizes[1], channels = features.sizes[2];
  const int64_t count = indices.sizes[1], terms_per_result = indices.sizes[2];
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    parallel_region(context, indices.sizes[0], count * terms_per_result, indices.numel() * channels,
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t cloud, int64_t first, int64_t last) {
        for (int64_t i = cloud * count * terms_per_result + first;
             i < cloud * count * terms_per_result + last; ++i) {
          const T* row = features.data<T>() + (cloud * points + indices.data<int>()[i]) * channels;
          const T* upstream = grad.data<T>() + i / terms_per_result * channels;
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

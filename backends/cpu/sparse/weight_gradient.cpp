// For each tap, the product of the pairs' features and gradients. A task has a range of rows and as
// many taps as its cache holds sums for.
#include "cpu/core/matrix.h"
#include "cpu/sparse/tap_lists.h"

namespace cvops::cpu {
namespace {

constexpr int kPairsAtOnce = 64;

template <typename A>
void add_products(const Context& context, const Tensor& features, const Tensor& grad,
                  const Tensor& table, const Tensor& result) {
  constexpr int64_t kCachedSums = 1 << 16, kAhead = 8;
  const int64_t taps = result.sizes[0], inputs = result.sizes[1], outputs = result.sizes[2];
  const int64_t padded = whole_vectors<A>(outputs), rows = table.sizes[0],
                of_a_tap = inputs * padded;
  const int64_t tasks = 4 * context.threads, tiles = ceil_div(rows, TapLists::kMaxRows);
  // The ranges' sums take no more memory than the gradient does.
  const int64_t most_ranges = std::max<int64_t>(std::min(tiles, rows / (taps * inputs)), 1);
  const int taps_a_task = std::clamp<int64_t>(
      std::min(kCachedSums / of_a_tap, taps * most_ranges / tasks), 1, TapLists::kMaxTaps);
  const int64_t groups = ceil_div(taps, taps_a_task);
  const int64_t ranges = std::min(ceil_div(tasks, groups), most_ranges);
  const Buffer<A> sums(ranges * taps * of_a_tap);
  in_parallel(context, ranges * groups, 1, (rows + 1) * result.numel(), [&](WorkQueue& queue) {
    TapLists lists(table, features.sizes[0]);
    const int at_once = std::clamp<int64_t>(rows, 1, kPairsAtOnce);
    const int64_t left_stride = whole_vectors<A>(inputs) | kLanes<A>;
    const Buffer<A> left(at_once * left_stride), right(at_once * padded);
    const int64_t panel = std::min<int64_t>(kPanelWidth<A>, padded);
    queue.take([&](int64_t task, int64_t, int64_t) {
      const int64_t range = task / groups, first_tap = task % groups * taps_a_task;
      const int listed = std::min<int64_t>(taps_a_task, taps - first_tap);
      A* own = sums.data() + (range * taps + first_tap) * of_a_tap;
      std::fill_n(own, listed * of_a_tap, 0);
      for (int64_t tile = tiles * range / ranges; tile < tiles * (range + 1) / ranges; ++tile) {
        const int64_t first_row = tile * TapLists::kMaxRows;
        lists.build(first_row, std::min<int64_t>(TapLists::kMaxRows, rows - first_row), first_tap,
                    listed);
        for (int tap = 0; tap < listed; ++tap) {
          const TapLists::Pair* pairs = lists[tap];
          for (int first = 0, all = lists.count(tap); first < all; first += at_once) {
            const int count = std::min(at_once, all - first);
            for (int i = 0; i < count; ++i) {
              const int source = pairs[first + i].source, row = pairs[first + i].row;
              const int later = pairs[std::min<int>(first + i + kAhead, all - 1)].source;
              prefetch(features.data<A>() + later * inputs, std::min<int64_t>(inputs, 64));
              convert(features.data<A>() + source * inputs, left.data() + i * left_stride, inputs);
              for_each_vector<A>(outputs, [&](auto part, int64_t c) {
                store(right.data() + i * padded + c,
                      part.read(grad.data<A>() + (first_row + row) * outputs + c, 0));
              });
            }
            gemm<A>({int(inputs), int(outputs), count, left.data(), 1, left_stride, right.data(),
                     padded, panel, own + tap * of_a_tap, padded, true});
          }
        }
      }
    });
  });
  for_each_in_parallel(context, taps * inputs, ranges * result.numel(), [&](int64_t row) {
    for_each_vector<A>(outputs, [&](auto part, int64_t c) {
      Vector<A> total{};
      for (int64_t range = 0; range < ranges; ++range)
        total += load(sums.data() + range * taps * of_a_tap + row * padded + c);
      part.write(result.data<A>() + row * outputs + c, 0, total);
    });
  });
}

// All of the working dtype.
CVOPS_KERNEL(sparse_weight_gradient, const Context& context, Arg<kWideFloat, 2> features,
             Arg<kSame, 2> grad, Arg<kInt32, 2> table, Arg<kSame, 3> result) {
  if (result.numel() == 0) return;
  with_working_type(features.dtype, [&](auto number) {
    add_products<decltype(number)>(context, features, grad, table, result);
  });
}

}  // namespace
}  // namespace cvops::cpu

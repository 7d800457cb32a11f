// The weight gradient of a sparse convolution on the CPU. For each kernel offset (tap) it is the
// GEMM features^T x grad over that tap's pairs.
//
// A task takes a range of output rows, and as many taps as its cache can hold accumulators for. It
// gathers up to 64 pairs' rows into two dense buffers and calls `gemm` on them. Each range has its
// own partial sums, which a last pass adds in order, so no atomics are needed.
#include "cpu/core/matrix.h"
#include "cpu/sparse/pair_lists.h"

namespace cvops::cpu {
namespace {

constexpr int kPairsPerGemm = 64;

template <typename A>
void compute_weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                             const Tensor& rulebook, const Tensor& result) {
  constexpr int64_t kMaxAccumulators = 1 << 16, kPrefetchDistance = 8;
  const int64_t taps = result.sizes[0], in_channels = result.sizes[1],
                out_channels = result.sizes[2];
  const int64_t padded_channels = round_up_to_lanes<A>(out_channels), rows = rulebook.sizes[0],
                sums_per_tap = in_channels * padded_channels;
  const int64_t tasks = 4 * context.threads, tiles = ceil_div(rows, PairLists::kMaxRows);
  // The number of ranges is capped so that their partial sums are no larger than `grad`.
  const int64_t max_ranges = std::max<int64_t>(std::min(tiles, rows / (taps * in_channels)), 1);
  const int taps_per_task = std::clamp<int64_t>(
      std::min(kMaxAccumulators / sums_per_tap, taps * max_ranges / tasks), 1, PairLists::kMaxTaps);
  const int64_t tap_groups = ceil_div(taps, taps_per_task);
  const int64_t ranges = std::min(ceil_div(tasks, tap_groups), max_ranges);
  const Buffer<A> sums(ranges * taps * sums_per_tap);
  parallel_region(context, ranges * tap_groups, 1, (rows + 1) * result.numel(),
                  [&](WorkQueue& queue) {
    PairLists lists(rulebook, features.sizes[0]);
    const int pairs_per_gemm = std::clamp<int64_t>(rows, 1, kPairsPerGemm);
    const int64_t features_stride = round_up_to_lanes<A>(in_channels) | kLanes<A>;
    const Buffer<A> gathered_features(pairs_per_gemm * features_stride),
        gathered_grad(pairs_per_gemm * padded_channels);
    const int64_t panel = std::min<int64_t>(kPanelWidth<A>, padded_channels);
    queue.for_each_range([&](int64_t task, int64_t, int64_t) {
      const int64_t range = task / tap_groups, first_tap = task % tap_groups * taps_per_task;
      const int tap_count = std::min<int64_t>(taps_per_task, taps - first_tap);
      A* task_sums = sums.data() + (range * taps + first_tap) * sums_per_tap;
      std::fill_n(task_sums, tap_count * sums_per_tap, 0);
      for (int64_t tile = tiles * range / ranges; tile < tiles * (range + 1) / ranges; ++tile) {
        const int64_t first_row = tile * PairLists::kMaxRows;
        lists.build(first_row, std::min<int64_t>(PairLists::kMaxRows, rows - first_row), first_tap,
                    tap_count);
        for (int tap = 0; tap < tap_count; ++tap) {
          const PairLists::Pair* pairs = lists[tap];
          for (int first = 0, pair_count = lists.count(tap); first < pair_count;
               first += pairs_per_gemm) {
            const int count = std::min(pairs_per_gemm, pair_count - first);
            for (int i = 0; i < count; ++i) {
              const int in_row = pairs[first + i].in_row, row = pairs[first + i].row;
              const int prefetched_row =
                  pairs[std::min<int>(first + i + kPrefetchDistance, pair_count - 1)].in_row;
              prefetch(features.data<A>() + prefetched_row * in_channels,
                       std::min<int64_t>(in_channels, 64));
              convert(features.data<A>() + in_row * in_channels,
                      gathered_features.data() + i * features_stride, in_channels);
              for_each_vector<A>(out_channels, [&](auto part, int64_t c) {
                store(gathered_grad.data() + i * padded_channels + c,
                      part.read(grad.data<A>() + (first_row + row) * out_channels + c, 0));
              });
            }
            gemm<A>({int(in_channels), int(out_channels), count, gathered_features.data(), 1,
                     features_stride, gathered_grad.data(), padded_channels, panel,
                     task_sums + tap * sums_per_tap, padded_channels, true});
          }
        }
      }
    });
  });
  parallel_for(context, taps * in_channels, ranges * result.numel(), [&](int64_t row) {
    for_each_vector<A>(out_channels, [&](auto part, int64_t c) {
      Vector<A> total{};
      for (int64_t range = 0; range < ranges; ++range)
        total += load(sums.data() + range * taps * sums_per_tap + row * padded_channels + c);
      part.write(result.data<A>() + row * out_channels + c, 0, total);
    });
  });
}

// Computes `result` (K, I, O) from `features` (N, I), `grad` (M, O) and `rulebook` (M, K). All are
// contiguous.
CVOPS_KERNEL(sparse_weight_gradient, const Context& context, Arg<kFloat32Or64, 2> features,
             Arg<kSame, 2> grad, Arg<kInt32, 2> rulebook, Arg<kSame, 3> result) {
  if (result.numel() == 0) return;
  dispatch_working_type(features.dtype, [&](auto number) {
    compute_weight_gradient<decltype(number)>(context, features, grad, rulebook, result);
  });
}

}  // namespace
}  // namespace cvops::cpu

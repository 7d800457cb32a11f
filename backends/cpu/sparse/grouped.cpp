// Direct sparse convolution for narrow groups on the CPU, and the gradient of its weights.
//
// A narrow group's matrix is too small for a GEMM, so SIMD lanes run along the groups instead. The
// plan transposes the operands to make that their last axis, which a depthwise layer's already
// is. As in convolution.cpp, a thread takes a tile of output rows and lists each tap's pairs in it.
#include <cmath>

#include "common/sparse/geometry.h"
#include "cpu/core/matrix.h"
#include "cpu/sparse/pair_lists.h"

namespace cvops::cpu {
namespace {

using Pair = PairLists::Pair;
constexpr int kPrefetchDistance = 8;

// Returns the rows of a tile, which is small enough to stay in cache and to keep all threads busy.
int rows_per_tile(const Context& context, int64_t rows, int64_t channels) {
  constexpr int64_t kTileValues = 1 << 15, kFewestRows = 32;
  const int64_t most = std::min(kTileValues / channels, ceil_div(rows, 2 * context.threads));
  return std::clamp<int64_t>(most, std::clamp<int64_t>(rows, 1, kFewestRows), PairLists::kMaxRows);
}

// Calls body(tap, its first pair, the end of its pairs) for each tap that has pairs in a tile.
// Returns whether the tile has a bad site.
template <typename Body>
bool for_each_tap(PairLists& lists, int64_t first_row, int rows, int64_t taps, const Body& body) {
  bool has_bad_site = false;
  for (int64_t first_tap = 0; first_tap < taps; first_tap += PairLists::kMaxTaps) {
    const int count = std::min<int64_t>(PairLists::kMaxTaps, taps - first_tap);
    has_bad_site |= lists.build(first_row, rows, first_tap, count);
    for (int tap = 0; tap < count; ++tap) {
      if (lists.count(tap)) body(first_tap + tap, lists[tap], lists[tap] + lists.count(tap));
    }
  }
  return has_bad_site;
}

// Adds one tap's products to one output of each group. `weights` are (inputs, groups), and the rows
// of `sums` are padded to whole vectors.
template <typename A>
CVOPS_NOINLINE void add_products(const A* features, const A* weights, int64_t inputs,
                                 int64_t groups, const Pair* first, const Pair* end, A* sums,
                                 int64_t sums_stride) {
  for_each_block<A>(groups, [&](auto block, int64_t group) CVOPS_INLINE_LAMBDA {
    for (const Pair* pair = first; pair < end; ++pair) {
      const int later_row = std::min(pair + kPrefetchDistance, end - 1)->in_row;
      prefetch(features + later_row * (inputs * groups) + group, block.kVectors * kLanes<A>);
      A* target = as_base_address(sums + pair->row * sums_stride + group);
      const A *x = features + pair->in_row * (inputs * groups) + group, *w = weights + group;
      Vector<A> totals[block.kVectors];
      for (int v = 0; v < block.kVectors; ++v) totals[v] = load(target + v * kLanes<A>);
      for (int64_t i = 0; i < inputs; ++i, x += groups, w += groups) {
        for (int v = 0; v < block.kVectors; ++v)
          totals[v] = multiply_add(block.read(x, v), block.read(w, v), totals[v]);
      }
      for (int v = 0; v < block.kVectors; ++v) store(target + v * kLanes<A>, totals[v]);
    }
  });
}

template <typename A>
void convolve(const Context& context, const Tensor& features, const Tensor& weight, const A* bias,
              const Tensor& rulebook, const Tensor& output, bool is_mirrored) {
  const int64_t taps = weight.sizes[0], outputs = weight.sizes[1], inputs = weight.sizes[2],
                groups = weight.sizes[3], rows = output.sizes[0];
  const int64_t padded_groups = round_up_to_lanes<A>(groups), stride = outputs * padded_groups;
  const int tile_rows = rows_per_tile(context, rows, stride);
  prefault_output(context, output);
  parallel_region(context, ceil_div(rows, tile_rows), 1, rows * (weight.numel() + stride),
                  [&](WorkQueue& queue) {
    PairLists lists(rulebook, features.sizes[0]);
    const Buffer<A> sums(tile_rows * stride);  // (row, output, group)
    queue.for_each_range([&](int64_t tile, int64_t, int64_t) {
      const int64_t first_row = tile * tile_rows;
      const int count = std::min<int64_t>(tile_rows, rows - first_row);
      std::fill_n(sums.data(), count * stride, 0);
      const bool has_bad_site = for_each_tap(lists, first_row, count, taps,
                                             [&](int64_t tap, const Pair* first, const Pair* end) {
        const A* weights =
            weight.data<A>() + (is_mirrored ? taps - 1 - tap : tap) * outputs * inputs * groups;
        for (int64_t j = 0; j < outputs; ++j)
          add_products(features.data<A>(), weights + j * inputs * groups, inputs, groups, first,
                       end, sums.data() + j * padded_groups, stride);
      });
      for (int64_t row = first_row; row < first_row + count; ++row) {
        const int* entries = rulebook.data<int>() + row * taps;
        const A* row_sums = sums.data() + (row - first_row) * stride;
        A* target = output.data<A>() + row * groups * outputs;
        if (outputs == 1) convert(row_sums, target, groups);
        for (int64_t j = 0; j < outputs && outputs > 1; ++j) {
          for (int64_t group = 0; group < groups; ++group)
            target[group * outputs + j] = row_sums[j * padded_groups + group];
        }
        for (int64_t c = 0; c < groups * outputs && bias; ++c) target[c] += bias[c];
        if (has_bad_site && !is_mirrored &&
            *std::min_element(entries, entries + taps) < sparse::kNoPair)
          std::fill_n(target, groups * outputs, NAN);
      }
    });
  });
}

// Adds to `sums` (groups) the products of one input and one output of each group, over the pairs.
template <typename A>
CVOPS_NOINLINE void sum_products(const A* features, int64_t in_channels, const A* grad,
                                 int64_t out_channels, int64_t groups, const Pair* first,
                                 const Pair* end, A* sums) {
  for_each_block<A>(groups, [&](auto block, int64_t group) CVOPS_INLINE_LAMBDA {
    Vector<A> totals[block.kVectors] = {};
    for (const Pair* pair = first; pair < end; ++pair) {
      const A* x = as_base_address(features + pair->in_row * in_channels + group);
      const A* upstream = as_base_address(grad + pair->row * out_channels + group);
      for (int v = 0; v < block.kVectors; ++v)
        totals[v] = multiply_add(block.read(x, v), block.read(upstream, v), totals[v]);
    }
    for (int v = 0; v < block.kVectors; ++v)
      block.write(sums + group, v, block.read(sums + group, v) + totals[v]);
  });
}

// Each range of tiles has its own partial sums, which a last pass adds in order.
template <typename A>
void compute_weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                             const Tensor& rulebook, const Tensor& result) {
  const int64_t taps = result.sizes[0], outputs = result.sizes[1], inputs = result.sizes[2],
                groups = result.sizes[3], rows = rulebook.sizes[0], count = result.numel();
  const int64_t in_channels = inputs * groups, out_channels = outputs * groups,
                sums_per_tap = outputs * in_channels;
  const int64_t tile_rows = rows_per_tile(context, rows, out_channels),
                tiles = ceil_div(rows, tile_rows);
  // The number of ranges is capped so that their partial sums are no larger than `grad`.
  const int64_t ranges =
      std::min({tiles, int64_t(4) * context.threads, ceil_div(rows, taps * inputs)});
  const Buffer<A> sums(ranges * count);
  parallel_region(context, ranges, 1, rows * count, [&](WorkQueue& queue) {
    PairLists lists(rulebook, features.sizes[0]);
    queue.for_each_range([&](int64_t range, int64_t, int64_t) {
      std::fill_n(sums.data() + range * count, count, 0);
      for (int64_t tile = tiles * range / ranges; tile < tiles * (range + 1) / ranges; ++tile) {
        const int64_t first_row = tile * tile_rows;
        for_each_tap(lists, first_row, std::min(tile_rows, rows - first_row), taps,
                     [&](int64_t tap, const Pair* first, const Pair* end) {
          A* target = sums.data() + range * count + tap * sums_per_tap;
          for (int64_t j = 0; j < outputs; ++j) {
            const A* upstream = grad.data<A>() + first_row * out_channels + j * groups;
            for (int64_t i = 0; i < inputs; ++i, target += groups)
              sum_products(features.data<A>() + i * groups, in_channels, upstream, out_channels,
                           groups, first, end, target);
          }
        });
      }
    });
  });
  parallel_for(context, taps, (ranges + 1) * count, [&](int64_t tap) {
    for_each_vector<A>(sums_per_tap, [&](auto part, int64_t c) {
      Vector<A> total{};
      for (int64_t range = 0; range < ranges; ++range)
        total += part.read(sums.data() + range * count + tap * sums_per_tap + c, 0);
      part.write(result.data<A>() + tap * sums_per_tap + c, 0, total);
    });
  });
}

// For G groups of I inputs and O outputs each, computes `output` (M, G * O) from `features`
// (N, I, G), `weight` (K, O, I, G), `bias` (G * O) and `rulebook` (M, K). All are contiguous.
// `is_mirrored` reverses the weight's taps. A kBadSite entry makes its row NaN, unless the call is
// mirrored.
CVOPS_KERNEL(sparse_grouped_conv, const Context& context, Arg<kFloat32Or64, 3> features,
             Arg<kSame, 4> weight, OptionalArg<kSame, 1> bias, Arg<kInt32, 2> rulebook,
             Arg<kSame, 2> output, bool is_mirrored) {
  if (output.numel() == 0) return;
  dispatch_working_type(features.dtype, [&](auto number) {
    using A = decltype(number);
    convolve<A>(context, features, weight, bias.data<A>(), rulebook, output, is_mirrored);
  });
}

// Computes `result` (K, O, I, G) from `features` (N, I, G), `grad` (M, O, G) and `rulebook` (M, K).
// All are contiguous.
CVOPS_KERNEL(sparse_grouped_weight_gradient, const Context& context, Arg<kFloat32Or64, 3> features,
             Arg<kSame, 3> grad, Arg<kInt32, 2> rulebook, Arg<kSame, 4> result) {
  if (result.numel() == 0) return;
  dispatch_working_type(features.dtype, [&](auto number) {
    compute_weight_gradient<decltype(number)>(context, features, grad, rulebook, result);
  });
}

// Transposes contiguous `rows` (N, G, C) into `result` (N, C, G). These matrices are too small for
// the tiles of `transposed`, and a general strided copy would spend most of its time on addresses.
CVOPS_KERNEL(put_groups_last, const Context& context, Arg<kFloat32Or64, 3> rows,
             Arg<kSame, 3> result) {
  const int64_t groups = rows.sizes[1], channels = rows.sizes[2];
  dispatch_working_type(rows.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, 1, rows.sizes[0], 4 * rows.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
        A* target = result.data<A>() + first * groups * channels;
        for (int64_t row = first; row < last; ++row) {
          const A* source = rows.data<A>() + row * groups * channels;
          for (int64_t c = 0; c < channels; ++c) {
            for (int64_t group = 0; group < groups; ++group)
              *target++ = source[group * channels + c];
          }
        }
      });
    });
  });
}

// Says whether a contiguous tensor has a NaN.
CVOPS_KERNEL(find_nan, const Context& context, Arg<kFloat32Or64, 2> values, int64_t& is_found) {
  std::atomic<bool> has_nan{false};
  dispatch_working_type(values.dtype, [&](auto number) {
    const auto* data = values.data<const decltype(number)>();
    parallel_region(context, 1, values.numel(), values.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
        int any = 0;
        for (int64_t i = first; i < last; ++i) any |= data[i] != data[i];
        if (any) has_nan = true;
      });
    });
  });
  is_found = has_nan;
}

}  // namespace
}  // namespace cvops::cpu

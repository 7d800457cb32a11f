// A thread takes a tile of output rows. For each tap it multiplies just the rows that have a pair,
// read where they lie, and adds them to sums that stay in its cache.
#include <cmath>

#include "cpu/core/matrix.h"
#include "cpu/core/transpose.h"
#include "cpu/sparse/tap_lists.h"

namespace cvops::cpu {
namespace {

using Pair = TapLists::Pair;

template <typename A>
struct Operands {
  const A* features;
  int64_t depth;
  A* sums;
  int64_t sums_stride;
};

template <int Vectors, typename A>
CVOPS_NOINLINE void multiply_pairs(const Operands<A> o, const Pair* pairs, int count,
                                   const A* panel, bool is_first_visit) {
  constexpr int kRows = 2 * Vectors <= kBlockVectors ? 8 : kBlockRows;
  for (const Pair* end = pairs + count; pairs < end; pairs += kRows) {
    const A* rows[kRows];
    Vector<A> sums[kRows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      rows[i] = o.features + pairs[i].source * o.depth;
      if (is_first_visit)
        prefetch(o.features + pairs[kRows + i].source * o.depth, std::min<int64_t>(o.depth, 64));
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector<A>{};
    }
    const A* weights = panel;
#pragma GCC unroll 4
    for (int64_t k = 0; k < o.depth; ++k, weights += Vectors * kLanes<A>) {
      Vector<A> factors[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) factors[j] = load(weights + j * kLanes<A>);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = multiply_add(broadcast(rows[i][k]), factors[j], sums[i][j]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      A* target = o.sums + pairs[i].row * o.sums_stride;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j)
        store(target + j * kLanes<A>, load(target + j * kLanes<A>) + sums[i][j]);
    }
  }
}

template <int Vectors = kBlockVectors, typename A, typename... Rest>
void multiply_panel(int vectors, const Operands<A>& operands, Rest... rest) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_panel<Vectors - 1>(vectors, operands, rest...);
  }
  multiply_pairs<Vectors>(operands, rest...);
}

// (tap, panel, input channel, the panel's columns), padded with zeros to whole vectors.
template <typename A>
Buffer<A> in_panels(const Context& context, const Tensor& weight, bool is_mirrored) {
  const int64_t taps = weight.sizes[0], depth = weight.sizes[1], columns = weight.sizes[2];
  const int64_t padded = whole_vectors<A>(columns), *strides = weight.strides;
  Buffer<A> panels(taps * depth * padded);
  for_each_in_parallel(context, taps, 4 * weight.numel(), [&](int64_t tap) {
    const A* source = weight.data<A>() + (is_mirrored ? taps - 1 - tap : tap) * strides[0];
    A* target = panels.data() + tap * depth * padded;
    for (int64_t first = 0; first < padded; first += kPanelWidth<A>) {
      const int64_t width = std::min<int64_t>(kPanelWidth<A>, padded - first);
      const int64_t given = std::min(width, columns - first);
      const A* corner = source + first * strides[2];
      if (given < width) std::fill_n(target, depth * width, 0);
      if (strides[1] == 1 && depth <= INT32_MAX) {
        copy_transposed(corner, strides[2], target, width, given, depth);
      } else {
        for (int64_t k = 0; k < depth; ++k) {
          for (int64_t c = 0; c < given; ++c)
            target[k * width + c] = corner[k * strides[1] + c * strides[2]];
        }
      }
      target += depth * width;
    }
  });
  return panels;
}

template <typename A>
void convolve(const Context& context, const Tensor& features, const Tensor& weight, const A* bias,
              const Tensor& table, const Tensor& output, bool is_mirrored) {
  constexpr int64_t kCachedSums = 1 << 16;
  const int64_t taps = weight.sizes[0], depth = weight.sizes[1], columns = weight.sizes[2];
  const int64_t padded = whole_vectors<A>(columns), rows = output.sizes[0];
  const int tile =
      std::clamp<int64_t>(std::min(kCachedSums / padded, ceil_div(rows, 2 * context.threads)),
                          std::min<int64_t>(rows, 48), TapLists::kMaxRows);
  const Buffer<A> panels = in_panels<A>(context, weight, is_mirrored);
  prepare_output(context, output);
  in_parallel(context, ceil_div(rows, tile), 1, rows * weight.numel(), [&](WorkQueue& queue) {
    TapLists lists(table, features.sizes[0]);
    const Buffer<A> sums((tile + 1) * padded);  // the last row takes what pads a list
    queue.take([&](int64_t task, int64_t, int64_t) {
      const int64_t first = task * tile;
      const int count = std::min<int64_t>(tile, rows - first);
      bool has_bad_site = false;
      std::fill_n(sums.data(), (tile + 1) * padded, 0);
      for (int64_t first_tap = 0; first_tap < taps; first_tap += TapLists::kMaxTaps) {
        const int listed = std::min<int64_t>(TapLists::kMaxTaps, taps - first_tap);
        has_bad_site |= lists.build(first, count, first_tap, listed);
        for (int tap = 0; tap < listed; ++tap) {
          const int pairs = lists.count(tap);
          if (pairs)
            std::fill_n(lists[tap] + pairs, TapLists::kSpare, Pair{lists[tap]->source, tile});
          for (int64_t c = 0; c < padded && pairs; c += kPanelWidth<A>) {
            multiply_panel(std::min<int64_t>((padded - c) / kLanes<A>, kBlockVectors),
                           Operands<A>{features.data<A>(), depth, sums.data() + c, padded},
                           lists[tap], pairs,
                           panels.data() + ((first_tap + tap) * padded + c) * depth, c == 0);
          }
        }
      }
      for (int64_t row = first; row < first + count; ++row) {
        const int* entries = table.data<int>() + row * taps;
        const bool is_bad =
            has_bad_site && !is_mirrored && *std::min_element(entries, entries + taps) < -1;
        for_each_vector<A>(columns, [&](auto part, int64_t c) {
          Vector<A> values = load(sums.data() + (row - first) * padded + c);
          if (bias) values += part.read(bias + c, 0);
          part.write(output.data<A>() + row * columns + c, 0, is_bad ? broadcast(A(NAN)) : values);
        });
      }
    });
  });
}

// All of the working dtype. Mirrored, it is the gradient of a symmetric table's features.
CVOPS_KERNEL(sparse_conv, const Context& context, Arg<kWideFloat, 2> features, Arg<kSame, 3> weight,
             OptionalArg<kSame, 1> bias, Arg<kInt32, 2> table, Arg<kSame, 2> output,
             bool is_mirrored) {
  if (output.numel() == 0) return;
  with_working_type(features.dtype, [&](auto number) {
    using A = decltype(number);
    convolve<A>(context, features, weight, bias.data<A>(), table, output, is_mirrored);
  });
}

}  // namespace
}  // namespace cvops::cpu

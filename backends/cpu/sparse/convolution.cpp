// Sparse convolution on the CPU, as a fused gather-GEMM-scatter.
//
// A task is a tile of output rows, so no two threads write the same row. The thread turns the
// tile's part of the rulebook into a list of pairs for each kernel offset (tap). It multiplies only
// the input rows in that list, reading them in place, and adds the products to accumulators that
// stay in its cache. SIMD lanes run along the output channels.
#include <cmath>

#include "cpu/core/matrix.h"
#include "cpu/core/transpose.h"
#include "cpu/sparse/pair_lists.h"

namespace cvops::cpu {
namespace {

using Pair = PairLists::Pair;

template <typename A>
struct Operands {
  const A* features;
  int64_t in_channels;
  A* sums;
  int64_t sums_stride;
};

// The GEMM microkernel. It multiplies kRows input rows at a time by one panel of a tap's weights,
// with the sums in registers, and adds those to the rows' accumulators. It reads past `count`, so
// the list must be padded.
template <int Vectors, typename A>
CVOPS_NOINLINE void gather_gemm_scatter(const Operands<A> o, const Pair* pairs, int count,
                                        const A* panel, bool should_prefetch) {
  constexpr int kRows = 2 * Vectors <= kBlockVectors ? 8 : kBlockRows;
  for (const Pair* end = pairs + count; pairs < end; pairs += kRows) {
    const A* rows[kRows];
    Vector<A> sums[kRows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      rows[i] = o.features + pairs[i].in_row * o.in_channels;
      if (should_prefetch)
        prefetch(o.features + pairs[kRows + i].in_row * o.in_channels,
                 std::min<int64_t>(o.in_channels, 64));
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector<A>{};
    }
    const A* weights = panel;
    int64_t k = 0;
#ifdef __aarch64__
    if constexpr (std::is_same_v<A, float>) {
      for (; k + 4 <= o.in_channels; k += 4, weights += 4 * Vectors * kLanes<A>)
        multiply_four_steps(sums, rows, k, weights, Vectors * kLanes<A>);
    }
#endif
#pragma GCC unroll 4
    for (; k < o.in_channels; ++k, weights += Vectors * kLanes<A>) {
      Vector<A> weight_vectors[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) weight_vectors[j] = load(weights + j * kLanes<A>);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = multiply_add(broadcast(rows[i][k]), weight_vectors[j], sums[i][j]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      A* target = as_base_address(o.sums + pairs[i].row * o.sums_stride);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j)
        store(target + j * kLanes<A>, load(target + j * kLanes<A>) + sums[i][j]);
    }
  }
}

// Calls the microkernel that is compiled for a panel of this many vectors.
template <int Vectors = kBlockVectors, typename A, typename... Rest>
void dispatch_panel_width(int vectors, const Operands<A>& operands, Rest... rest) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return dispatch_panel_width<Vectors - 1>(vectors, operands, rest...);
  }
  gather_gemm_scatter<Vectors>(operands, rest...);
}

// Packs the weights as (tap, panel, input channel, output channel within the panel), so that the
// microkernel reads them in sequence. The output channels are padded with zeros to whole vectors.
template <typename A>
Buffer<A> pack_weights(const Context& context, const Tensor& weight, bool is_mirrored) {
  const int64_t taps = weight.sizes[0], in_channels = weight.sizes[1],
                out_channels = weight.sizes[2];
  const int64_t padded_channels = round_up_to_lanes<A>(out_channels), *strides = weight.strides;
  Buffer<A> panels(taps * in_channels * padded_channels);
  parallel_for(context, taps, 4 * weight.numel(), [&](int64_t tap) {
    const A* source = weight.data<A>() + (is_mirrored ? taps - 1 - tap : tap) * strides[0];
    A* target = panels.data() + tap * in_channels * padded_channels;
    for (int64_t first = 0; first < padded_channels; first += kPanelWidth<A>) {
      const int64_t width = std::min<int64_t>(kPanelWidth<A>, padded_channels - first);
      const int64_t valid_columns = std::min(width, out_channels - first);
      const A* panel_source = source + first * strides[2];
      if (valid_columns < width) std::fill_n(target, in_channels * width, 0);
      if (strides[1] == 1 && in_channels <= INT32_MAX) {
        copy_transposed(panel_source, strides[2], target, width, valid_columns, in_channels);
      } else {
        for (int64_t k = 0; k < in_channels; ++k) {
          for (int64_t c = 0; c < valid_columns; ++c)
            target[k * width + c] = panel_source[k * strides[1] + c * strides[2]];
        }
      }
      target += in_channels * width;
    }
  });
  return panels;
}

// What happens to a sum before it is stored. Each pointer may be null.
template <typename A>
struct Epilogue {
  const A *scales, *shifts, *residual;
  A negative_slope;

  template <typename Part>
  Vector<A> apply(Vector<A> sums, Part part, int64_t row_start, int64_t channel) const {
    if (scales) sums *= part.read(scales + channel, 0);
    if (shifts) sums += part.read(shifts + channel, 0);
    if (residual) sums += part.read(residual + row_start + channel, 0);
    if (negative_slope == 1) return sums;
    return sums < 0 ? negative_slope == 0 ? Vector<A>{} : sums * negative_slope : sums;
  }
};

template <typename A>
void convolve(const Context& context, const Tensor& features, const Tensor& weight,
              Epilogue<A> epilogue, const Tensor& rulebook, const Tensor& output,
              bool is_mirrored) {
  constexpr int64_t kMaxAccumulators = 1 << 16;
  const int64_t taps = weight.sizes[0], in_channels = weight.sizes[1],
                out_channels = weight.sizes[2];
  const int64_t padded_channels = round_up_to_lanes<A>(out_channels), rows = output.sizes[0];
  const int tile_rows = std::clamp<int64_t>(
      std::min(kMaxAccumulators / padded_channels, ceil_div(rows, 2 * context.threads)),
      std::min<int64_t>(rows, 48), PairLists::kMaxRows);
  const Buffer<A> panels = pack_weights<A>(context, weight, is_mirrored);
  prefault_output(context, output);
  parallel_region(context, ceil_div(rows, tile_rows), 1, rows * weight.numel(),
                  [&](WorkQueue& queue) {
    PairLists lists(rulebook, features.sizes[0]);
    const Buffer<A> sums((tile_rows + 1) * padded_channels);  // The last row is for padding.
    queue.for_each_range([&](int64_t task, int64_t, int64_t) {
      const int64_t first = task * tile_rows;
      const int count = std::min<int64_t>(tile_rows, rows - first);
      bool has_bad_site = false;
      std::fill_n(sums.data(), (tile_rows + 1) * padded_channels, 0);
      for (int64_t first_tap = 0; first_tap < taps; first_tap += PairLists::kMaxTaps) {
        const int tap_count = std::min<int64_t>(PairLists::kMaxTaps, taps - first_tap);
        has_bad_site |= lists.build(first, count, first_tap, tap_count);
        for (int tap = 0; tap < tap_count; ++tap) {
          const int pairs = lists.count(tap);
          if (pairs)
            std::fill_n(lists[tap] + pairs, PairLists::kPadding,
                        Pair{lists[tap]->in_row, tile_rows});
          for (int64_t c = 0; c < padded_channels && pairs; c += kPanelWidth<A>) {
            dispatch_panel_width(
                std::min<int64_t>((padded_channels - c) / kLanes<A>, kBlockVectors),
                Operands<A>{features.data<A>(), in_channels, sums.data() + c, padded_channels},
                lists[tap], pairs,
                panels.data() + ((first_tap + tap) * padded_channels + c) * in_channels, c == 0);
          }
        }
      }
      for (int64_t row = first; row < first + count; ++row) {
        const int* entries = rulebook.data<int>() + row * taps;
        const bool is_bad =
            has_bad_site && !is_mirrored && *std::min_element(entries, entries + taps) < -1;
        for_each_vector<A>(out_channels, [&](auto part, int64_t c) {
          const Vector<A> values = epilogue.apply(
              load(sums.data() + (row - first) * padded_channels + c), part, row * out_channels, c);
          part.write(output.data<A>() + row * out_channels + c, 0,
                     is_bad ? broadcast(A(NAN)) : values);
        });
      }
    });
  });
}

// Computes `output` (M, O) from `features` (N, I), `weight` (K, I, O) and `rulebook` (M, K). It is
// leaky_relu(the sums * `scales` (O) + `shifts` (O) + `residual` (M, O)). The weight may have any
// strides, and the rest are contiguous. `is_mirrored` reverses the weight's taps, which is how the
// features' gradient reuses a symmetric rulebook. A kBadSite entry makes its row NaN, unless the
// call is mirrored.
CVOPS_KERNEL(sparse_conv, const Context& context, Arg<kFloat32Or64, 2> features,
             Arg<kSame, 3> weight, Arg<kInt32, 2> rulebook, OptionalArg<kSame, 1> scales,
             OptionalArg<kSame, 1> shifts, OptionalArg<kSame, 2> residual, Arg<kSame, 2> output,
             bool is_mirrored, double negative_slope) {
  if (output.numel() == 0) return;
  dispatch_working_type(features.dtype, [&](auto number) {
    using A = decltype(number);
    const Epilogue<A> epilogue{scales.data<A>(), shifts.data<A>(), residual.data<A>(),
                               A(negative_slope)};
    convolve<A>(context, features, weight, epilogue, rulebook, output, is_mirrored);
  });
}

}  // namespace
}  // namespace cvops::cpu

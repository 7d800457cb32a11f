// Direct sparse convolution for narrow groups on the CPU, and the gradient of its weights.
//
// A narrow group's matrix is too small for a GEMM, so SIMD lanes run along the groups instead. The
// launcher transposes the operands to make that their last axis, which a depthwise layer's already
// is. A thread takes one output row at a time, and lists its pairs once for all channels.
#include <cmath>

#include "common/sparse/geometry.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// The pairs of one output row.
struct RowPairs {
  struct Pair {
    int in_row, tap;
  };
  Buffer<Pair> pairs;
  int count = 0;
  bool has_bad_site = false;

  explicit RowPairs(int64_t taps) : pairs(taps) {}
  const Pair* begin() const { return pairs.data(); }
  const Pair* end() const { return pairs.data() + count; }

  // Tests a vector of entries at a time, since most are empty.
  void build(const int* entries, int taps, uint32_t in_rows) {
    typedef int Ints __attribute__((vector_size(kVectorBytes)));
    constexpr int kMaskBits = 32;
    Pair* next = pairs.data();
    Ints lowest{};
    for (int first = 0; first < taps; first += kMaskBits) {
      const int length = std::min(kMaskBits, taps - first);
      unsigned paired = 0;
      for_each_vector<float>(length, [&](auto part, int tap) {
        const Ints values =
            Ints(part.read(reinterpret_cast<const float*>(entries) + first + tap, 0));
        paired |= movemask(Uint32s(values) < in_rows) << tap;
        lowest = values < lowest ? values : lowest;
      });
      for_each_bit(paired & (~0u >> (kMaskBits - length)),
                   [&](int tap) { *next++ = {entries[first + tap], first + tap}; });
    }
    count = next - pairs.data(), has_bad_site = movemask(lowest < sparse::kNoPair);
  }
};

// Walks over a rulebook's rows. It lists pairs one row ahead, so as to prefetch their features.
template <typename A>
class RowWalker {
 public:
  RowWalker(const Tensor& features, const Tensor& rulebook)
      : features_(features),
        rulebook_(rulebook),
        lists_{RowPairs(rulebook.sizes[1]), RowPairs(rulebook.sizes[1])} {}

  // Calls body(row, its RowPairs) for the rows [first, last).
  template <typename Body>
  void for_each_row(int64_t first, int64_t last, const Body& body) {
    if (first < last) prepare(first);
    for (int64_t row = first; row < last; ++row) {
      if (row + 1 < last) prepare(row + 1);
      body(row, lists_[row % 2]);
    }
  }

 private:
  void prepare(int64_t row) {
    constexpr int64_t kMaxPrefetched = 64;
    const int64_t taps = rulebook_.sizes[1], channels = features_.sizes[1] * features_.sizes[2];
    lists_[row % 2].build(rulebook_.data<int>() + row * taps, taps, features_.sizes[0]);
    for (const auto pair : lists_[row % 2])
      prefetch(features_.data<A>() + pair.in_row * channels, std::min(channels, kMaxPrefetched));
  }

  const Tensor &features_, &rulebook_;
  RowPairs lists_[2];
};

template <typename A>
void convolve(const Context& context, const Tensor& features, const Tensor& weight, const A* bias,
              const Tensor& rulebook, const Tensor& output, bool is_mirrored) {
  constexpr int64_t kRowsPerTask = 256;
  const int64_t taps = weight.sizes[0], outputs = weight.sizes[1], inputs = weight.sizes[2],
                groups = weight.sizes[3], rows = output.sizes[0];
  const int64_t in_channels = inputs * groups, out_channels = outputs * groups;
  const int64_t tap_stride = (is_mirrored ? -outputs : outputs) * in_channels;
  const A* first_tap = weight.data<A>() - (is_mirrored ? (taps - 1) * tap_stride : 0);
  const int64_t task_rows = std::min(kRowsPerTask, ceil_div(rows, 4 * context.threads));
  prefault_output(context, output);
  parallel_region(context, ceil_div(rows, task_rows), 1, rows * (weight.numel() + out_channels),
                  [&](WorkQueue& queue) {
    RowWalker<A> walker(features, rulebook);
    const Buffer<A> transposed(out_channels);
    const auto convolve_row = [&](int64_t row, const RowPairs& pairs) {
      A* target = output.data<A>() + row * out_channels;
      if (pairs.has_bad_site && !is_mirrored) return std::fill(target, target + out_channels, NAN);
      for (int64_t j = 0; j < outputs; ++j) {
        for_each_block<A>(groups, [&](auto block, int64_t group) CVOPS_INLINE_LAMBDA {
          Vector<A> sums[block.kVectors] = {};
          for (int64_t i = 0; i < inputs; ++i) {
            const A* values = features.data<A>() + i * groups + group;
            const A* weights = first_tap + j * in_channels + i * groups + group;
            for (const auto pair : pairs) {
              const A* x = as_base_address(values + pair.in_row * in_channels);
              const A* w = as_base_address(weights + pair.tap * tap_stride);
              for (int v = 0; v < block.kVectors; ++v)
                sums[v] = multiply_add(block.read(x, v), block.read(w, v), sums[v]);
            }
          }
          for (int v = 0; v < block.kVectors; ++v) {
            if (bias) sums[v] += block.read(bias + j * groups + group, v);
            block.write((outputs == 1 ? target : transposed.data() + j * groups) + group, v,
                        sums[v]);
          }
        });
      }
      for (int64_t j = 0; j < outputs && outputs > 1; ++j) {
        for (int64_t group = 0; group < groups; ++group)
          target[group * outputs + j] = transposed[j * groups + group];
      }
    };
    queue.for_each_range([&](int64_t task, int64_t, int64_t) {
      walker.for_each_row(task * task_rows, std::min(rows, (task + 1) * task_rows), convolve_row);
    });
  });
}

// Each range of rows has its own partial sums, which a last pass adds in order.
template <typename A>
void compute_weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                             const Tensor& rulebook, const Tensor& result) {
  constexpr int64_t kMaxRangeRows = 4096;
  const int64_t taps = result.sizes[0], outputs = result.sizes[1], inputs = result.sizes[2],
                groups = result.sizes[3], rows = rulebook.sizes[0], count = result.numel();
  const int64_t in_channels = inputs * groups, sums_per_tap = outputs * in_channels;
  // A range is short enough to balance the threads and to keep rounding errors small, and long
  // enough that the partial sums are no larger than `grad`.
  const int64_t range_rows =
      std::max(std::min(kMaxRangeRows, ceil_div(rows, 4 * context.threads)), taps * inputs);
  const int64_t ranges = ceil_div(rows, range_rows);
  const Buffer<A> sums(ranges * count);
  parallel_region(context, ranges, 1, rows * count, [&](WorkQueue& queue) {
    RowWalker<A> walker(features, rulebook);
    queue.for_each_range([&](int64_t range, int64_t, int64_t) {
      A* range_sums = sums.data() + range * count;
      std::fill_n(range_sums, count, 0);
      walker.for_each_row(range * range_rows, std::min(rows, (range + 1) * range_rows),
                          [&](int64_t row, const RowPairs& pairs) {
        for (int64_t j = 0; j < outputs; ++j) {
          for_each_block<A>(groups, [&](auto block, int64_t group) CVOPS_INLINE_LAMBDA {
            Vector<A> upstream[block.kVectors];
            for (int v = 0; v < block.kVectors; ++v)
              upstream[v] = block.read(grad.data<A>() + (row * outputs + j) * groups + group, v);
            for (int64_t i = 0; i < inputs; ++i) {
              const A* values = features.data<A>() + i * groups + group;
              A* totals = range_sums + j * in_channels + i * groups + group;
              for (const auto pair : pairs) {
                const A* x = as_base_address(values + pair.in_row * in_channels);
                A* total = as_base_address(totals + pair.tap * sums_per_tap);
                for (int v = 0; v < block.kVectors; ++v)
                  block.write(total, v,
                              multiply_add(block.read(x, v), upstream[v], block.read(total, v)));
              }
            }
          });
        }
      });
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
// (N, I, G), `weight` (K, O, I, G), `bias` (O, G) and `rulebook` (M, K). All are contiguous.
// `is_mirrored` reverses the weight's taps. A kBadSite entry makes its row NaN, unless the call is
// mirrored.
CVOPS_KERNEL(sparse_grouped_conv, const Context& context, Arg<kFloat32Or64, 3> features,
             Arg<kSame, 4> weight, OptionalArg<kSame, 2> bias, Arg<kInt32, 2> rulebook,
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

}  // namespace
}  // namespace cvops::cpu

// Bird's-eye pooling on the CPU. SIMD lanes run along the channels. The plan has checked the
// feature and depth indices of every point whose cell exists.
#include "common/bev/points.h"
#include "cpu/core/each.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

constexpr int kTilePoints = 512;
constexpr int kPrefetchDistance = 8;

// Returns which of `parts` threads owns a row of the output. Cells near the cameras have most of
// the points, so runs of 16 rows are dealt out by a multiplicative hash, and not as one range each.
CVOPS_INLINE int owner_of(int64_t row, int parts) {
  return uint64_t(uint32_t(row >> 4) * 2654435769u) * parts >> 32;
}

// Adds `count` terms to their targets, in order. While consecutive terms share a target, as in
// points that are sorted by cell, its sums stay in registers.
template <typename A>
void add_terms(const bev::Term<A>* terms, const int* targets, int count, const A* input, A* output,
               int64_t channels) {
  for (int first = 0, last; first < count; first = last) {
    for (last = first + 1; last < count && targets[last] == targets[first];) ++last;
    if (first + kPrefetchDistance < count)
      prefetch(output + targets[first + kPrefetchDistance] * channels, channels);
    for_each_block<A>(channels, [&](auto block, int64_t channel) CVOPS_INLINE_LAMBDA {
      constexpr int kVectors = decltype(block)::kVectors;
      A* target = output + targets[first] * channels + channel;
      Vector<A> sums[kVectors];
      for (int v = 0; v < kVectors; ++v) sums[v] = block.read(target, v);
      for (int i = first; i < last; ++i) {
        const int ahead = terms[std::min(i + kPrefetchDistance, count - 1)].source;
        prefetch(input + ahead * channels + channel, kVectors * kLanes<A>);
        const A* source = input + terms[i].source * channels + channel;
        const Vector<A> weight = broadcast(terms[i].weight);
        for (int v = 0; v < kVectors; ++v)
          sums[v] = multiply_add(weight, block.read(source, v), sums[v]);
      }
      for (int v = 0; v < kVectors; ++v) block.write(target, v, sums[v]);
    });
  }
}

// Adds the points whose targets one thread owns.
template <typename A>
void add_own_points(const bev::Points<A> points, int part, int parts, const Tensor& input,
                    const Tensor& output) {
  int own[kTilePoints], targets[kTilePoints];
  bev::Term<A> terms[kTilePoints];
  for (int64_t point = 0; point < points.count;) {
    int count = 0;
    for (; point < points.count && count < kTilePoints; ++point) {
      // The slot is always written, because a branch on the owner would be unpredictable.
      const int64_t target = points.target(point);
      own[count] = point, targets[count] = target;
      count += (target < points.target_count) & (owner_of(target, parts) == part);
    }
    for (int i = 0; i < count; ++i) terms[i] = points.term(own[i]);
    add_terms(terms, targets, count, input.data<A>(), output.data<A>(), output.sizes[1]);
  }
}

// Sums weighted rows of `input` into `output`: the features into the cells, or if `transposed` the
// cells' gradient into the features'. All tensors are contiguous. The sums have a fixed order
// even without `fixed_order`.
CVOPS_KERNEL(bev_pool_sums, const Context& context, Arg<kFloat32Or64, 2> input, Arg<kSame, 1> depth,
             Arg<kIndex, 1> feature_indices, Arg<kIndex, 1> depth_indices,
             Arg<kIndex, 1> cell_indices, Arg<kSame, 2> output, bool transposed, bool fixed_order) {
  if (output.numel() == 0) return;
  fill_bytes(context, output, 0);
  constexpr int64_t kWorkPerThread = 1 << 16;
  const int64_t work = cell_indices.sizes[0] * output.sizes[1];
  const int parts = std::clamp<int64_t>(work / kWorkPerThread, 1, context.threads);
  dispatch_working_type(input.dtype, [&](auto number) {
    const bev::Points<decltype(number)> points(input, depth, feature_indices, depth_indices,
                                               cell_indices, output, transposed);
    parallel_for(context, parts, work,
                 [&](int64_t part) { add_own_points(points, part, parts, input, output); });
  });
}

// Writes to `dots` (P, 1) the dot product of each point's features with its cell's gradient, or
// zero for a dropped point. All tensors are contiguous.
CVOPS_KERNEL(bev_pool_dots, const Context& context, Arg<kFloat32Or64, 2> features,
             Arg<kSame, 2> grad, Arg<kIndex, 1> feature_indices, Arg<kIndex, 1> cell_indices,
             Arg<kSame, 2> dots) {
  const int64_t count = dots.sizes[0], channels = grad.sizes[1];
  dispatch_working_type(features.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_for(context, ceil_div(count, kTilePoints), count * channels, [&](int64_t tile) {
      const Indices pixels(feature_indices), cells(cell_indices);
      const int64_t last = std::min(count, (tile + 1) * kTilePoints);
      for (int64_t first = tile * kTilePoints; first < last; first += 4) {
        Vector<A> sums[4] = {};
        const int points = std::min<int64_t>(4, last - first);
        for (int i = 0; i < points; ++i) {
          const int64_t point = first + i, ahead = std::min(point + kPrefetchDistance, count - 1);
          if (!bev::is_below(cells[point], grad.sizes[0])) continue;
          if (bev::is_below(cells[ahead], grad.sizes[0]))
            prefetch(features.data<A>() + pixels[ahead] * channels, channels);
          const A* pixel = features.data<A>() + pixels[point] * channels;
          const A* cell = grad.data<A>() + cells[point] * channels;
          Vector<A> sum{};
          for_each_vector<A>(channels, [&](auto part, int64_t c) CVOPS_INLINE_LAMBDA {
            sum = multiply_add(part.read(pixel + c, 0), part.read(cell + c, 0), sum);
          });
          sums[i] = sum;
        }
        A totals[4] = {};
        add_lane_sums<A>(sums, totals);
        std::copy_n(totals, points, dots.data<A>() + first);
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

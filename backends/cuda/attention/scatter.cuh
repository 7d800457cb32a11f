// The gradient of deformable attention's `value` as a scatter. It runs when there are at least two
// points per pixel, as in an encoder.
//
// Each point adds weight * bilinear weight * grad_output[query] to its four corners, by the method
// of bilinear_scatter.cuh.
#pragma once

#include "cuda/attention/bilinear_scatter.cuh"
#include "cuda/attention/problem.cuh"
#include "cuda/core/copy.h"

namespace cvops::cuda::scattering {

// This height makes a chunk of an encoder's queries a roughly square patch. See query_at.
constexpr int kPatchRows = 24;

struct Chunking : Problem {
  using Problem::Problem;
  int chunks = ceil_div(queries * points, kChunk);
  FastDivisor by_levels{levels}, by_chunks{chunks};
};

// Returns the query at a position in the order of processing. If there are as many queries as
// pixels, as in an encoder, each query usually samples near its own pixel. The order then goes
// column by column through bands of kPatchRows rows, so that a chunk covers a patch and not a thin
// line. It affects only speed.
__device__ inline int query_at(const Problem& p, int position) {
  if (p.queries != p.pixels) return position;
#pragma unroll 1
  for (int i = 0; i < p.levels; ++i) {
    const Level level = shared_levels[i];
    const unsigned offset = position - level.start;
    if (offset >= level.area()) continue;
    const int top = offset / (level.width * kPatchRows) * kPatchRows;
    const unsigned rows = min(kPatchRows, level.height - top), within = offset - top * level.width;
    return level.start + (top + within % rows) * level.width + within / rows;
  }
  return position;
}

struct QueryPoint {
  int query;
  Cell<float> cell;
  float weight;
};

// Adds one chunk of a level's points to `target`. locate(position, point) returns a QueryPoint for
// the query at that position in the order of processing. `grads` and `target` point at the head's
// first channel. All threads of the block must call this.
template <typename Layout, typename T, typename Locate>
__device__ __forceinline__ void add_points(const Sizes& p, Level level, int chunk_index,
                                           const T* grads, float* target, Locate locate) {
  __shared__ Chunk chunk;
  const Map map{target, level.height, level.width, p.row_stride};
  sort_chunk(chunk, map, [&](int index) {
    const int i = chunk_index * kChunk + index, last = p.queries * p.points - 1;
    const auto [query, cell, weight] = locate(min(i, last) / p.by_points, i % p.by_points);
    return Splat{
        cell.inside && i <= last, cell.row, cell.column, cell.frac_y, cell.frac_x, weight, query};
  });
  add_chunk<Layout>(chunk, map, 0, p.channels, p.row_stride,
                    [&](int channel) { return grads + channel; });
}

// Adds the gradient of `value` to `sums`. A block takes one chunk of the points of one image, head
// and level.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kThreads, 2)
    scatter_points(Chunking p, Points<T> points, const T* grad_output, float* sums) {
  if (!load_levels(p)) return fill_with_nan(p, sums);
  const unsigned level_number = blockIdx.x % p.by_levels,
                 head = blockIdx.x / p.by_levels % p.by_heads;
  const unsigned rest = blockIdx.x / p.by_levels / p.by_heads;
  const int64_t image = rest / p.by_chunks, first_row = image * p.queries * p.heads + head;
  const Level level = shared_levels[level_number];
  points = points.from((first_row * p.levels + level_number) * p.points);
  grad_output += first_row * p.channels;
  sums += ((image * p.pixels + level.start) * p.heads + head) * p.channels;
  add_points<Layout>(p, level, rest % p.by_chunks, grad_output, sums,
                     [&](int position, unsigned point_index) {
    const int query = query_at(p, position);
    const auto point = p.resolve(points[query * p.heads * p.points_per_query + point_index],
                                 image * p.queries + query, head, level_number, level);
    return QueryPoint{query, {point.x, point.y, level.height, level.width}, point.weight};
  });
}

// Calls add(sums) with a zeroed float32 accumulator for the contiguous tensor `target`. A float32
// target is its own accumulator. For a 16-bit one, the sums are rounded into it afterwards.
template <typename Add>
void with_float32_accumulator(const Context& context, const Tensor& target, Add add) {
  const bool is_16_bit = target.dtype != Dtype::float32;
  Tensor sums =
      Tensor::dense(Dtype::float32, {target.numel()}, is_16_bit ? nullptr : target.address);
  context.allocate({&sums});
  fill_with_zeros(context, sums);
  add(sums);
  if (is_16_bit) convert_to_16_bits(context, sums, target);
}

// Adds to `sums`, which is float32 and has the layout of `value`.
inline void add_value_gradient(const Context& context, const Inputs& in, const Tensor& grad_output,
                               const Tensor& sums) {
  const Chunking p(in);
  const Grid grid{p.batch * p.chunks * p.heads * p.levels, kThreads, p.shared_bytes()};
  dispatch_stored_type<float>(grad_output.dtype, [&](auto feature) {
    using T = decltype(feature);
    // The layout is chosen for the float32 sums, so that a lane group's atomics are contiguous.
    with_row_layout<float>(p.channels, {sums.address, grad_output.address}, [&](auto layout) {
      launch(context, scatter_points<T, decltype(layout)>, grid, p,
             Points<T>::of(in.locations, in.weights), grad_output.data<T>(), sums.data<float>());
    });
  });
}

}  // namespace cvops::cuda::scattering

// The gradient of deformable attention's `value` by the scatter of scatter.cuh. It runs when there
// are at least two points per pixel, as in an encoder.
#pragma once

#include "cuda/attention/scatter.cuh"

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

// Adds the gradient of `value` to `sums`. A block takes one chunk of the points of one image, head
// and level.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kThreads, 2)
    scatter_points(Chunking p, Points<T> points, const T* grad_output, float* sums) {
  __shared__ Chunk chunk;
  if (!load_levels(p)) return fill_with_nan(p, sums);
  const unsigned level_number = blockIdx.x % p.by_levels,
                 head = blockIdx.x / p.by_levels % p.by_heads;
  const unsigned rest = blockIdx.x / p.by_levels / p.by_heads;
  const int64_t image = rest / p.by_chunks, first_row = image * p.queries * p.heads + head;
  const Level level = shared_levels[level_number];
  points = points.from((first_row * p.levels + level_number) * p.points);
  sort_chunk(chunk, p, rest % p.by_chunks, [&](int position, unsigned point_index) {
    const int query = query_at(p, position);
    const auto point = p.resolve(points[query * p.heads * p.points_per_query + point_index],
                                 image * p.queries + query, head, level_number, level);
    return QueryPoint{query, {point.x, point.y, level.height, level.width}, point.weight};
  });
  add_chunk<T, Layout>(chunk, p, level, grad_output + first_row * p.channels,
                       sums + ((image * p.pixels + level.start) * p.heads + head) * p.channels);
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

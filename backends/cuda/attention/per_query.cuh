// The two kernels of deformable attention that are parallel over queries: the forward pass, and the
// gradients of the sampling locations and attention weights.
//
// A lane group (2, 4 or 8 consecutive lanes) serves one query and head, with its lanes along the
// channels, so that each corner's row is one coalesced load. schedule.cuh divides the queries among
// blocks, query_iterator.cuh is the loop over them, and lane_group.cuh is that loop's body.
#pragma once

#include "cuda/attention/query_iterator.cuh"
#include "cuda/attention/softmax.cuh"

namespace cvops::cuda::per_query {

// Does the same as add_by_shuffles, but passes most of each point through shared memory. Long
// float32 rows are bound by L1, where shuffles compete with loads, and one 16-byte read of shared
// memory replaces four shuffles.
template <typename Layout>
__device__ __forceinline__ void add_by_shared_memory(const Problem& p,
                                                     const LanePoint<float>& located,
                                                     const float* value, bool has_channels,
                                                     float (&sums)[Layout::kWidth]) {
  struct alignas(16) StagedPoint {
    CornerOffsets corners;
    float top, bottom;
  };
  __shared__ StagedPoint staged[kQueryThreads];
  const StagedPoint lane_point{CornerOffsets::of<Layout>(p, located),
                               located.weight * (1 - located.cell.frac_y),
                               located.weight * located.cell.frac_y};
  __syncwarp();
  staged[threadIdx.x] = lane_point;
  __syncwarp();
  for_each_lane<Layout>(p.points_per_query - located.first_point, [&](int lane) {
    const StagedPoint point = staged[threadIdx.x - Layout::lane() + lane];
    Pack<float, Layout::kWidth> rows[kCorners];
    const float frac_x = Layout::shuffle(located.cell.frac_x, lane);
    point.corners.load(p, value, has_channels, rows);
    add_sample(rows, frac_x, point.top, point.bottom, sums);
  });
}

// Computes output[query, head] = sum over points of weight * bilinear sample of value. A lane group
// keeps the sums of its query in registers. If a row has more channels than a group covers,
// blockIdx.y selects the block of channels.
template <typename T, typename Layout, bool MayBeFused>
__global__ void __launch_bounds__(kQueryThreads, 1)
    attention_forward(Problem p, Schedule schedule, const T* value, Points<T> points, T* output) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const QueryIterator<Layout, T, MayBeFused> iterator(p, schedule, points);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool has_channels = channel < p.channels;
  value += iterator.value_offset() + channel;
  output += iterator.image_offset(p.channels);
  A sums[Layout::kWidth] = {};
  constexpr bool kBoundByL1 = std::is_same_v<T, float> && Layout::kLanes == 8;
  iterator.template for_each_point_batch<kBoundByL1>([&](const LanePoint<A>& located) {
    if constexpr (kBoundByL1) {
      add_by_shared_memory<Layout>(p, located, value, has_channels, sums);
    } else {
      add_by_shuffles<Layout>(p, located, value, has_channels, sums);
    }
    // The sums are stored only after the query's last batch of points.
    if (p.points_per_query - located.first_point > Layout::kLanes) return;
    for (A& sum : sums) sum = iterator.valid ? sum : NAN;
    if (located.active && has_channels)
      Row::store(output + (located.row * p.channels + channel), sums);
    for (A& sum : sums) sum = 0;
  });
}

// Computes the gradients of the locations and weights, either of which may be absent. A lane group
// takes the dot product of the query's grad_output row with each corner's row. Each lane ends with
// the four dot products of its own point and writes that point's gradients, so no atomics are
// needed.
template <typename T, typename Layout, bool MayBeFused>
__global__ void __launch_bounds__(kQueryThreads, 1)
    point_gradients(Problem p, Schedule schedule, const T* value, Points<T> points,
                    const T* grad_output, Points<T> gradients) {
  using A = Working<T>;
  const QueryIterator<Layout, T, MayBeFused> iterator(p, schedule, points);
  value += iterator.value_offset();
  grad_output += iterator.image_offset(p.channels);
  iterator.for_each_point_batch([&](const LanePoint<A>& located) {
    const CornerDots<A> dots = corner_dots<Layout>(p, located, value, grad_output);
    const int point = located.first_point + Layout::lane();
    if (!located.active || point >= p.points_per_query) return;
    const int64_t i =
        iterator.image_offset(p.points_per_query) + (located.row * p.points_per_query + point);
    const auto pixels_per_unit = [&](int axis, int side) {
      return MayBeFused ? p.pixels_per_unit<A>(axis, iterator.query_of(located.row),
                                               point / p.by_points, side)
                        : A(side);
    };
    const attention::PointGradient<A> gradient(
        located.cell, pixels_per_unit(1, located.level.height),
        pixels_per_unit(0, located.level.width), located.weight, dots.of);
    if (gradients.locations) {
      gradients.locations.set(2 * i, iterator.valid ? gradient.x : NAN);
      gradients.locations.set(2 * i + 1, iterator.valid ? gradient.y : NAN);
    }
    if (gradients.weights) gradients.weights.set(i, iterator.valid ? gradient.weight : NAN);
  });
}

// Calls body(T, Layout, MayBeFused, schedule, grid) with the template arguments that suit these
// tensors. Testing for references at run time costs a tenth of the kernel's time, so the layout for
// the usual 32 channels also has an instance without that test.
template <typename Body>
void with_variant(const Context& context, const Problem& p, const Tensor& value, const Tensor& rows,
                  Body body) {
  if (p.batch == 0 || p.queries == 0 || p.heads == 0) return;
  dispatch_float_type(value.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<T>(p.channels, {value.address, rows.address}, [&](auto layout) {
      using Layout = decltype(layout);
      const Schedule s = make_schedule<T, Layout>(context, p);
      const Grid grid{s.blocks(p), kQueryThreads, p.shared_bytes()};
      if constexpr (Layout::kChannels == 32) {
        if (p.references.columns == 0) return body(feature, layout, std::false_type{}, s, grid);
      }
      body(feature, layout, std::true_type{}, s, grid);
    });
  });
}

inline void write_output(const Context& context, const Inputs& in, const Tensor& output) {
  const Problem p(in);
  with_variant(context, p, in.value, output,
               [&](auto feature, auto layout, auto may_be_fused, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    grid.slices = ceil_div(p.channels, decltype(layout)::kChannels);
    launch(context, attention_forward<T, decltype(layout), decltype(may_be_fused)::value>, grid, p,
           schedule, in.value.data<T>(), Points<T>::of(in.locations, in.weights), output.data<T>());
  });
}

// For the fused op, the kernel leaves the gradient of the softmax's output in the working dtype,
// and a second kernel turns that into the logits' gradient.
inline void write_point_gradients(const Context& context, const Inputs& in, const Tensor& grad,
                                  const Tensor& grad_locations, const Tensor& grad_weights) {
  const Problem p(in);
  Tensor grad_softmax = grad_weights;
  if (in.references && grad_softmax && size_of(grad_softmax.dtype) == 2)
    grad_softmax = Tensor::dense(Dtype::float32, {grad_softmax.numel()}),
    context.allocate({&grad_softmax});
  with_variant(context, p, in.value, grad,
               [&](auto feature, auto layout, auto may_be_fused, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    launch(context, point_gradients<T, decltype(layout), decltype(may_be_fused)::value>, grid, p,
           schedule, in.value.data<T>(), Points<T>::of(in.locations, in.weights), grad.data<T>(),
           Points<T>::of(grad_locations, grad_softmax));
    if (in.references && grad_softmax)
      softmax::write_gradient(context, in, grad_softmax.data<Working<T>>(),
                              MixedPrecisionView<T>(grad_weights));
  });
}

}  // namespace cvops::cuda::per_query

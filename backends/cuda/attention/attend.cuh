// Deformable attention's result, and the gradients of its locations and weights.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/attention/walk.cuh"

namespace cvops::cuda::attending {

// Long float32 rows are bound by L1, in which shuffles take turns with loads. One wide read of
// shared memory stands for four of them.
template <typename Layout>
__device__ __forceinline__ void add_by_shared_memory(const Problem& p, const Round<float>& round,
                                                     const float* value, bool in_row,
                                                     float (&sums)[Layout::kWidth]) {
  struct alignas(16) Located {
    Corners corners;
    float top, bottom;
  };
  __shared__ Located of_threads[kWalkThreads];
  const Located own{Corners::of<Layout>(p, round), round.weight * (1 - round.cell.down),
                    round.weight * round.cell.down};
  __syncwarp();
  of_threads[threadIdx.x] = own;
  __syncwarp();
  for_each_lane<Layout>(p.points_per_query - round.first, [&](int lane) {
    const Located point = of_threads[threadIdx.x - Layout::lane() + lane];
    Pack<float, Layout::kWidth> rows[kCorners];
    const float across = Layout::shuffle(round.cell.across, lane);
    point.corners.load(p, value, in_row, rows);
    add_sample(rows, across, point.top, point.bottom, sums);
  });
}

// blockIdx.y picks the channels, for rows longer than a group covers.
template <typename T, typename Layout, bool MayBeFused>
__global__ void __launch_bounds__(kWalkThreads, 1)
    attend(Problem p, Schedule schedule, const T* value, Points<T> points, T* output) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const Walk<Layout, T, MayBeFused> walk(p, schedule, points);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool in_row = channel < p.channels;
  value += walk.value_offset() + channel;
  output += walk.image_offset(p.channels);
  A sums[Layout::kWidth] = {};
  constexpr bool kBoundByL1 = std::is_same_v<T, float> && Layout::kLanes == 8;
  walk.template for_each_round<kBoundByL1>([&](const Round<A>& round) {
    if constexpr (kBoundByL1) {
      add_by_shared_memory<Layout>(p, round, value, in_row, sums);
    } else {
      add_by_shuffles<Layout>(p, round, value, in_row, sums);
    }
    if (p.points_per_query - round.first > Layout::kLanes) return;  // the query has more rounds
    for (A& sum : sums) sum = walk.valid ? sum : NAN;
    if (round.active && in_row) Row::store(output + (round.row * p.channels + channel), sums);
    for (A& sum : sums) sum = 0;
  });
}

// Either gradient may be absent.
template <typename T, typename Layout, bool MayBeFused>
__global__ void __launch_bounds__(kWalkThreads, 1)
    differentiate_points(Problem p, Schedule schedule, const T* value, Points<T> points,
                         const T* grad_output, Points<T> gradients) {
  using A = Working<T>;
  const Walk<Layout, T, MayBeFused> walk(p, schedule, points);
  value += walk.value_offset();
  grad_output += walk.image_offset(p.channels);
  walk.for_each_round([&](const Round<A>& round) {
    const Dots<A> dots = corner_dots<Layout>(p, round, value, grad_output);
    const int point = round.first + Layout::lane();
    if (!round.active || point >= p.points_per_query) return;
    const int64_t i =
        walk.image_offset(p.points_per_query) + (round.row * p.points_per_query + point);
    const auto pace = [&](int axis, int side) {
      return MayBeFused ? p.pace<A>(axis, walk.query_of(round.row), point / p.by_points, side)
                        : A(side);
    };
    const attention::PointGradient<A> gradient(round.cell, pace(1, round.level.height),
                                               pace(0, round.level.width), round.weight, dots.of);
    if (gradients.locations) {
      gradients.locations.set(2 * i, walk.valid ? gradient.x : NAN);
      gradients.locations.set(2 * i + 1, walk.valid ? gradient.y : NAN);
    }
    if (gradients.weights) gradients.weights.set(i, walk.valid ? gradient.weight : NAN);
  });
}

// Calls body(T, Layout, MayBeFused, schedule, grid) for these tensors. Asking whether there are
// references costs a tenth of the time, so the usual layouts have kernels that do not.
template <typename Body>
void with_variant(const Context& context, const Problem& p, const Tensor& value, const Tensor& rows,
                  Body body) {
  if (p.batch == 0 || p.queries == 0 || p.heads == 0) return;
  with_float_type(value.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<T>(p.channels, {value.address, rows.address}, [&](auto layout) {
      using Layout = decltype(layout);
      const Schedule s = make_schedule<T, Layout>(context, p);
      const Grid grid{s.blocks(p), kWalkThreads, p.shared_bytes()};
      if constexpr (Layout::kWidth > 1 && Layout::kLanes > 2) {
        if (p.references.columns == 0) return body(feature, layout, std::false_type{}, s, grid);
      }
      body(feature, layout, std::true_type{}, s, grid);
    });
  });
}

inline void write_result(const Context& context, const Inputs& in, const Tensor& output) {
  const Problem p(in);
  with_variant(context, p, in.value, output,
               [&](auto feature, auto layout, auto may_be_fused, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    grid.slices = ceil_div(p.channels, decltype(layout)::kChannels);
    launch(context, attend<T, decltype(layout), decltype(may_be_fused)::value>, grid, p, schedule,
           in.value.data<T>(), Points<T>::of(in.locations, in.weights), output.data<T>());
  });
}

inline void write_point_gradients(const Context& context, const Inputs& in, const Tensor& grad,
                                  const Tensor& grad_locations, const Tensor& grad_weights) {
  const Problem p(in);
  Tensor slopes = grad_weights;
  if (in.references && slopes && size_of(slopes.dtype) == 2)
    slopes = Tensor::dense(Dtype::float32, {slopes.numel()}), context.allocate({&slopes});
  with_variant(context, p, in.value, grad,
               [&](auto feature, auto layout, auto may_be_fused, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    launch(context, differentiate_points<T, decltype(layout), decltype(may_be_fused)::value>, grid,
           p, schedule, in.value.data<T>(), Points<T>::of(in.locations, in.weights), grad.data<T>(),
           Points<T>::of(grad_locations, slopes));
    if (in.references && slopes)
      softmax::write_gradient(context, in, slopes.data<Working<T>>(),
                              MixedPrecisionView<T>(grad_weights));
  });
}

}  // namespace cvops::cuda::attending

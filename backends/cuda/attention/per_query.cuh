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

// The bilinear weights along one axis, for ClampedCorners. They are `scale` times 1 - frac and
// frac. A pixel that is loaded twice gets half of its weight each time, since a weight of zero
// would turn an infinity into NaN.
struct ClampedAxis {
  float scale, frac;

  __device__ ClampedAxis(int first, float cell_frac, int side) {
    const bool has_both = ClampedCorners::has_both(first, side);
    scale = has_both ? 1 : first < 0 ? cell_frac : 1 - cell_frac;
    frac = has_both ? cell_frac : 0.5f;
  }
};

// Long float32 rows are bound by L1, which also serves shuffles and shared memory. All other rows
// are bound by their instructions.
template <typename T, typename Layout>
constexpr bool kBoundByL1 = std::is_same_v<T, float> && Layout::kLanes == 8;

// Does the same as add_by_shuffles, but passes four words of each point through shared memory,
// where one read replaces four shuffles. If L1 is the bound, a point has the fewest words, which
// are five. Otherwise it has six, which saves the other lanes from working out the corners'
// factors.
template <typename Layout, typename T>
__device__ __forceinline__ void add_by_shared_memory(const Problem& p,
                                                     const LanePoint<float>& located,
                                                     const T* value,
                                                     float (&sums)[Layout::kWidth]) {
  const ClampedCorners corners = ClampedCorners::of<Layout>(p, located);
  const ClampedAxis y(located.cell.row, located.cell.frac_y, located.level.height),
      x(located.cell.column, located.cell.frac_x, located.level.width);
  const float weight = located.weight * y.scale * x.scale, top = weight * (1 - y.frac),
              bottom = weight * y.frac;
  __shared__ float4 staged[kQueryThreads];
  // The groups of a warp permute their points differently, and so read different banks.
  const unsigned slot = threadIdx.x ^ threadIdx.x / 8 % Layout::kLanes;
  __syncwarp();
  staged[slot] =
      kBoundByL1<T, Layout>
          ? float4{__uint_as_float(corners.top_left), __uint_as_float(corners.word), top, bottom}
          : float4{top * (1 - x.frac), top * x.frac, bottom * (1 - x.frac), bottom * x.frac};
  __syncwarp();
  for_each_lane<Layout>(p.points_per_query - located.first_point, [&](int lane) {
    // The offset is in bytes, so that it takes one instruction.
    const unsigned offset = (slot ^ Layout::lane()) * sizeof(float4) ^ lane * sizeof(float4);
    const float4 point = *reinterpret_cast<float4*>(reinterpret_cast<char*>(staged) + offset);
    Pack<T, Layout::kWidth> rows[kCorners];
    const auto load = [&](ClampedCorners from) {
      from.load(p, from.word ? value : reinterpret_cast<const T*>(&kZeroPack), rows);
    };
    if constexpr (kBoundByL1<T, Layout>) {
      load({__float_as_uint(point.x), __float_as_uint(point.y)});
      add_sample(rows, Layout::shuffle(x.frac, lane), point.z, point.w, sums);
    } else {
      load(corners.shuffle<Layout>(lane));
      const float factors[] = {point.x, point.y, point.z, point.w};
      for (int c = 0; c < kCorners; ++c) {
        for (int i = 0; i < Layout::kWidth; ++i) sums[i] += factors[c] * rows[c][i];
      }
    }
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
  value += iterator.value_offset() + (has_channels ? channel : 0);
  output += iterator.image_offset(p.channels);
  A sums[Layout::kWidth] = {};
  iterator.template for_each_point_batch<kBoundByL1<T, Layout>>([&](const LanePoint<A>& located) {
    if constexpr (std::is_same_v<A, float>) {
      add_by_shared_memory<Layout>(p, located, value, sums);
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
    const CornerDots<A> dots =
        corner_dots<Layout, false, !MayBeFused>(p, located, value, grad_output);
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
// tensors. Testing for references at run time costs a tenth of the kernel's time, so the usual 32
// channels also have an instance without that test. It may also rely on rows that fill its lanes.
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
        if (p.references.columns == 0 && p.channels == Layout::kChannels && p.pixels > 0)
          return body(feature, layout, std::false_type{}, s, grid);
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

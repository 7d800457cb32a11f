// The two passes of DCNv3 and DCNv4, from attention's parts; common/attention/README.md is the map.
#include "cuda/attention/scatter.cuh"
#include "cuda/attention/tap_iterator.cuh"

namespace cvops::cuda {
namespace {

// blockIdx.y picks the channels, for rows longer than a group covers.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kTapThreads, 4)
    dcn_output(TapProblem p, TapSchedule schedule, const T* input, TapValues<T> taps, T* output) {
  const TapIterator<Layout, T> iterator(p, schedule);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool has_channels = channel < p.channels;
  input += iterator.value_offset() + channel;
  Working<T> sums[Layout::kWidth] = {};
  iterator.for_each_point_batch(taps, [&](const auto& located) {
    add_by_shuffles<Layout, true>(p, located, input, has_channels, sums);
  });
  if (iterator.active && has_channels)
    Pack<T, Layout::kWidth>::store(output + iterator.output_offset() + channel, sums);
}

// Either gradient may be absent.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kTapThreads, 4)
    dcn_offset_mask_gradients(TapProblem p, TapSchedule schedule, const T* input, TapValues<T> taps,
                              const T* grad_output, TapValues<T> gradients) {
  using A = Working<T>;
  const TapIterator<Layout, T> iterator(p, schedule);
  const TapValues<T> query_taps = gradients.from(p, iterator.query, iterator.head);
  input += iterator.value_offset();
  grad_output += iterator.output_offset();
  iterator.for_each_point_batch(taps, [&](const LanePoint<A>& located) {
    const CornerDots<A> dots = corner_dots<Layout, true>(p, located, input, grad_output);
    const int tap = located.first_point + Layout::lane();
    if (!iterator.active || tap >= p.points) return;
    const A scale = p.offset_scale<A>();
    const attention::PointGradient<A> gradient(located.cell, scale, scale, located.weight, dots.of);
    if (gradients.offsets) {
      query_taps.offsets.set(2 * tap, gradient.x);
      query_taps.offsets.set(2 * tap + 1, gradient.y);
    }
    if (gradients.masks) query_taps.masks.set(tap, gradient.weight);
  });
}

struct TapChunking : TapProblem {
  using TapProblem::TapProblem;
  int chunks = ceil_div(queries * points, scattering::kChunk);
  FastDivisor by_chunks{chunks};
  PatchOrder<16> patch_order{taps.output_height,
                             taps.output_width};  // a chunk of 3 x 3 taps is 16 x 18
};

template <typename T, typename Layout>
__global__ void __launch_bounds__(scattering::kThreads, 2)
    dcn_input_gradient(TapChunking p, TapValues<T> taps, const T* grad_output, float* sums) {
  __shared__ scattering::Chunk chunk;
  const unsigned head = blockIdx.x % p.by_heads, rest = blockIdx.x / p.by_heads;
  const unsigned image = rest / p.by_chunks;
  const Level level = p.taps.level;
  scattering::sort_chunk(chunk, p, rest % p.by_chunks, [&](int position, unsigned tap) {
    const Pixel pixel = p.patch_order[position];
    const int query = p.query_at(pixel);
    const TapValues<T> query_taps = taps.from(p, image * p.queries + query, head);
    const Point<float> point = p.resolve(query_taps.value(query_taps.load(tap)), pixel, tap);
    const Cell<float> cell(attention::InPixels{}, point.x, point.y, level.height, level.width);
    return scattering::QueryPoint{query, cell, point.weight};
  });
  const auto first_row = [&](int64_t pixels) {
    return (image * pixels * p.heads + head) * p.channels;
  };
  scattering::add_chunk<T, Layout>(chunk, p, level, grad_output + first_row(p.queries),
                                   sums + first_row(p.pixels));
}

// Attention's level table, locations in pixels and weights, for one query and head a thread.
template <typename T>
__global__ void taps_to_points(TapProblem p, TapValues<T> taps, int64_t* level,
                               Working<T>* locations, Working<T>* weights) {
  const int64_t row = int64_t(blockIdx.x) * kTapThreads + threadIdx.x;
  if (row == 0) level[0] = p.taps.level.height, level[1] = p.taps.level.width, level[2] = 0;
  if (row >= p.batch * p.queries * p.heads) return;
  const unsigned query = row / p.heads, within = query % p.by_queries;
  const Pixel pixel{int(within / p.taps.output_width), int(within % p.taps.output_width)};
  taps = taps.from(p, query, row % p.heads);
  for (int tap = 0; tap < p.points; ++tap) {
    const auto point = p.resolve(taps.value(taps.load(tap)), pixel, tap);
    const int64_t i = row * p.points + tap;
    locations[2 * i] = point.x, locations[2 * i + 1] = point.y, weights[i] = point.weight;
  }
}

// Calls body(T, Layout, schedule) for these tensors.
template <typename Body>
void with_variant(const TapProblem& p, const Tensor& input, const Tensor& rows, Body body) {
  with_float_type(input.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<T>(p.channels, {input.address, rows.address}, [&](auto layout) {
      using Layout = decltype(layout);
      body(feature, layout, TapSchedule(p, Layout::kLanes, Layout::kChannels * sizeof(T)));
    });
  });
}

void add_input_gradient(const Context& context, const attention::Taps& taps, const Tensor& offset,
                        const Tensor& mask, const Tensor& grad, const Tensor& sums) {
  const TapChunking p(taps);
  with_stored_type<float>(grad.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<float>(p.channels, {sums.address, grad.address}, [&](auto layout) {
      launch(context, dcn_input_gradient<T, decltype(layout)>,
             {p.batch * p.chunks * p.heads, scattering::kThreads}, p,
             TapValues<T>::of(taps, offset, mask), grad.data<T>(), sums.data<float>());
    });
  });
}

CVOPS_KERNEL(dcn_forward, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask,
             Arg<kSame, 4> output, attention::TapOptions options) {
  const TapProblem p(attention::Taps{input, offset, mask, options});
  with_variant(p, input, output, [&](auto feature, auto layout, TapSchedule schedule) {
    using T = decltype(feature);
    const Grid grid{schedule.blocks(p), kTapThreads, 0,
                    ceil_div(p.channels, decltype(layout)::kChannels)};
    launch(context, dcn_output<T, decltype(layout)>, grid, p, schedule, input.data<T>(),
           TapValues<T>::of(p.taps, offset, mask), output.data<T>());
  });
}

// Any gradient may be absent. That of a float64 input must be.
CVOPS_KERNEL(dcn_backward, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask, Arg<kSame, 4> grad,
             OptionalArg<kSame, 4> grad_input, OptionalArg<kSameOrWorking, 4> grad_offset,
             OptionalArg<kSameOrWorking, 4> grad_mask, attention::TapOptions options) {
  const TapProblem p(attention::Taps{input, offset, mask, options});
  if (grad_input.numel() > 0) {
    scattering::with_float32_accumulator(context, grad_input, [&](const Tensor& sums) {
      add_input_gradient(context, p.taps, offset, mask, grad, sums);
    });
  }
  if (!grad_offset && !grad_mask) return;
  with_variant(p, input, grad, [&](auto feature, auto layout, TapSchedule schedule) {
    using T = decltype(feature);
    launch(context, dcn_offset_mask_gradients<T, decltype(layout)>,
           {schedule.blocks(p), kTapThreads}, p, schedule, input.data<T>(),
           TapValues<T>::of(p.taps, offset, mask), grad.data<T>(),
           TapValues<T>::of(p.taps, grad_offset, grad_mask));
  });
}

// For sums in a fixed order, which attention's kernels then do.
CVOPS_KERNEL(dcn_points, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask,
             Arg<kInt64, 2> level, Arg<kWorking, 6> locations, Arg<kWorking, 5> weights,
             attention::TapOptions options) {
  const TapProblem p(attention::Taps{input, offset, mask, options});
  const Grid grid{ceil_div(p.batch * p.queries * p.heads, kTapThreads), kTapThreads};
  with_float_type(input.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, taps_to_points<T>, grid, p, TapValues<T>::of(p.taps, offset, mask),
           level.data<int64_t>(), locations.data<Working<T>>(), weights.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda

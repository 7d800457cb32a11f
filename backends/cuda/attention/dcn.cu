// The two passes of DCNv3 and DCNv4, from attention's parts; common/attention/README.md is the map.
#include "cuda/attention/scatter.cuh"
#include "cuda/attention/tap_walk.cuh"

namespace cvops::cuda {
namespace {

// blockIdx.y picks the channels, for rows longer than a group covers.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kTapThreads, 4)
    sum_taps(TapProblem p, TapSchedule schedule, const T* input, TapValues<T> taps, T* output) {
  const TapWalk<Layout, T> walk(p, schedule);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool in_row = channel < p.channels;
  input += walk.value_offset() + channel;
  Working<T> sums[Layout::kWidth] = {};
  walk.for_each_round(taps, [&](const auto& round) {
    add_by_shuffles<Layout, true>(p, round, input, in_row, sums);
  });
  if (walk.active && in_row)
    Pack<T, Layout::kWidth>::store(output + walk.result_offset() + channel, sums);
}

// Either gradient may be absent.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kTapThreads, 4)
    differentiate_taps(TapProblem p, TapSchedule schedule, const T* input, TapValues<T> taps,
                       const T* grad_output, TapValues<T> gradients) {
  using A = Working<T>;
  const TapWalk<Layout, T> walk(p, schedule);
  const TapValues<T> own = gradients.from(p, walk.query, walk.head);
  input += walk.value_offset();
  grad_output += walk.result_offset();
  walk.for_each_round(taps, [&](const Round<A>& round) {
    const Dots<A> dots = corner_dots<Layout, true>(p, round, input, grad_output);
    const int tap = round.first + Layout::lane();
    if (!walk.active || tap >= p.points) return;
    const A scale = p.offset_scale<A>();
    const attention::PointGradient<A> gradient(round.cell, scale, scale, round.weight, dots.of);
    if (gradients.offsets) {
      own.offsets.set(2 * tap, gradient.x);
      own.offsets.set(2 * tap + 1, gradient.y);
    }
    if (gradients.masks) own.masks.set(tap, gradient.weight);
  });
}

struct TapChunking : TapProblem {
  using TapProblem::TapProblem;
  int chunks = ceil_div(queries * points, scattering::kChunk);
  FastDivisor by_chunks{chunks};
  Strips<16> strips{taps.result_height, taps.result_width};  // a chunk of 3 x 3 taps is 16 x 18
};

template <typename T, typename Layout>
__global__ void __launch_bounds__(scattering::kThreads, 2)
    scatter_taps(TapChunking p, TapValues<T> taps, const T* grad_output, float* sums) {
  __shared__ scattering::Chunk chunk;
  const unsigned head = blockIdx.x % p.by_heads, rest = blockIdx.x / p.by_heads;
  const unsigned image = rest / p.by_chunks;
  const Level level = p.taps.level;
  scattering::sort_chunk(chunk, p, rest % p.by_chunks, [&](int position, unsigned tap) {
    const Pixel pixel = p.strips[position];
    const int query = p.query_at(pixel);
    const TapValues<T> own = taps.from(p, image * p.queries + query, head);
    const Point<float> point = p.placed(own.value(own.load(tap)), pixel, tap);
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
__global__ void spell_out_taps(TapProblem p, TapValues<T> taps, int64_t* level,
                               Working<T>* locations, Working<T>* weights) {
  const int64_t row = int64_t(blockIdx.x) * kTapThreads + threadIdx.x;
  if (row == 0) level[0] = p.taps.level.height, level[1] = p.taps.level.width, level[2] = 0;
  if (row >= p.batch * p.queries * p.heads) return;
  const unsigned query = row / p.heads, within = query % p.by_queries;
  const Pixel pixel{int(within / p.taps.result_width), int(within % p.taps.result_width)};
  taps = taps.from(p, query, row % p.heads);
  for (int tap = 0; tap < p.points; ++tap) {
    const auto point = p.placed(taps.value(taps.load(tap)), pixel, tap);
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
      launch(context, scatter_taps<T, decltype(layout)>,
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
    launch(context, sum_taps<T, decltype(layout)>, grid, p, schedule, input.data<T>(),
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
    scattering::by_float_sums(context, grad_input, [&](const Tensor& sums) {
      add_input_gradient(context, p.taps, offset, mask, grad, sums);
    });
  }
  if (!grad_offset && !grad_mask) return;
  with_variant(p, input, grad, [&](auto feature, auto layout, TapSchedule schedule) {
    using T = decltype(feature);
    launch(context, differentiate_taps<T, decltype(layout)>, {schedule.blocks(p), kTapThreads}, p,
           schedule, input.data<T>(), TapValues<T>::of(p.taps, offset, mask), grad.data<T>(),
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
    launch(context, spell_out_taps<T>, grid, p, TapValues<T>::of(p.taps, offset, mask),
           level.data<int64_t>(), locations.data<Working<T>>(), weights.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda

// DCNv3 and DCNv4 on CUDA, built from deformable attention's parts. common/attention/README.md
// shows which kernel runs when.
#include "cuda/attention/scatter.cuh"
#include "cuda/attention/tap_iterator.cuh"

namespace cvops::cuda {
namespace {

// Computes output[pixel, group] = sum over taps of mask * bilinear sample of input. A block takes a
// patch of output pixels, so that their samples share L1, and a lane group takes one pixel and
// group. If a group has more channels than its lanes cover, blockIdx.y selects the block of
// channels.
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

// Computes the gradients of the offsets and masks, either of which may be absent. The work is
// divided as in dcn_output, except that a lane group loops over all channels. Each lane ends with
// the four corner dot products of one tap, and writes that tap's gradients.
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
  // With 3 x 3 taps, this order makes a chunk a patch of about 16 x 18 pixels.
  PatchOrder<16> patch_order{taps.output_height, taps.output_width};
};

// Adds the input's gradient to `sums`, by the method of scatter.cuh. A block takes one chunk of the
// taps of one image and group, sorts it by cell in shared memory, and merges its atomics.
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

// Writes the taps out as deformable attention's inputs: a level table, locations in pixels, and
// weights. A thread takes one output pixel and group.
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

// Calls body(T, Layout, schedule) with the template arguments that suit these tensors.
template <typename Body>
void with_variant(const TapProblem& p, const Tensor& input, const Tensor& rows, Body body) {
  dispatch_float_type(input.dtype, [&](auto feature) {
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
  dispatch_stored_type<float>(grad.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<float>(p.channels, {sums.address, grad.address}, [&](auto layout) {
      launch(context, dcn_input_gradient<T, decltype(layout)>,
             {p.batch * p.chunks * p.heads, scattering::kThreads}, p,
             TapValues<T>::of(taps, offset, mask), grad.data<T>(), sums.data<float>());
    });
  });
}

// Computes output (N, Ho, Wo, G * D) from input (N, H, W, G * D), with K taps in each of G groups.
// DCNv3 passes offset (N, Ho, Wo, G * K * 2) and mask (N, Ho, Wo, G * K). DCNv4 passes only offset,
// whose last axis has at least G * K * 3 elements. All are contiguous.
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

// The inputs are as in dcn_forward, and grad is like its output. Each gradient is contiguous,
// shaped like its tensor, and may be absent. For float64, grad_input must be absent, because the
// atomics add in float32. The plan then uses dcn_points.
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

// Converts the taps to attention's points, so that its kernels can sum the input's gradient in a
// fixed order. The inputs are as in dcn_forward. The contiguous outputs are level (1, 3), which
// holds height, width and start, locations (N, Ho * Wo, G, 1, K, 2) and weights (N, Ho * Wo, G, 1,
// K).
CVOPS_KERNEL(dcn_points, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask,
             Arg<kInt64, 2> level, Arg<kWorking, 6> locations, Arg<kWorking, 5> weights,
             attention::TapOptions options) {
  const TapProblem p(attention::Taps{input, offset, mask, options});
  const Grid grid{ceil_div(p.batch * p.queries * p.heads, kTapThreads), kTapThreads};
  dispatch_float_type(input.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, taps_to_points<T>, grid, p, TapValues<T>::of(p.taps, offset, mask),
           level.data<int64_t>(), locations.data<Working<T>>(), weights.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda

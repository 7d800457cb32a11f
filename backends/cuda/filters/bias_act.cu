// bias_act on CUDA: output = clamp(gain * act(input + bias)), or its gradient. The backward pass
// also sums the bias's gradient, so that each tensor is read once. Memory bandwidth is the limit,
// so each thread keeps several 16-byte loads in flight. There is a kernel for each mode of
// `Schedule`.
#include "common/filters/activation.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/math.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/streaming.cuh"

namespace cvops::cuda {
namespace {

using namespace activation;

constexpr int kThreads = 128;

// The forward pass (Order 0) or the backward pass (Order 1).
template <typename T, int Order, bool Smooth>
struct Pass {
  using A = Working<T>;
  static constexpr int kWidth = kPackWidth<T>;
  // The number of packs that a thread loads at once. Smooth activations take fewer, because their
  // arithmetic hides the latency and their code is long.
  static constexpr int kPacks = Smooth ? 2 : 4;
  Activation<A> activation;
  const T *input, *factor;
  T* output;
  MixedPrecisionView<T> bias;
  A* sums;

  // Processes kPacks packs that are `step` elements apart. part(i) says which elements of pack i
  // exist. The backward pass adds its results to `totals`.
  template <typename Part>
  __device__ __forceinline__ void run(int64_t first, int step, const Part& part,
                                      const A (&biases)[kWidth], A (&totals)[kWidth]) const {
    WidePack<T> inputs[kPacks], factors[kPacks];
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      inputs[p] = part(p).load(input + first + p * step);
      if (Order > 0) factors[p] = part(p).load(factor + first + p * step);
    }
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (part(p).end <= 0) break;
      A results[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        results[i] = activation.template at<Order, Smooth, Math<T>>(inputs[p][i] + biases[i]);
        if (Order > 0) totals[i] += results[i] *= factors[p][i];
      }
      if (Order == 0 || output) part(p).store(output + first + p * step, results);
    }
  }
};

// The kernel for long runs. A block takes one segment, which has a single bias, and its threads
// take consecutive packs. A block reduction gives the segment's partial sum.
template <typename T, int Order, bool Smooth>
__global__ __launch_bounds__(kThreads) void segment_kernel(const Pass<T, Order, Smooth> pass,
                                                           const Schedule schedule,
                                                           const FastDivisor by_segments,
                                                           const FastDivisor by_channels) {
  using A = Working<T>;
  constexpr int width = kPackWidth<T>, step = kThreads * width;
  const int64_t run = blockIdx.x / by_segments, skipped = blockIdx.x % by_segments * schedule.span;
  // Packs are aligned to 16 bytes, so a segment may begin in the middle of its first pack.
  const int64_t start = run * schedule.inner + skipped, aligned = start / width * width;
  const int begin = start - aligned, end = begin + min(schedule.span, schedule.inner - skipped);
  const A bias = pass.bias ? pass.bias[unsigned(run) % by_channels] : 0;
  A biases[width], totals[width] = {};
  for (A& each : biases) each = bias;
  CVOPS_NO_UNROLL
  for (int first = threadIdx.x * width; first < end; first += pass.kPacks * step) {
    const auto part = [&](int p) {
      return PackPart<T>{begin - first - p * step, end - first - p * step};
    };
    pass.run(aligned + first, step, part, biases, totals);
  }
  if (!pass.sums) return;
  for (int i = 1; i < width; ++i) totals[0] += totals[i];
  const A sum = block_reduce<kThreads>(totals[0], Add{});
  if (threadIdx.x == 0) pass.sums[blockIdx.x] = sum;
}

// The kernel for short runs. A thread takes the pack at one offset in every period of a period
// group. Its biases and partial sums therefore stay in registers, and no reduction is needed.
template <typename T, int Order, bool Smooth>
__global__ __launch_bounds__(kThreads) void period_kernel(const Pass<T, Order, Smooth> pass,
                                                          const Schedule schedule,
                                                          const FastDivisor by_inner,
                                                          const FastDivisor by_channels) {
  using A = Working<T>;
  constexpr int width = kPackWidth<T>;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x,
                packs = schedule.span / width;
  const int64_t period_group = thread / packs,
                start = period_group * schedule.repeats * schedule.span;
  const int offset = (thread - period_group * packs) * width, step = schedule.span;
  if (start >= schedule.elements) return;
  const int64_t end = min(schedule.elements, start + schedule.repeats * step);
  A biases[width] = {}, totals[width] = {};
  for (int i = 0; i < width && pass.bias; ++i)
    biases[i] = pass.bias[(offset + i) / by_inner % by_channels];
  CVOPS_NO_UNROLL
  for (int64_t first = start + offset; first < end; first += int64_t(pass.kPacks) * step) {
    const int left = min(end - first, int64_t(INT_MAX));
    pass.run(first, step, [&](int p) { return PackPart<T>{0, left - p * step}; }, biases, totals);
  }
  for (int i = 0; i < width && pass.sums; ++i)
    pass.sums[period_group * step + offset + i] = totals[i];
}

template <typename T, int Order, bool Smooth>
void launch_pass(const Context& context, const Pass<T, Order, Smooth>& pass,
                 const Schedule& schedule) {
  const FastDivisor by_channels(schedule.channels);
  if (schedule.repeats == 0) {
    launch(context, segment_kernel<T, Order, Smooth>, {schedule.segments(), kThreads}, pass,
           schedule, FastDivisor(schedule.segments_per_run()), by_channels);
  } else {
    const Grid grid{ceil_div(schedule.period_groups() * schedule.span / pass.kWidth, kThreads),
                    kThreads};
    launch(context, period_kernel<T, Order, Smooth>, grid, pass, schedule,
           FastDivisor(schedule.inner), by_channels);
  }
}

// `input`, `factor` and `output` have the same shape and the same dense layout, and are aligned to
// 16 bytes. `bias` is (channels). Without `factor`, `output` is the activation. With it, `output`
// is `factor` times the activation's derivative, and `sums` receives the partial sums that
// `Schedule` describes. Either result may then be absent.
CVOPS_KERNEL(bias_act, const Context& context, Arg<kFloat> input,
             OptionalArg<kSameOrWorking, 1> bias, OptionalArg<kSame> factor,
             OptionalArg<kSame> output, OptionalArg<kWorking, 1, 3> sums, ActivationOptions options,
             ScheduleOptions schedule_options) {
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Activation<Working<T>> activation(options);
    with_variant(bool(factor), activation.is_smooth(), [&](auto order, auto smooth) {
      const Pass<T, decltype(order)::value, decltype(smooth)::value> pass{
          activation,
          input.data<T>(),
          factor.data<T>(),
          output.data<T>(),
          MixedPrecisionView<T>(bias),
          sums.data<Working<T>>()};
      launch_pass(context, pass, Schedule(input, schedule_options));
    });
  });
}

}  // namespace
}  // namespace cvops::cuda

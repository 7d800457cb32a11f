// bias_act on the CPU: output = clamp(gain * act(input + bias)), or its gradient. The backward pass
// also sums the bias's gradient, so that each tensor is read once. Each thread takes a contiguous
// range of the tasks that `Schedule` defines, and SIMD lanes take consecutive elements.

// Without traps, GCC inverts `x < 0 ? 0 : x` into a comparison that takes NEON seven instructions.
#if defined(__aarch64__) && __GNUC__ >= 12
#pragma GCC optimize("trapping-math")
#endif

#include <vector>

#include "common/filters/activation.h"
#include "cpu/core/math.h"
#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

using namespace activation;

// The forward pass (Order 0) or the backward pass (Order 1).
template <typename T, int Order, bool Smooth>
struct Pass {
  using A = Working<T>;
  Activation<A> activation;
  const T *input, *factor;
  T* output;

  // Processes `count` elements from `first`. bias(i) returns the vector of biases at offset i. In
  // the backward pass, add(i, vector) receives each result for the bias's gradient.
  template <typename Bias, typename Add>
  CVOPS_INLINE void run(int64_t first, int64_t count, const Bias& bias, const Add& add) const {
    const Pass pass = *this;  // A local copy stays in registers, where no store can alias it.
    for_each_vector<T>(count, [&](auto block, int64_t i) CVOPS_INLINE_LAMBDA {
      const Vector<T> u = block.read(pass.input + first + i, 0) + bias(i);
      Vector<T> result = pass.activation.template at<Order, Smooth, Math>(u);
      if constexpr (Order > 0) {
        result *= block.read(pass.factor + first + i, 0);
        add(i, block.partial_lanes ? first_lanes(result, block.partial_lanes) : result);
      }
      if (Order == 0 || pass.output) block.write(pass.output + first + i, 0, result);
    });
  }

  // Processes one segment of a run, all of which has the same bias.
  void segment(const Schedule& schedule, const A* biases, int64_t index, A* sums) const {
    const int64_t run_index = index / schedule.segments_per_run();
    const int64_t first = index % schedule.segments_per_run() * schedule.span;
    const Vector<T> bias = broadcast(biases[run_index % schedule.channels]);
    Vector<T> sum{};
    run(run_index * schedule.inner + first, std::min(schedule.span, schedule.inner - first),
        [&](int64_t) { return bias; }, [&](int64_t, Vector<T> terms) { sum += terms; });
    if (sums) sums[index] = horizontal_sum(sum);
  }

  // Processes the offsets [offset, offset + length) of each period in a period group. `biases` has
  // one entry for each offset in a period.
  void period_group(const Schedule& schedule, const A* biases, int64_t index, int64_t offset,
                    int64_t length, A* sums) const {
    A totals[kMaxLength] = {};
    for (int64_t repeat = 0; repeat < schedule.repeats; ++repeat) {
      const int64_t first = (index * schedule.repeats + repeat) * schedule.span + offset;
      if (first >= schedule.elements) break;
      run(first, std::min(length, schedule.elements - first), [&](int64_t i) {
        return load(biases + offset + i);
      }, [&](int64_t i, Vector<T> terms) { store(totals + i, load(totals + i) + terms); });
    }
    if (sums) std::copy_n(totals, length, sums + index * schedule.span + offset);
  }

  static constexpr int64_t kMaxLength = 2048;
};

// Returns the biases in the working type. For segments there is one per channel. For period groups
// there is one per offset in a period, followed by a vector of zeros so that the last load is safe.
template <typename T>
std::vector<Working<T>> biases_for(const Schedule& schedule, const Tensor& bias) {
  std::vector<Working<T>> by_channel(schedule.channels);
  dispatch_geometry_type<T>(bias.dtype, [&](auto stored) {
    if (bias) convert(bias.data<decltype(stored)>(), by_channel.data(), schedule.channels);
  });
  if (schedule.repeats == 0) return by_channel;
  std::vector<Working<T>> by_offset(std::min(schedule.span, schedule.elements) + kLanes<T>);
  for (int64_t i = 0, channel = 0; i + kLanes<T> < int64_t(by_offset.size()); i += schedule.inner) {
    std::fill_n(&by_offset[i], schedule.inner, by_channel[channel]);
    channel = channel + 1 == schedule.channels ? 0 : channel + 1;
  }
  return by_offset;
}

template <typename T, int Order, bool Smooth>
void run_all(const Context& context, const Pass<T, Order, Smooth>& pass, const Schedule& schedule,
             const Working<T>* biases, Working<T>* sums) {
  const int64_t max_length = pass.kMaxLength, parts = ceil_div(schedule.span, max_length);
  const int64_t tasks = schedule.repeats ? schedule.period_groups() * parts : schedule.segments();
  parallel_region(context, 1, tasks, schedule.elements * (Smooth ? 16 : 2), [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        if (schedule.repeats) {
          const int64_t offset = task % parts * max_length;
          pass.period_group(schedule, biases, task / parts, offset,
                            std::min(max_length, schedule.span - offset), sums);
        } else {
          pass.segment(schedule, biases, task, sums);
        }
      }
    });
  });
}

// `input`, `factor` and `output` have the same shape and the same dense layout, and `bias` is
// (channels). Without `factor`, `output` is the activation. With it, `output` is `factor` times the
// activation's derivative, and `sums` receives the partial sums that `Schedule` describes. Either
// result may then be absent.
CVOPS_KERNEL(bias_act, const Context& context, Arg<kFloat> input,
             OptionalArg<kSameOrWorking, 1> bias, OptionalArg<kSame> factor,
             OptionalArg<kSame> output, OptionalArg<kWorking, 1, 3> sums, ActivationOptions options,
             ScheduleOptions schedule_options) {
  const Schedule schedule(input, schedule_options);
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Activation<Working<T>> activation(options);
    const auto biases = biases_for<T>(schedule, bias);
    with_variant(bool(factor), activation.is_smooth(), [&](auto order, auto smooth) {
      const Pass<T, order, smooth> pass{activation, input.data<T>(), factor.data<T>(),
                                        output.data<T>()};
      run_all(context, pass, schedule, biases.data(), sums.data<Working<T>>());
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

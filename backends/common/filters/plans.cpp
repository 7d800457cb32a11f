// The plans of the filters and activations. README.md shows which kernel runs when.
#include <algorithm>
#include <numeric>
#include <string>

#include "common/core/plan_parts.h"
#include "common/filters/activation.h"

namespace cvops::filters {
namespace {

using Maps = Arg<kFloat, 4>;

// ---- bias_act

CVOPS_OPTIONS(BiasActOptions, {
  int64_t dim;
  activation::Kind act;
  double alpha, gain;
  OptionalFloat clamp;
});

std::string name_of(activation::Kind kind) {
  std::string_view names = choices_of(kind);
  for (int i = 0; i < int(kind); ++i) take_name(names);
  return std::string(take_name(names));
}

// Divides the work as `Schedule` in activation.h describes, and sets the partial sums' sizes.
activation::ScheduleOptions schedule_for(const Plan& plan, const Tensor& input, int64_t channels,
                                         int64_t inner, Sizes& partial_sums) {
  // If at least this many consecutive elements share a bias, each task stays within one channel.
  constexpr int64_t kLongRun = 1024;
  // Such a task's size in bytes. A GPU streams fastest when a thread does two loads and ends.
  constexpr int64_t kCpuSegment = 1 << 14, kGpuSegment = 1 << 12;
  // A period has at least kPeriod elements, and is a multiple of kPack: 16 bytes of a 16-bit dtype.
  constexpr int64_t kPeriod = 2048, kPack = 8;
  // Below this many elements per row of channels, offsets across a few periods fit in 32 bits.
  constexpr int64_t kLongestRow = 1 << 24;

  const int64_t row = channels * inner, rows = input.numel() / row;
  if (inner >= kLongRun || row >= kLongestRow) {
    const int64_t segment = (plan.is_cuda() ? kGpuSegment : kCpuSegment) / size_of(input.dtype);
    partial_sums = {rows, channels, ceil_div(inner, segment)};
    return {channels, inner, segment, 0};
  }
  const int64_t rows_per_pack = kPack / std::gcd(row, kPack);
  const int64_t rows_per_period = ceil_div(ceil_div(kPeriod, row), rows_per_pack) * rows_per_pack;
  // More repeats leave fewer partial sums to add up, but also fewer tasks to run in parallel.
  const int64_t repeats = std::clamp<int64_t>(input.numel() >> 21, 4, 64);
  partial_sums = {ceil_div(rows, rows_per_period * repeats) * rows_per_period, channels, inner};
  return {channels, inner, rows_per_period * row, repeats};
}

// Writes the activation, or `factor` times its derivative if that is given. `output` has the layout
// that is nearest to the input's, and may be absent. With `needs_sums`, this also creates output 1,
// whose sum over axes 0 and 2 is that result's sum for each channel.
void activate(const Plan& plan, const Tensor& input, const Tensor& bias, const Tensor& factor,
              const Tensor& output, const BiasActOptions& options, bool needs_sums = false) {
  const Dtype working = working_dtype(input.dtype);
  const int64_t channels = bias ? bias.sizes[0] : 1;
  if (input.numel() == 0) {
    if (needs_sums) plan.output(1, working, {0, channels, 0});
    return;
  }
  const Layout layout = layout_of(input);
  const Tensor source = plan.aligned(input, input.dtype, layout);
  const int64_t inner =
      channels > 1 ? source.strides[(options.dim + input.dims) % input.dims] : input.numel();
  Sizes sums;
  const activation::ScheduleOptions schedule = schedule_for(plan, input, channels, inner, sums);
  const std::string act = name_of(options.act);
  plan.launch("bias_act",
              {source, plan.dense(bias, geometry_dtype(input, {bias})),
               plan.aligned(factor, input.dtype, layout), output,
               needs_sums ? plan.output(1, working, sums) : Tensor{}},
              {{"act", act.c_str()},
               {"alpha", options.alpha},
               {"gain", options.gain},
               {"clamp", options.clamp.value_or(INFINITY)},
               {"channels", schedule.channels},
               {"inner", schedule.inner},
               {"span", schedule.span},
               {"repeats", schedule.repeats}});
}

Tensor output_like(const Plan& plan, const Tensor& input) {
  return plan.output(0, input.dtype, Sizes::of(input), layout_of(input));
}

CVOPS_OP(bias_act, (output), const Plan& plan, Arg<kFloat> input, OptionalArg<kFloat, 1> bias,
         BiasActOptions options) {
  if (bias) {
    plan.require(options.dim >= -input.dims && options.dim < input.dims,
                 {"dim is ", options.dim, "; expected an axis of input, which has ", input.dims});
    plan.require_shape("bias", bias, {input.sizes[(options.dim + input.dims) % input.dims]});
    plan.require_range("the length of bias", bias.sizes[0], 0, (1 << 18) - 1);
  }
  plan.require_finite("alpha", options.alpha);
  plan.require_finite("gain", options.gain);
  plan.require(options.clamp.value_or(0) >= 0,
               {"clamp is ", options.clamp.value, "; expected none or at least 0"});
  activate(plan, input, bias, {}, output_like(plan, input), options);
}

CVOPS_PRIVATE_OP(bias_act_gradients, (grad_input, partial_sums), const Plan& plan, Arg<kFloat> grad,
                 Arg<kFloat> input, OptionalArg<kFloat, 1> bias, BiasActOptions options,
                 IntList<2> needs) {
  const Tensor grad_input = needs[0] ? output_like(plan, input) : Tensor{};
  activate(plan, input, bias, grad, grad_input, options, needs[1]);
}

// ---- upfirdn2d

CVOPS_OPTIONS(UpfirdnOptions, {
  IntList<2> up, down;  // along x, and then y
  IntList<4> padding;   // left, right, top, bottom
  bool flip_filter;
  double gain;
});

// The filter's length along x (0) or y (1). One of a single axis is applied along both.
int64_t taps_along(const Tensor& filter, int axis) {
  return filter.sizes[axis == 0 ? filter.dims - 1 : 0];
}

// Checks the arguments, and returns the result's sizes.
Sizes resampled_sizes(const Plan& plan, const Tensor& input, const Tensor& filter,
                      const UpfirdnOptions& o) {
  constexpr int64_t kMaxFactor = 1 << 10, kMaxSide = 1 << 28;
  plan.require_range("the number of taps in filter", filter.numel(), 1, 1 << 16);
  plan.require_range("up", o.up, 1, kMaxFactor);
  plan.require_range("down", o.down, 1, kMaxFactor);
  plan.require_range("padding", o.padding, -kMaxSide, kMaxSide);
  plan.require_finite("gain", o.gain);
  Sizes sizes = Sizes::of(input);
  for (const int axis : {0, 1}) {
    int64_t& side = sizes.items[3 - axis];
    plan.require(
        side <= kMaxSide / o.up[axis],
        {"input has shape ", input, "; expected sides up to ", kMaxSide, " when upsampled"});
    const int64_t padded = side * o.up[axis] + o.padding[2 * axis] + o.padding[2 * axis + 1];
    plan.require(padded >= taps_along(filter, axis),
                 {"a side of the upsampled input is ", padded,
                  " with its padding; expected it to hold the filter, ", filter});
    side = (padded - taps_along(filter, axis)) / o.down[axis] + 1;
  }
  // The kernels index within a row in 32 bits.
  const Sizes row{
      input.sizes[3] * o.up[0] + std::abs(o.padding[0]) + std::abs(o.padding[1]) + o.down[0] - 1,
      layout_of(input) == Layout::channels_last ? input.sizes[1] : 1};
  plan.require(row.product() < 1 << 24,
               {"input has shape ", input,
                "; expected fewer than 2^24 elements an upsampled row, with its padding"});
  return sizes;
}

// Fills `result`, which is dense in that layout. Its size implies the right and bottom padding.
void resample(const Plan& plan, const Tensor& source, const Tensor& filter, const Tensor& result,
              Layout layout, const UpfirdnOptions& o) {
  if (result.numel() == 0) return;
  plan.launch("upfirdn2d",
              {plan.dense(source, layout), plan.dense(filter, working_dtype(source.dtype)), result},
              {{"up", o.up},
               {"down", o.down},
               {"padding", {o.padding[0], o.padding[2]}},
               {"gain", o.gain},
               {"flip", o.flip_filter},
               {"channels_last", layout == Layout::channels_last}});
}

CVOPS_OP(upfirdn2d, (output), const Plan& plan, Maps input, Arg<kFloat, 1, 2> filter,
         UpfirdnOptions options) {
  const Sizes sizes = resampled_sizes(plan, input, filter, options);
  const Layout layout = layout_of(input);
  resample(plan, input, filter, plan.output(0, input.dtype, sizes, layout), layout, options);
}

// The input's gradient is the same op, with up and down swapped and the filter flipped.
CVOPS_PRIVATE_OP(upfirdn2d_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Arg<kFloat, 1, 2> filter, UpfirdnOptions options) {
  const int64_t left = taps_along(filter, 0) - 1 - options.padding[0];
  const int64_t top = taps_along(filter, 1) - 1 - options.padding[2];
  resample(plan, grad, filter, output_like(plan, input), layout_of(input),
           {options.down, options.up, {{left, 0, top, 0}, 4}, !options.flip_filter, options.gain});
}

// ---- filtered_lrelu

CVOPS_OPTIONS(LreluOptions, {
  IntList<4> padding;  // left, right, top, bottom
  double gain, slope, clamp;
  bool flip_filter;
});

struct LreluInputs {
  Tensor input, filter_up, filter_down, bias;
};

// Runs the forward pass, or the backward pass if `grad` is given.
void launch_lrelu(const Plan& plan, const LreluInputs& in, const Tensor& grad, const Tensor& result,
                  const Tensor& grad_bias, const LreluOptions& o) {
  const Dtype dtype = working_dtype(in.input.dtype);
  const Tensor input = plan.as_portable(in.input), upstream = plan.as_portable(grad);
  const Tensor up = plan.dense(in.filter_up, dtype), down = plan.dense(in.filter_down, dtype);
  const Tensor bias = plan.dense(in.bias, dtype);
  const Options options{{"padding", o.padding},
                        {"gain", o.gain},
                        {"slope", o.slope},
                        {"clamp", o.clamp},
                        {"flip", o.flip_filter}};
  if (plan.is_cuda()) {
    plan.launch("filtered_lrelu", {input, up, down, bias, upstream, result, grad_bias}, options);
  } else {
    plan.launch("filtered_lrelu", {input, up, down, bias, upstream, result}, options);
  }
}

// CUDA has no fused kernel for float64, because the accumulators would not fit in registers.
void lrelu_in_steps(const Plan& plan, const LreluInputs& in, const Tensor& output,
                    const LreluOptions& o) {
  using activation::Kind;
  const int64_t up = in.filter_up.sizes[0] / 6;
  const UpfirdnOptions upsampling{
      {{up, up}, 2}, {{1, 1}, 2}, o.padding, o.flip_filter, o.gain * up * up};
  const UpfirdnOptions downsampling{{{1, 1}, 2}, {{2, 2}, 2}, {{}, 4}, o.flip_filter, 1};
  const Tensor biased = plan.scratch(output.dtype, Sizes::of(in.input));
  activate(plan, plan.dense(in.input), in.bias, {}, biased, {1, Kind::linear, 0, 1});
  const Sizes sizes = resampled_sizes(plan, biased, in.filter_up, upsampling);
  const Tensor upsampled = plan.scratch(output.dtype, sizes);
  const Tensor activated = plan.scratch(output.dtype, sizes);
  resample(plan, biased, in.filter_up, upsampled, Layout::contiguous, upsampling);
  activate(plan, upsampled, {}, {}, activated, {1, Kind::lrelu, o.slope, 1, {true, o.clamp}});
  resample(plan, activated, in.filter_down, output, Layout::contiguous, downsampling);
}

CVOPS_OP(filtered_lrelu, (output), const Plan& plan, Maps input, Arg<kFloat, 1> filter_up,
         Arg<kFloat, 1, 2> filter_down, OptionalArg<kFloat, 1> bias, LreluOptions options) {
  constexpr int64_t kMaxPadding = 1 << 12;
  plan.require_shape("bias", bias, {input.sizes[1]});
  plan.require(
      options.gain > 0 && options.gain < 1e30 && options.slope >= 0 && options.slope < 1e30 &&
          options.clamp >= 0,
      {"gain, slope and clamp are ", options.gain, ", ", options.slope, " and ", options.clamp,
       "; expected the first above 0, the others at least 0, and the first two finite"});
  plan.require_range("padding", options.padding, -kMaxPadding, kMaxPadding);
  const int64_t taps = filter_up.sizes[0];
  plan.require(taps == 12 || (taps == 24 && filter_down.dims == 1),
               {"filter_up has shape ", filter_up,
                "; expected (12), or (24) with a filter_down of one axis"});
  plan.require_shape("filter_down", filter_down, filter_down.dims == 1 ? Sizes{12} : Sizes{12, 12});
  Sizes sizes = Sizes::of(input), padded{0, 0};
  for (const int axis : {0, 1}) {
    int64_t& side = sizes.items[3 - axis];
    const int64_t margins = options.padding[2 * axis] + options.padding[2 * axis + 1];
    plan.require_range("a side of input", side, 0, 1 << 30);
    padded.items[axis] = 4 * side + std::max<int64_t>(margins, 0);
    side = (side * (taps / 6) + margins - taps - 9) / 2;
    plan.require(side >= 1, {"with padding ", options.padding, ", input of shape ", input,
                             " leaves no result"});
  }
  plan.require(padded.product() < int64_t(1) << 32,
               {"input has shape ", input, "; expected fewer than 2^28 pixels, with the padding"});

  const LreluInputs in{input, filter_up, filter_down, bias};
  const Dtype written = plan.is_cuda() ? input.dtype : working_dtype(input.dtype);
  write_output(plan, 0, input.dtype, sizes, written, [&](const Tensor& result) {
    if (plan.is_cuda() && written == Dtype::float64)
      return lrelu_in_steps(plan, in, result, options);
    launch_lrelu(plan, in, {}, result, {}, options);
  });
}

// This is not for float64 on CUDA. On the CPU it gives no `grad_bias`, which is the sum of
// `grad_input`, and that has the working dtype.
CVOPS_PRIVATE_OP(filtered_lrelu_gradients, (grad_input, grad_bias), const Plan& plan, Maps grad,
                 Maps input, Arg<kFloat, 1> filter_up, Arg<kFloat, 1, 2> filter_down,
                 OptionalArg<kFloat, 1> bias, LreluOptions options, IntList<2> needs) {
  const Dtype working = working_dtype(input.dtype);
  const Tensor grad_input =
      plan.output(0, plan.is_cuda() ? input.dtype : working, Sizes::of(input));
  const Tensor grad_bias =
      plan.is_cuda() && needs[1] ? plan.output(1, working, {input.sizes[1]}) : Tensor{};
  launch_lrelu(plan, {input, filter_up, filter_down, bias}, grad, grad_input, grad_bias, options);
}

// ---- CARAFE and correlation, whose passes windows.h defines

constexpr int64_t kMaxWindow = 1 << 10;

// The three factors of the trilinear sum, or the derivatives by them.
struct Factors {
  Tensor fine, weights, coarse;
};

struct Window {
  int64_t size, scale;
  IntList<2> dilation{{1, 1}, 2};
};

// Float32 masks beside 16-bit features are not rounded: all three factors become float32.
Dtype window_dtype(const Plan& plan, const Tensor& coarse, const Tensor& weights) {
  return plan.is_cuda() ? geometry_dtype(coarse, {weights}) : working_dtype(coarse.dtype);
}

// Writes the derivatives that are present, from the factors that those read. The CPU's kernel needs
// coarse rows as wide as the fine ones. So there each coarse pixel is repeated `scale` times along
// x, and the derivative by it has a value for each copy.
void differentiate(const Plan& plan, Dtype dtype, const Factors& given, const Factors& by,
                   const Window& window) {
  const Tensor fine = by.weights || by.coarse ? plan.dense(given.fine, dtype) : Tensor{};
  const Tensor weights = by.fine || by.coarse ? plan.dense(given.weights, dtype) : Tensor{};
  Tensor coarse = by.fine || by.weights ? plan.dense(given.coarse, dtype) : Tensor{};
  const Options options{
      {"size", window.size}, {"scale", window.scale}, {"dilation", window.dilation}};
  if (plan.is_cuda()) {
    const Tensor like = dense_view(nullptr, dtype, {0});
    plan.launch("window_sums", {like, fine, weights, coarse, by.fine, by.weights, by.coarse},
                options);
    return;
  }
  if (coarse && window.scale > 1) {
    const Tensor copies = plan.scratch(dtype, {coarse.numel(), window.scale});
    plan.copy(expanded(reshaped(coarse, {coarse.numel(), 1}), Sizes::of(copies)), copies);
    coarse = reshaped(copies, Sizes::of(coarse, 0, 3) + Sizes{coarse.sizes[3] * window.scale});
  }
  const auto run = [&](const char* work, std::initializer_list<Tensor> tensors) {
    plan.launch("windows", tensors, options + Options{{"work", work}});
  };
  if (by.fine.numel()) run("mix", {by.fine, weights, coarse});
  if (by.weights.numel()) run("match", {fine, by.weights, coarse});
  if (by.coarse.numel()) run("spread", {fine, weights, by.coarse});
}

void require_few_pixels(const Plan& plan, const char* name, const Tensor& fine) {
  plan.require(Sizes::of(fine, 2).product() < 1 << 30,
               {name, " has shape ", fine, "; expected fewer than 2^30 pixels"});
}

CVOPS_OP(carafe, (output), const Plan& plan, Maps features, Maps masks, int64_t kernel_size,
         int64_t group_size, int64_t scale_factor) {
  plan.require_range("kernel_size", kernel_size, 1, kMaxWindow);
  plan.require_range("scale_factor", scale_factor, 1, kMaxWindow);
  plan.require(kernel_size % 2, {"kernel_size is ", kernel_size, "; expected an odd number"});
  plan.require(group_size > 0 && features.sizes[1] % group_size == 0,
               {"group_size is ", group_size,
                "; expected a positive divisor of features' C=", features.sizes[1]});
  const Sizes sides{Sizes{features.sizes[2], scale_factor}.product(),
                    Sizes{features.sizes[3], scale_factor}.product()};
  const int64_t taps = Sizes{group_size, kernel_size, kernel_size}.product();
  plan.require_shape("masks", masks, Sizes{features.sizes[0], taps} + sides);
  require_few_pixels(plan, "masks", masks);
  const Dtype dtype = window_dtype(plan, features, masks);
  write_output(plan, 0, features.dtype, Sizes::of(features, 0, 2) + sides, dtype,
               [&](const Tensor& mixed) {
    differentiate(plan, dtype, {{}, masks, features}, {mixed}, {kernel_size, scale_factor});
  });
}

// On the CPU, `grad_features` has `scale_factor` values for each pixel, which the caller adds up.
CVOPS_PRIVATE_OP(carafe_gradients, (grad_features, grad_masks), const Plan& plan, Maps grad,
                 Maps features, Maps masks, int64_t kernel_size, int64_t group_size,
                 int64_t scale_factor, IntList<2> needs) {
  const Dtype dtype = window_dtype(plan, features, masks);
  const Sizes spread = Sizes::of(features, 0, 3) + Sizes::of(plan.is_cuda() ? features : masks, 3);
  const Factors by{{},
                   needs[1] ? plan.output(1, dtype, Sizes::of(masks)) : Tensor{},
                   needs[0] ? plan.output(0, dtype, spread) : Tensor{}};
  differentiate(plan, dtype, {grad, masks, features}, by, {kernel_size, scale_factor});
}

CVOPS_OP(correlation, (output), const Plan& plan, Maps input1, Arg<kSame, 4> input2,
         int64_t max_displacement, IntList<2> dilation_patch) {
  plan.require_shape("input2", input2, Sizes::of(input1));
  plan.require_range("max_displacement", max_displacement, 0, kMaxWindow / 2);
  plan.require_range("dilation_patch", dilation_patch, 1, kMaxWindow);
  require_few_pixels(plan, "input1", input1);
  const Window window{2 * max_displacement + 1, 1, dilation_patch};
  const Dtype dtype = window_dtype(plan, input2, {});
  const Sizes sizes = Sizes{input1.sizes[0], window.size * window.size} + Sizes::of(input1, 2);
  write_output(plan, 0, input1.dtype, sizes, dtype, [&](const Tensor& matched) {
    differentiate(plan, dtype, {input1, {}, input2}, {{}, matched}, window);
  });
}

CVOPS_PRIVATE_OP(correlation_gradients, (grad_input1, grad_input2), const Plan& plan, Maps grad,
                 Maps input1, Maps input2, int64_t max_displacement, IntList<2> dilation_patch,
                 IntList<2> needs) {
  const Dtype dtype = window_dtype(plan, input2, grad);
  const Factors by{needs[0] ? plan.output(0, dtype, Sizes::of(input1)) : Tensor{},
                   {},
                   needs[1] ? plan.output(1, dtype, Sizes::of(input2)) : Tensor{}};
  differentiate(plan, dtype, {input1, grad, input2}, by,
                {2 * max_displacement + 1, 1, dilation_patch});
}

}  // namespace
}  // namespace cvops::filters

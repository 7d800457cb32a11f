// The activation functions of bias_act with their derivatives, and how its work is divided into
// tasks.
#pragma once

#include <cmath>

#include "common/core/kernel.h"
#include "common/core/logistic.h"

namespace cvops::activation {

CVOPS_CHOICES(Kind, linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus, swish);

CVOPS_OPTIONS(ActivationOptions, {
  Kind act;
  double alpha, gain, clamp;
});

CVOPS_OPTIONS(ScheduleOptions, { int64_t channels, inner, span, repeats; });

template <typename A>
struct Activation {
  Kind kind;
  A gain, gain_below_zero, clamp;

  explicit Activation(const ActivationOptions& options)
      : kind(options.act),
        gain(options.gain),
        gain_below_zero(options.gain * (kind == Kind::linear ? 1
                                        : kind == Kind::relu ? 0
                                                             : options.alpha)),
        clamp(options.clamp) {}

  // linear, relu and lrelu are piecewise linear. All the others are called smooth.
  bool is_smooth() const { return kind > Kind::lrelu; }

  // Returns the activation's value at u (Order 0) or its derivative (Order 1), with the gain and
  // the clamp applied. The comparisons are written so that a NaN input gives a NaN value.
  template <int Order, bool Smooth, typename Math, typename V>
  CVOPS_INLINE V at(V u) const {
    V derivatives[2] = {};
    if constexpr (Smooth) {
      evaluate_smooth<Math>(u, derivatives);
      for (V& each : derivatives) each *= gain;
    } else {
      derivatives[1] = u <= 0 ? V{} + gain_below_zero : V{} + gain;
      // relu of minus infinity must be 0, but the product 0 * -inf would be NaN.
      const A lowest = kind == Kind::relu ? 0 : -A(INFINITY);
      derivatives[0] = derivatives[1] * (u < lowest ? V{} : u);
    }
    if (clamp == A(INFINITY)) return derivatives[Order];
    const V limit = Order > 0 ? V{} : derivatives[0] < 0 ? V{} - clamp : V{} + clamp;
    return Math::abs(derivatives[0]) >= clamp ? limit : derivatives[Order];
  }

 private:
  template <typename Math, typename V>
  CVOPS_INLINE void evaluate_smooth(V u, V (&f)[2]) const {
    if (kind == Kind::tanh) {
      const V m = Math::expm1(-2 * Math::abs(u)), negative = Math::divide(m, m + 2);
      f[0] = u < 0 ? negative : -negative, f[1] = 1 - f[0] * f[0];
    } else if (kind == Kind::elu || kind == Kind::selu) {
      const A scale = kind == Kind::elu ? 1 : A(1.0507009873554805);
      const A negative_scale = kind == Kind::elu ? 1 : A(1.0507009873554805 * 1.6732632423543772);
      f[0] = u < 0 ? negative_scale * Math::expm1(u) : scale * u;
      f[1] = u < 0 ? negative_scale * Math::exp(u) : V{} + scale;
    } else if (kind == Kind::softplus) {
      const Logistic<Math, V> s(u);
      f[0] = s.softplus, f[1] = s.p;
    } else {
      // sigmoid and swish need no logarithm, so zero is passed in its place.
      const Logistic<Math, V> s(u, Logistic<Math, V>::decay(u), V{});
      const V sigmoid_slope = s.p * s.q;
      f[0] = kind == Kind::swish ? u * s.p : s.p;
      f[1] = kind == Kind::swish ? s.p + u * sigmoid_slope : sigmoid_slope;
    }
  }
};

// Divides the input, seen as a flat array, into tasks. A run of `inner` consecutive elements shares
// one bias, and the runs cycle through the channels. Each task writes its own partial sums of the
// bias's gradient, so the result is deterministic. `_schedule` in bias_act.py picks one of two
// modes:
//
// With long runs, as in large NCHW maps, `repeats` is 0. A task is a segment of up to `span`
// elements of one run, so it has one bias and one partial sum.
//
// With short runs, as in channels-last maps, `span` is a period: a length after which the pattern
// of biases repeats. A period group is `repeats` consecutive periods, and it has one partial sum
// for each offset within the period.
struct Schedule {
  int64_t elements, channels, inner;
  int64_t span, repeats;

  Schedule(const Tensor& input, const ScheduleOptions& options)
      : elements(input.numel()),
        channels(options.channels),
        inner(options.inner),
        span(options.span),
        repeats(options.repeats) {}

  CVOPS_INLINE int64_t segments_per_run() const { return ceil_div(inner, span); }
  int64_t segments() const { return elements / inner * segments_per_run(); }
  int64_t period_groups() const { return ceil_div(elements, span * repeats); }
};

// Calls body(order, smooth) with both as compile-time constants.
template <typename Body>
void with_variant(int order, bool smooth, const Body& body) {
  using std::integral_constant;
  const auto with_order = [&](auto order) {
    smooth ? body(order, std::true_type{}) : body(order, std::false_type{});
  };
  order == 0 ? with_order(integral_constant<int, 0>{}) : with_order(integral_constant<int, 1>{});
}

}  // namespace cvops::activation

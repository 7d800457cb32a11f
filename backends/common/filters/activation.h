// The activations of bias_act with their derivatives, and how its work is shared out.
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

  bool is_smooth() const { return kind > Kind::lrelu; }

  // The value (order 0) or the slope (order 1), with gain and clamp. Comparisons are such that NaN
  // comes through.
  template <int Order, bool Smooth, typename Math, typename V>
  CVOPS_INLINE V at(V u) const {
    V derivatives[2] = {};
    if constexpr (Smooth) {
      evaluate_smooth<Math>(u, derivatives);
      for (V& each : derivatives) each *= gain;
    } else {
      derivatives[1] = u <= 0 ? V{} + gain_below_zero : V{} + gain;
      // relu of minus infinity is 0, not a product.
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
      const Logistic<Math, V> s(u, Logistic<Math, V>::decay(u), V{});  // which needs no logarithm
      const V sigmoid_slope = s.p * s.q;
      f[0] = kind == Kind::swish ? u * s.p : s.p;
      f[1] = kind == Kind::swish ? s.p + u * sigmoid_slope : sigmoid_slope;
    }
  }
};

// In memory, `inner` elements in a row share a bias, and the channels repeat. Each task leaves its
// own sums for the bias's gradient, so their order is fixed.
struct Schedule {
  int64_t elements, channels, inner;
  // With no repeats, a task is a segment of this length from one run of a channel, and has one sum.
  // Otherwise this is a period of the biases, and a slab of `repeats` periods has a sum at each
  // place.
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

// Calls body with the order and whether the activation is smooth, as constants.
template <typename Body>
void with_variant(int order, bool smooth, const Body& body) {
  using std::integral_constant;
  const auto with_order = [&](auto order) {
    smooth ? body(order, std::true_type{}) : body(order, std::false_type{});
  };
  order == 0 ? with_order(integral_constant<int, 0>{}) : with_order(integral_constant<int, 1>{});
}

}  // namespace cvops::activation

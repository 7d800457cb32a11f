// The mathematics of the sigmoid and softmax focal losses, for both backends.
//
// The focal loss is -(1 - p_t)^gamma * log(p_t), where p_t is the probability of the right answer.
// In terms of z = log((1 - p_t) / p_t), the log-odds of being wrong, that is
//
//   sigmoid(z)^gamma * softplus(z)
//
// For the sigmoid loss, z is the logit, negated if its class is the label. For the softmax loss, z
// is the log-sum-exp of the other logits minus the label's logit. The derivative of that z is -1
// for the label's logit, and for the other logits it is their softmax among themselves.
#pragma once

#include <cmath>

#include "common/core/kernel.h"
#include "common/core/logistic.h"

namespace cvops::focal {

// This stands in for minus infinity, which would give NaN when multiplied by zero or subtracted
// from itself.
constexpr float kLowestLogit = -1e30f;

// This tag selects gamma = 2, the usual value, whose power needs no exponential.
struct GammaIsTwo {};

// The loss before alpha and the class weight, and its derivative in z. V is a scalar on CUDA and a
// SIMD vector on the CPU.
template <typename Math, typename V>
struct FocalTerm {
  V loss, derivative;

  // `precomputed` is passed on to Logistic, for a caller that already has exp(-|z|) and its log1p.
  template <typename A, typename... Precomputed>
  CVOPS_INLINE FocalTerm(V z, A gamma, Precomputed... precomputed) {
    const Logistic<Math, V> s(z < A(kLowestLogit) ? V{} + A(kLowestLogit) : z, precomputed...);
    const V modulating_factor = Math::exp(-gamma * s.mirrored_softplus);
    loss = modulating_factor * s.softplus;
    derivative = modulating_factor * (s.p + gamma * s.q * s.softplus);
  }

  CVOPS_INLINE FocalTerm(V z, GammaIsTwo) {
    const Logistic<Math, V> s(z);
    loss = s.p * s.p * s.softplus;
    derivative = s.p * s.p * (s.p + 2 * s.q * s.softplus);
  }
};

// Returns z for the softmax loss. `max_logit` is the maximum of kLowestLogit and the logits other
// than the label's, and `sum` is the sum of exp(logit - max_logit) over those logits.
template <typename Math, typename V>
CVOPS_INLINE V log_odds_against(V logit, V max_logit, V& sum) {
  sum = sum < 1 ? V{} + 1 : sum;  // The sum is 0 if there is no other class.
  return max_logit - logit + Math::log(sum);
}

// The options of all four kernels.
CVOPS_OPTIONS(LossOptions, {
  double gamma, alpha;
  double scale;  // This multiplies a reduced loss: 1 / N for a mean, and otherwise 1.
});

template <typename T>
struct Problem {
  using A = Working<T>;
  const T* logits;
  const int64_t* labels;
  const A* weights;
  int64_t rows;
  int classes;
  A gamma, alpha, one_minus_alpha;
  double scale;  // This multiplies a reduced loss.

  Problem(const Tensor& input, const Tensor& target, const Tensor& weight,
          const LossOptions& options)
      : logits(input.data<T>()),
        labels(target.data<int64_t>()),
        weights(weight.data<A>()),
        rows(input.sizes[0]),
        classes(input.sizes[1]),
        gamma(options.gamma),
        alpha(options.alpha),
        one_minus_alpha(1 - options.alpha),
        scale(options.scale) {}

  struct Row {
    int label;  // This is -1 if no class of the row is the label.
    A weight;   // This is NaN if the label is out of range.
  };

  // Looks up a row's label and class weight. With `has_background`, the label C is valid too.
  CVOPS_INLINE Row row(int64_t row_index, bool has_background) const {
    const int64_t label = labels[row_index];
    if (label < 0) return {-1, 1};
    if (label >= classes) return {-1, has_background && label == classes ? 1 : A(NAN)};
    return {int(label), weights ? weights[label] : 1};
  }
};

}  // namespace cvops::focal

// Both focal losses are one function of z, the log-odds of being wrong:
//
//   sigmoid(z)^gamma * softplus(z)
//
// For a binary class z is the logit, negated if the class is the label. For a softmax it is the
// log-sum-exp of the other logits less the label's, whose slopes are the others' own softmax and
// -1.
#pragma once

#include <cmath>

#include "common/core/kernel.h"
#include "common/core/logistic.h"

namespace cvops::focal {

// Stands for minus infinity, from which zero times, or itself less, would be NaN.
constexpr float kLowestLogit = -1e30f;

// The usual gamma, whose power needs no exponential.
struct GammaIsTwo {};

template <typename Math, typename V>
struct FocalTerm {
  V loss, derivative;

  // `known` is any more that Logistic takes.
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

// `largest` is of the other logits and kFloor, and `sum` of their exponentials less that.
template <typename Math, typename V>
CVOPS_INLINE V log_odds_against(V logit, V max_logit, V& sum) {
  sum = sum < 1 ? V{} + 1 : sum;  // if there are none
  return max_logit - logit + Math::log(sum);
}

// What the launcher passes first to each kernel.
CVOPS_OPTIONS(LossOptions, {
  double gamma, alpha;
  double scale;  // of the sum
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
  double scale;  // of the sum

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
    int label;  // -1 for none
    A weight;   // NaN for a label that is too large
  };

  CVOPS_INLINE Row row(int64_t row_index, bool has_background) const {
    const int64_t label = labels[row_index];
    if (label < 0) return {-1, 1};
    if (label >= classes) return {-1, has_background && label == classes ? 1 : A(NAN)};
    return {int(label), weights ? weights[label] : 1};
  }
};

}  // namespace cvops::focal

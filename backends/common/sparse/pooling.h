// Max pooling over a table, on both native backends.
#pragma once

#include <cmath>

#include "common/core/arithmetic.h"
#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

// With `grad`, the table is the reversed one and `maxima` the forward pass's result.
template <typename T>
void pool(const Context& context, const T* features, const Tensor& pairs, int64_t others,
          const T* maxima, const T* grad, const Tensor& result, Working<T> floor) {
  using A = Working<T>;
  const int64_t channels = result.sizes[1], taps = pairs.sizes[1];
  for_each(context, result.sizes[0], ceil_div(channels, kSpan),
           [=, table = pairs.data<const int>(), output = result.data<T>()] CVOPS_DEVICE(
               int64_t row, int64_t span) {
    const int64_t own = row * channels + span * kSpan, left = channels - span * kSpan;
    A values[kSpan];
    for_span(left, [&](int c) { values[c] = grad ? 0 : floor; });
    bool has_pairs = false, is_bad = false;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t other = table[row * taps + tap], place = other * channels + span * kSpan;
      is_bad |= other < sparse::kNoPair;
      if (other < 0 || other >= others) continue;
      has_pairs = true;
      if (grad) {
        for_span(left, [&](int c) {
          const A value = A(features[own + c]), upstream = A(grad[place + c]);
          const bool attains = (value == A(maxima[place + c])) & (std::fabs(value) < INFINITY);
          values[c] += attains | (value != value) ? upstream : 0;
        });
      } else {
        for_span(left, [&](int c) { values[c] = max_or_nan(values[c], A(features[place + c])); });
      }
    }
    for_span(left, [&](int c) {
      output[own + c] = T(is_bad ? A(NAN) : has_pairs ? values[c] : 0);
    });
  });
}

CVOPS_KERNEL(sparse_max_pool, const Context& context, Arg<kPortable, 2> features,
             Arg<kInt32, 2> table, OptionalArg<kSame, 2> maxima, OptionalArg<kSame, 2> grad,
             Arg<kSame, 2> result, double floor) {
  with_portable_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    pool<T>(context, features.data<T>(), table, grad ? grad.sizes[0] : features.sizes[0],
            maxima.data<T>(), grad.data<T>(), result, floor);
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

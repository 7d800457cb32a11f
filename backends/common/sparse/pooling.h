// Sparse max, sum and mean pooling over a rulebook, forward and backward. Both native backends
// compile this file.
#pragma once

#include <cmath>

#include "common/core/arithmetic.h"
#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

// One call (a thread on CUDA) makes kSpan channels of one row of `result`, and loops over the taps.
// Both directions gather, so neither needs atomics.
//
// The forward pass takes the maximum of `floor` and the inputs, or 0 for a row with no input. The
// backward pass has `grad`, the reversed rulebook, and the forward result in `maxima`. A finite
// input gets the gradient of every output that it equals, and a NaN that of every output it feeds.
template <typename T>
void max_pool(const Context& context, const T* features, const Tensor& rulebook_tensor,
              int64_t other_rows, const T* maxima, const T* grad, const Tensor& result,
              Working<T> floor) {
  using A = Working<T>;
  const int64_t channels = result.sizes[1], taps = rulebook_tensor.sizes[1];
  for_each(context, result.sizes[0], ceil_div(channels, kSpan),
           [=, rulebook = rulebook_tensor.data<const int>(),
            output = result.data<T>()] CVOPS_DEVICE(int64_t row, int64_t span) {
    const int64_t offset = row * channels + span * kSpan, remaining = channels - span * kSpan;
    A values[kSpan];
    for_span(remaining, [&](int c) { values[c] = grad ? 0 : floor; });
    bool has_pairs = false, is_bad = false;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t other_row = rulebook[row * taps + tap],
                    other_offset = other_row * channels + span * kSpan;
      is_bad |= other_row < sparse::kNoPair;
      if (other_row < 0 || other_row >= other_rows) continue;
      has_pairs = true;
      if (grad) {
        for_span(remaining, [&](int c) {
          const A value = A(features[offset + c]), upstream = A(grad[other_offset + c]);
          const bool is_maximum =
              (value == A(maxima[other_offset + c])) & (std::fabs(value) < INFINITY);
          values[c] += is_maximum | (value != value) ? upstream : 0;
        });
      } else {
        for_span(remaining,
                 [&](int c) { values[c] = max_or_nan(values[c], A(features[other_offset + c])); });
      }
    }
    for_span(remaining, [&](int c) {
      output[offset + c] = T(is_bad ? A(NAN) : has_pairs ? values[c] : 0);
    });
  });
}

// All tensors are contiguous, and `features` is (N, C). In the forward pass `rulebook` is (M, K)
// and `result` (M, C). In the backward pass `rulebook` is the reversed one (N, K), `maxima` and
// `grad` are (M, C), and `result` is (N, C).
CVOPS_KERNEL(sparse_max_pool, const Context& context, Arg<kPortable, 2> features,
             Arg<kInt32, 2> rulebook, OptionalArg<kSame, 2> maxima, OptionalArg<kSame, 2> grad,
             Arg<kSame, 2> result, double floor) {
  dispatch_portable_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    max_pool<T>(context, features.data<T>(), rulebook, grad ? grad.sizes[0] : features.sizes[0],
                maxima.data<T>(), grad.data<T>(), result, floor);
  });
}

// Sums the rows of `sources` that each row of the rulebook names, with the work divided as in
// max_pool. The forward pass of a mean divides each sum by its number of terms. Its backward pass
// has the reversed rulebook, and multiplies each term by the source row's entry of `shares`.
template <typename T>
void sum_pool(const Context& context, const Tensor& sources, const Tensor& rulebook_tensor,
              const Working<T>* shares, bool divides, const Tensor& result) {
  using A = Working<T>;
  const int64_t channels = result.sizes[1];
  const int taps = rulebook_tensor.sizes[1];
  for_each(context, result.sizes[0], ceil_div(channels, kSpan),
           [=, source_rows = unsigned(sources.sizes[0]), input = sources.data<const T>(),
            rulebook = rulebook_tensor.data<const int>(),
            output = result.data<T>()] CVOPS_DEVICE(int64_t row, int64_t span) {
    const int64_t first_channel = span * kSpan, remaining = channels - first_channel;
    A sums[kSpan];
    for_span(remaining, [&](int c) { sums[c] = 0; });
    const int* entries = rulebook + row * taps;
    int terms = 0, lowest = 0;
    // Most entries are empty, so this loop's 32-bit tests are most of the work.
    for (int tap = 0; tap < taps; ++tap) {
      const int source = entries[tap];
      lowest = source < lowest ? source : lowest;
      if (unsigned(source) >= source_rows) continue;
      ++terms;
      const A share = shares ? shares[source] : A(1);
      const T* values = input + source * channels + first_channel;
      for_span(remaining, [&](int c) { sums[c] += share * A(values[c]); });
    }
    if (divides && terms > 1) for_span(remaining, [&](int c) { sums[c] /= A(terms); });
    for_span(remaining, [&](int c) {
      output[row * channels + first_channel + c] = T(lowest < sparse::kNoPair ? A(NAN) : sums[c]);
    });
  });
}

// Writes for each row of the rulebook the reciprocal of its number of inputs.
template <typename A>
void find_shares(const Context& context, const Tensor& rulebook_tensor, int64_t input_rows,
                 A* shares) {
  for_each(context, rulebook_tensor.sizes[0],
           [=, taps = rulebook_tensor.sizes[1],
            rulebook = rulebook_tensor.data<const int>()] CVOPS_DEVICE(int64_t row) {
    int terms = 0;
    for (int64_t i = row * taps; i < (row + 1) * taps; ++i)
      terms += rulebook[i] >= 0 && rulebook[i] < input_rows;
    shares[row] = A(1) / A(terms ? terms : 1);
  });
}

// All tensors are contiguous, and `rulebook` is (M, K). In the forward pass `sources` is the
// features (N, C) and `result` is (M, C). The backward pass has the reversed rulebook (N, K) too.
// Its `sources` is the gradient (M, C), and its `result` is (N, C).
CVOPS_KERNEL(sparse_sum_pool, const Context& context, Arg<kPortable, 2> sources,
             Arg<kInt32, 2> rulebook, OptionalArg<kInt32, 2> reverse, Arg<kSame, 2> result,
             bool mean) {
  if (result.numel() == 0) return;
  dispatch_portable_type(sources.dtype, [&](auto stored) {
    using T = decltype(stored);
    using A = Working<T>;
    if (!reverse) return sum_pool<T>(context, sources, rulebook, nullptr, mean, result);
    Tensor shares =
        Tensor::dense(sizeof(A) == 8 ? Dtype::float64 : Dtype::float32, {rulebook.sizes[0]});
    if (mean) {
      context.allocate({&shares});
      find_shares(context, rulebook, result.sizes[0], shares.data<A>());
    }
    sum_pool<T>(context, sources, reverse, shares.data<A>(), false, result);
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

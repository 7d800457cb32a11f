// Turning the orientation channels of features and of filters.
#include "common/rearrange/orientations.h"

#include "common/core/indices.h"
#include "cuda/core/each.cuh"

namespace cvops::cuda {
namespace {

// (K, features, O, bins). A call takes one bin of a feature's orientations.
template <typename T>
void blend(const Context& context, const Tensor& input, const Working<T>* angles, T* output,
           bool is_backward) {
  using A = Working<T>;
  constexpr int kAtOnce = 8;
  const int64_t features = input.sizes[1], count = input.sizes[2], bins = input.sizes[3];
  for_each(context, input.sizes[0], features * bins,
           [=, source = input.data<const T>()] __device__(int64_t box, int64_t i) {
    const Blend<A> blend(angles[box], count, is_backward);
    int from = blend.first;
    const int64_t first = (box * features + unsigned(i) / unsigned(bins)) * count * bins +
                          unsigned(i) % unsigned(bins);
    A values[kAtOnce + 1];
    values[kAtOnce] = A(source[first + from * bins]);
    for (int64_t o = 0; o < count; o += kAtOnce) {
      values[0] = values[kAtOnce];
      for (int k = 1; k <= kAtOnce; ++k)
        from = from + 1 == count ? 0 : from + 1, values[k] = A(source[first + from * bins]);
      for (int k = 0; k < kAtOnce && o + k < count; ++k)
        output[first + (o + k) * bins] = T(blend.of(values[k], values[k + 1]));
    }
  });
}

void blend_orientations(const Context& context, const Tensor& input, const Tensor& angles,
                        const Tensor& output, const Options& options) {
  with_float_type(input.dtype, [&](auto stored) {
    using T = decltype(stored);
    blend<T>(context, input, angles.data<Working<T>>(), output.data<T>(), options.flag("backward"));
  });
}
CVOPS_KERNEL(blend_orientations);

// Filters are (P, Q, L), their turned copies (P, R, Q, L), and indices (L, R). A place that not
// exactly one tap goes to gets NaN.
template <typename T>
void turn_filters(const Context& context, const Tensor& filters, Indices indices,
                  const Tensor& turned, bool is_backward) {
  using A = Working<T>;
  constexpr int kRun = 8, kTapsAtOnce = 9;  // whose loads are then in flight together
  const int64_t turns = turned.sizes[1], inputs = turned.sizes[2], taps = turned.sizes[3],
                runs = ceil_div(inputs, kRun);
  T *plain = filters.data<T>(), *copies = turned.data<T>();
  if (is_backward) {
    return for_each(context, filters.sizes[0] * inputs, taps,
                    [=] __device__(int64_t row, int64_t tap) {
      const T* own = copies + (row / inputs * (turns - 1) * inputs + row) * taps;
      A sum = 0;
      for (int64_t r = 0; r < turns; ++r) {
        const uint64_t place = indices[tap * turns + r] - 1;
        sum += place < uint64_t(taps) ? A(own[r * inputs * taps + place]) : 0;
      }
      plain[row * taps + tap] = T(sum);
    });
  }
  for_each(context, filters.sizes[0] * turns, runs * taps, [=] __device__(int64_t copy, int64_t i) {
    const int64_t place = i % taps, first = i / taps * kRun, turn = copy % turns;
    int64_t tap = 0, found = 0;
    for (int64_t start = 0; start < taps; start += kTapsAtOnce) {
      for (int k = 0; k < kTapsAtOnce; ++k) {
        const int64_t l = lesser(start + k, taps - 1);
        const bool arrives = (indices[l * turns + turn] == place + 1) & (start + k < taps);
        tap = arrives ? l : tap, found += arrives;
      }
    }
    T values[kRun];
    for (int q = 0; q < kRun; ++q)
      values[q] = plain[(copy / turns * inputs + lesser(first + q, inputs - 1)) * taps + tap];
    for (int q = 0; q < kRun && first + q < inputs; ++q)
      copies[(copy * inputs + first + q) * taps + place] = found == 1 ? values[q] : T(NAN);
  });
}

void active_rotated_filter(const Context& context, const Tensor& filters, const Tensor& indices,
                           const Tensor& turned, const Options& options) {
  with_float_type(filters.dtype, [&](auto stored) {
    turn_filters<decltype(stored)>(context, filters, Indices(indices), turned,
                                   options.flag("backward"));
  });
}
CVOPS_KERNEL(active_rotated_filter);

}  // namespace
}  // namespace cvops::cuda

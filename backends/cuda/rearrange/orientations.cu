// Turning the orientation channels of features and of filters.
#include "common/rearrange/orientations.h"

#include "common/core/indices.h"
#include "cuda/core/each.cuh"
#include "cuda/core/rows.cuh"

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

CVOPS_KERNEL(blend_orientations, const Context& context, Arg<kFloat, 4> input,
             Arg<kWorking, 1> angles, Arg<kSame, 4> output, bool is_backward) {
  with_float_type(input.dtype, [&](auto stored) {
    using T = decltype(stored);
    blend<T>(context, input, angles.data<Working<T>>(), output.data<T>(), is_backward);
  });
}

// Filters are (P, Q, L), their turned copies (P, R, Q, L), and indices (L, R). Real ones are small,
// so what counts is the chain of loads that wait for each other.
template <typename T>
void add_turned(const Context& context, const Tensor& filters, Indices indices,
                const Tensor& turned) {
  constexpr int kTurnsAtOnce = 8;
  const int turns = turned.sizes[1], size = turned.sizes[2] * turned.sizes[3],
            taps = turned.sizes[3];
  for_each(context, filters.sizes[0], size,
           [=, by_taps = FastDivisor(taps), plain = filters.data<T>(),
            copies = turned.data<const T>()] __device__(int64_t filter, unsigned i) {
    const int tap = i % by_taps;
    const T* own = copies + filter * turns * size + (i - tap);
    Working<T> sum = 0;
    CVOPS_ROLLED for (int first = 0; first < turns; first += kTurnsAtOnce) {
      uint64_t places[kTurnsAtOnce];
      for (int k = 0; k < kTurnsAtOnce; ++k)
        places[k] = indices[tap * turns + min(first + k, turns - 1)] - 1;
      for (int k = 0; k < kTurnsAtOnce; ++k, own += size) {
        const bool is_read = (places[k] < taps) & (first + k < turns);
        sum += Working<T>(is_read ? __ldg(own + unsigned(places[k])) : T{});
      }
    }
    plain[filter * size + i] = T(sum);
  });
}

// A place that not exactly one tap goes to gets NaN.
template <typename T>
void turn(const Context& context, const Tensor& filters, Indices indices, const Tensor& turned) {
  constexpr int kRun = 8, kTapsAtOnce = 9;
  const int turns = turned.sizes[1], size = turned.sizes[2] * turned.sizes[3],
            taps = turned.sizes[3];
  const int apart = ceil_div(turned.sizes[2], kRun) * taps;
  for_each(context, filters.sizes[0] * turns, apart,
           [=, by_taps = FastDivisor(taps), by_turns = FastDivisor(turns),
            plain = filters.data<const T>(),
            copies = turned.data<T>()] __device__(unsigned copy, unsigned i) {
    const int place = i % by_taps, turn = copy % by_turns;
    const T* source = plain + int64_t(copy / by_turns) * size;
    for (unsigned k = 0; k < kRun; ++k) prefetch(source + min(i + k * apart, size - 1));
    int tap = 0, found = 0;
    CVOPS_ROLLED for (int first = 0; first < taps; first += kTapsAtOnce) {
      for (int k = 0; k < kTapsAtOnce; ++k) {
        const int l = min(first + k, taps - 1);
        const bool arrives = (indices[l * turns + turn] == place + 1) & (first + k < taps);
        tap = arrives ? l : tap, found += arrives;
      }
    }
    T values[kRun], *target = copies + int64_t(copy) * size;
    for (unsigned k = 0; k < kRun; ++k)
      values[k] = __ldg(source + min(i - place + tap + k * apart, size - 1));
    for (unsigned k = 0; k < kRun; ++k) {
      if (i + k * apart < size) target[i + k * apart] = found == 1 ? values[k] : T(NAN);
    }
  });
}

CVOPS_KERNEL(active_rotated_filter, const Context& context, Arg<kFloat, 5> filters,
             Arg<kIndex, 4> indices, Arg<kSame, 4> turned, bool is_backward) {
  with_float_type(filters.dtype, [&](auto stored) {
    const auto run = is_backward ? add_turned<decltype(stored)> : turn<decltype(stored)>;
    run(context, filters, Indices(indices), turned);
  });
}

}  // namespace
}  // namespace cvops::cuda

// Rotates the orientation channels of features (ReDet) and of filters (S2ANet) on CUDA.
#include "common/rearrange/orientations.h"

#include "common/core/indices.h"
#include "cuda/core/each.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace {

// A thread takes one bin of one feature through all its orientations, so that each value it loads
// serves two results. Consecutive threads take consecutive bins.
template <typename T>
void blend(const Context& context, const Tensor& input, const Working<T>* angles, T* output,
           bool is_backward) {
  using A = Working<T>;
  constexpr int kLoadsInFlight = 8;
  const int64_t features = input.sizes[1], count = input.sizes[2], bins = input.sizes[3];
  for_each(context, input.sizes[0], features * bins,
           [=, source = input.data<const T>()] __device__(int64_t box, int64_t i) {
    const Blend<A> blend(angles[box], count, is_backward);
    int from = blend.first;
    const int64_t first = (box * features + unsigned(i) / unsigned(bins)) * count * bins +
                          unsigned(i) % unsigned(bins);
    A values[kLoadsInFlight + 1];
    values[kLoadsInFlight] = A(source[first + from * bins]);
    for (int64_t o = 0; o < count; o += kLoadsInFlight) {
      values[0] = values[kLoadsInFlight];
      for (int k = 1; k <= kLoadsInFlight; ++k)
        from = from + 1 == count ? 0 : from + 1, values[k] = A(source[first + from * bins]);
      for (int k = 0; k < kLoadsInFlight && o + k < count; ++k)
        output[first + (o + k) * bins] = T(blend.apply(values[k], values[k + 1]));
    }
  });
}

// `input` and `output` are contiguous (boxes, features, orientations, bins), and `angles` is
// (boxes).
CVOPS_KERNEL(blend_orientations, const Context& context, Arg<kFloat, 4> input,
             Arg<kWorking, 1> angles, Arg<kSame, 4> output, bool is_backward) {
  dispatch_float_type(input.dtype, [&](auto stored) {
    using T = decltype(stored);
    blend<T>(context, input, angles.data<Working<T>>(), output.data<T>(), is_backward);
  });
}

// A thread computes the gradient of one tap of one filter, by gathering from all the rotated
// copies. Real filters are small, so the time is set by the chain of dependent loads. A thread
// therefore loads eight indices together, and then their eight values.
template <typename T>
void rotate_backward(const Context& context, const Tensor& filters, const Tensor& places,
                     const Tensor& turned) {
  constexpr int kRotationsPerStep = 8;
  const int rotations = turned.sizes[1], size = turned.sizes[2] * turned.sizes[3],
            taps = turned.sizes[3];
  for_each(context, filters.sizes[0], size,
           [=, indices = Indices(places), by_taps = FastDivisor(taps), original = filters.data<T>(),
            copies = turned.data<const T>()] __device__(int64_t filter, unsigned i) {
    const int tap = i % by_taps;
    const T* source = copies + filter * rotations * size + (i - tap);
    Working<T> sum = 0;
    CVOPS_NO_UNROLL for (int first = 0; first < rotations; first += kRotationsPerStep) {
      uint64_t target_taps[kRotationsPerStep];
      for (int k = 0; k < kRotationsPerStep; ++k)
        target_taps[k] = indices[tap * rotations + min(first + k, rotations - 1)] - 1;
      for (int k = 0; k < kRotationsPerStep; ++k, source += size) {
        const bool is_read = (target_taps[k] < taps) & (first + k < rotations);
        sum += Working<T>(is_read ? __ldg(source + unsigned(target_taps[k])) : T{});
      }
    }
    original[filter * size + i] = T(sum);
  });
}

// A thread takes one tap of one rotated copy, for eight filters. It searches `indices` for the
// source tap that is sent there, and writes NaN unless there is exactly one.
template <typename T>
void rotate(const Context& context, const Tensor& filters, const Tensor& indices,
            const Tensor& turned) {
  constexpr int kFiltersPerThread = 8, kTapsPerStep = 9;
  const int rotations = turned.sizes[1], size = turned.sizes[2] * turned.sizes[3],
            taps = turned.sizes[3];
  const int stride = ceil_div(turned.sizes[2], kFiltersPerThread) * taps;
  for_each(context, filters.sizes[0] * rotations, stride,
           [=, by_taps = FastDivisor(taps), by_rotations = FastDivisor(rotations),
            by_stride = FastDivisor(stride), original = filters.data<const T>(),
            places = indices.data<const void>(), is_wide = indices.dtype == Dtype::int64,
            copies = turned.data<T>()] __device__(unsigned copy, unsigned i) {
    const int target_tap = i % by_taps, rotation = copy % by_rotations;
    const T* source = original + int64_t(copy / by_rotations) * size;
    // Neighbouring threads read the same cache lines, so each prefetches one of them.
    prefetch(source + min(i + i % kFiltersPerThread * stride, size - 1));
    int tap = 0, found = 0;
    const auto search = [&](const auto* index) {
      CVOPS_NO_UNROLL for (int first = 0; first < taps; first += kTapsPerStep) {
        for (int k = 0; k < kTapsPerStep; ++k) {
          const int l = min(first + k, taps - 1);
          const bool arrives =
              (__ldg(index + unsigned(l * rotations + rotation)) == target_tap + 1) &
              (first + k < taps);
          tap = arrives ? l : tap, found += arrives;
        }
      }
    };
    // Real filters are so small that the instructions count, and so the dtype is tested only once.
    is_wide ? search(static_cast<const int64_t*>(places)) : search(static_cast<const int*>(places));
    T values[kFiltersPerThread], *target = copies + int64_t(copy) * size;
    // Past the end, a thread repeats its last filter, which needs no branch.
    const unsigned last = i + (size - 1 - i) / by_stride * stride;
    for (unsigned k = 0; k < kFiltersPerThread; ++k)
      values[k] = __ldg(Pack<T, 1>::at(source + tap - target_tap, min(i + k * stride, last)));
    for (unsigned k = 0; k < kFiltersPerThread; ++k)
      *Pack<T, 1>::at(target, min(i + k * stride, last)) = found == 1 ? values[k] : T(NAN);
  });
}

// `filters` is (outputs, inputs, orientations, height, width), and its last three axes are a
// filter's taps. `indices` is (orientations, height, width, rotations), and says where each
// rotation sends each tap, counting from 1. `turned` is (outputs, rotations, inputs, taps). All are
// contiguous. The forward pass writes `turned`. The backward pass reads it, and writes the sum over
// the rotations to `filters`.
CVOPS_KERNEL(active_rotated_filter, const Context& context, Arg<kFloat, 5> filters,
             Arg<kIndex, 4> indices, Arg<kSame, 4> turned, bool is_backward) {
  dispatch_float_type(filters.dtype, [&](auto stored) {
    const auto run = is_backward ? rotate_backward<decltype(stored)> : rotate<decltype(stored)>;
    run(context, filters, indices, turned);
  });
}

}  // namespace
}  // namespace cvops::cuda

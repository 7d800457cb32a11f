// Turning the orientation channels of features and of filters.
#include "common/rearrange/orientations.h"

#include <vector>

#include "common/core/indices.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// (K, features, O, bins). A feature's orientations are one array, read round its end in stretches.
void blend_orientations(const Context& context, const Tensor& input, const Tensor& angles,
                        const Tensor& output, const Options& options) {
  const int64_t features = input.sizes[1], bins = input.sizes[3], length = input.sizes[2] * bins;
  const bool is_backward = options.flag("backward");
  with_working_type(input.dtype, [&](auto number) {
    using A = decltype(number);
    in_parallel(context, input.sizes[0], features, 2 * input.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t box, int64_t first, int64_t last) {
        const Blend<A> blend(angles.data<A>()[box], input.sizes[2], is_backward);
        for (int64_t row = box * features + first; row < box * features + last; ++row) {
          const A* source = input.data<A>() + row * length;
          A* target = output.data<A>() + row * length;
          for (int64_t done = 0, count; done < length; done += count) {
            const int64_t own = (blend.first * bins + done) % length, next = (own + bins) % length;
            count = length - std::max({done, own, next});
            CVOPS_INDEPENDENT_ITERATIONS
            for (int64_t i = 0; i < count; ++i)
              target[done + i] = blend.of(source[own + i], source[next + i]);
          }
        }
      });
    });
  });
}
CVOPS_KERNEL(blend_orientations);

// Filters are (P, Q, L), their turned copies (P, R, Q, L), and indices (L, R).
void active_rotated_filter(const Context& context, const Tensor& filters, const Tensor& indices,
                           const Tensor& turned, const Options& options) {
  const int64_t turns = turned.sizes[1], inputs = turned.sizes[2], taps = turned.sizes[3];
  const bool is_backward = options.flag("backward");
  std::vector<int64_t> places(taps * turns);  // (R, L)
  for (int64_t i = 0; i < taps * turns; ++i) {
    places[i] = Indices(indices)[i % taps * turns + i / taps] - 1;
    if (places[i] < 0 || places[i] >= taps) reject("an index names no tap");
  }
  with_working_type(filters.dtype, [&](auto number) {
    using A = decltype(number);
    in_parallel(context, filters.sizes[0], inputs, 2 * turned.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t output, int64_t first, int64_t last) {
        A* plain = filters.data<A>() + output * inputs * taps;
        if (is_backward) std::fill(plain + first * taps, plain + last * taps, A(0));
        for (int64_t r = 0; r < turns; ++r) {
          A* copy = turned.data<A>() + (output * turns + r) * inputs * taps;
          const auto turn = [&](int64_t taps, const int64_t* place) CVOPS_INLINE_LAMBDA {
            for (int64_t i = first * taps; i < last * taps; i += taps) {
#pragma GCC unroll 9
              for (int64_t tap = 0; tap < taps; ++tap) {
                A &own = plain[i + tap], &moved = copy[i + place[tap]];
                is_backward ? own += moved : moved = own;
              }
            }
          };
          taps == 9 ? turn(9, &places[r * taps])
                    : turn(taps, &places[r * taps]);  // a constant unrolls
        }
      });
    });
  });
}
CVOPS_KERNEL(active_rotated_filter);

}  // namespace
}  // namespace cvops::cpu

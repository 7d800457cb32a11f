// The softmax of fused deformable attention over each head's levels and points, and its gradient.
#include "cpu/core/math.h"
#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

// Calls body(first element, elements, row length) for runs of whole rows that fit in L1. A row is
// the last two axes of `weights`.
template <typename Body>
void for_each_run(const Context& context, const Tensor& weights, const Body& body) {
  constexpr int64_t kRunElements = 2048;
  if (weights.numel() == 0) return;
  const int64_t length = weights.sizes[3] * weights.sizes[4], step = ceil_div(kRunElements, length);
  parallel_region(context, 1, weights.numel() / length, 16 * weights.numel(),
                  [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t row, int64_t end) {
      for (; row < end; row += step) body(row * length, std::min(step, end - row) * length, length);
    });
  });
}

// The result does not matter for a row with NaN, whose sum makes all its weights NaN.
template <typename A>
CVOPS_INLINE A row_max(const A* row, int64_t length) {
  Vector<A> best = broadcast(row[0]);
  for_each_vector<A>(length, [&](auto block, int64_t i) {
    const Vector<A> values = block.read(row + i, 0);
    const auto is_read = block.is_partial(0) ? first_lanes(broadcast(A(1)), block.partial_lanes) > 0
                                             : Vector<A>{} == 0;
    best = is_read & (values > best) ? values : best;
  });
  return horizontal_max(best);
}

// Rows are often shorter than a vector, so the exponentials are taken over a whole run at once.
template <typename A>
void softmax_of_run(const A* logits, A* weights, int64_t count, int64_t length) {
  for (int64_t row = 0; row < count; row += length) {
    const A largest = row_max(logits + row, length);
    for_each_vector<A>(length, [&](auto block, int64_t i) {
      block.write(weights + row + i, 0, block.read(logits + row + i, 0) - largest);
    });
  }
  for_each_vector<A>(count, [&](auto block, int64_t i) {
    block.write(weights + i, 0, Math::exp(block.read(weights + i, 0)));
  });
  for (A* row = weights; row < weights + count; row += length) {
    Vector<A> sums{};
    for_each_vector<A>(length, [&](auto block, int64_t i) { sums += block.read(row + i, 0); });
    const A inverse = 1 / horizontal_sum(sums);
    for_each_vector<A>(length, [&](auto block, int64_t i) {
      block.write(row + i, 0, block.read(row + i, 0) * inverse);
    });
  }
}

template <typename A>
void softmax_backward_of_row(const A* weights, A* grad, int64_t length) {
  Vector<A> sums{};
  for_each_vector<A>(length, [&](auto block, int64_t i) {
    sums += block.read(grad + i, 0) * block.read(weights + i, 0);
  });
  const A mean = horizontal_sum(sums);
  for_each_vector<A>(length, [&](auto block, int64_t i) {
    block.write(grad + i, 0, (block.read(grad + i, 0) - mean) * block.read(weights + i, 0));
  });
}

// Both tensors are contiguous (N, Q, M, L, P), and they may be the same one.
CVOPS_KERNEL(attention_softmax, const Context& context, Arg<kFloat32Or64, 5> logits,
             Arg<kSame, 5> weights) {
  dispatch_working_type(weights.dtype, [&](auto number) {
    using A = decltype(number);
    for_each_run(context, weights, [&](int64_t first, int64_t count, int64_t length) {
      softmax_of_run(logits.data<A>() + first, weights.data<A>() + first, count, length);
    });
  });
}

// Turns `grad` from the gradient of the weights into that of their logits, in place.
CVOPS_KERNEL(attention_softmax_backward, const Context& context, Arg<kFloat32Or64, 5> weights,
             Arg<kSame, 5> grad) {
  dispatch_working_type(weights.dtype, [&](auto number) {
    using A = decltype(number);
    for_each_run(context, weights, [&](int64_t first, int64_t count, int64_t length) {
      for (int64_t row = first; row < first + count; row += length)
        softmax_backward_of_row(weights.data<A>() + row, grad.data<A>() + row, length);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

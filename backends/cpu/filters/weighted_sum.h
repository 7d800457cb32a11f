// A weighted sum of contiguous arrays. The CPU's upfirdn2d and filtered_lrelu do all their
// filtering with it.
#pragma once

#include "cpu/core/simd.h"

namespace cvops::cpu {

template <typename T>
struct Term {
  const T* values;
  Working<T> weight;
};

// Computes target[i] = the sum over the terms of weight * values[shift + i], for i below count.
template <typename T, typename To>
CVOPS_NOINLINE void weighted_sum(const Term<T>* terms, const Term<T>* end, int64_t shift,
                                 To* target, int64_t count) {
  using A = Working<T>;
  const auto add_block = [&](auto block, int64_t first) CVOPS_INLINE_LAMBDA {
    Vector<A> sums[block.kVectors] = {};
    for (const Term<T>* term = terms; term < end; ++term) {
      const Vector<A> weight = broadcast(term->weight);
      const T* values = as_base_address(term->values + shift + first);
#pragma GCC unroll 16
      for (int v = 0; v < block.kVectors; ++v) {
        sums[v] = multiply_add(block.read(values, v), weight, sums[v]);
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < block.kVectors; ++v) block.write(target + first, v, sums[v]);
  };
  // An FMA has a latency of four cycles. So it takes eight independent accumulators to keep x86's
  // two FMA units busy, and sixteen for the four of a large Arm core.
  constexpr int kVectors = 2 * kMaxBlockVectors;
  int64_t done = 0;
  for (; done + kVectors * kLanes<A> <= count; done += kVectors * kLanes<A>)
    add_block(ChannelBlock<kVectors>{}, done);
  for_each_block<A>(count - done,
                    [&](auto block, int64_t first) { add_block(block, done + first); });
}

}  // namespace cvops::cpu

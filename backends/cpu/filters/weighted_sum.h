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
#pragma GCC unroll 8
      for (int v = 0; v < block.kVectors; ++v) {
        sums[v] = multiply_add(block.read(term->values + shift + first, v), weight, sums[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < block.kVectors; ++v) block.write(target + first, v, sums[v]);
  };
  // Eight independent accumulators keep two FMA units with a latency of four cycles busy.
  int64_t done = 0;
  for (; done + 8 * kLanes<A> <= count; done += 8 * kLanes<A>) add_block(ChannelBlock<8>{}, done);
  for_each_block<A>(count - done,
                    [&](auto block, int64_t first) { add_block(block, done + first); });
}

}  // namespace cvops::cpu

// A deterministic scatter-add, as a stable sort by group and then a segmented sum. The sorted terms
// are cut into chunks of equal length, with a thread for each chunk and channel, so that even one
// huge group is spread over many threads.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {

// Float64 and small sums always take the fixed order, because gradcheck demands that a backward
// pass repeats exactly.
inline bool needs_fixed_order(bool deterministic, Dtype dtype, int64_t terms) {
  return deterministic || dtype == Dtype::float64 || terms <= 1 << 13;
}

// Adds `count` terms into `sums` (groups, channels), which must start as zeros. terms.group(term)
// gives a term's group, and one out of range drops it. terms.value(term, channel) gives its value.
template <typename A, typename Terms>
void deterministic_sum(const Context& context, Terms terms, int64_t count, A* sums, int64_t groups,
                       int64_t channels) {
  constexpr int kChunk = 32;
  if (groups > INT_MAX) reject("a sum in a fixed order has 2^31 results or more; split the batch");
  RadixSorter pairs(context, count);
  for_each(context, count,
           [=, keys = pairs.keys, term_indices = pairs.values] __device__(int64_t term) {
    keys[term] = min(uint64_t(terms.group(term)), uint64_t(groups)), term_indices[term] = term;
  });
  pairs.sort(context, bits_for(groups));
  const unsigned* keys = pairs.keys;
  const int64_t chunks = ceil_div(count, kChunk);
  Tensor scratch = Tensor::dense(Dtype::uint8, {chunks, channels, sizeof(A)});
  context.allocate({&scratch});
  A* carries = scratch.data<A>();  // each chunk's sum for a group that began in an earlier chunk

  for_each(context, chunks, channels,
           [=, term_indices = pairs.values] __device__(int64_t chunk, int64_t channel) {
    const int64_t first = chunk * kChunk, last = min(first + kChunk, count);
    for (int64_t i = first; i < last && keys[i] < groups;) {
      const unsigned group = keys[i];
      const bool is_carried = i == first && i > 0 && keys[i - 1] == group;
      A sum = 0;
      for (; i < last && keys[i] == group; ++i) sum += terms.value(term_indices[i], channel);
      (is_carried ? carries + chunk * channels : sums + group * channels)[channel] = sum;
    }
  });
  // The chunk in which a group begins adds the carries of the chunks that the group runs on into.
  for_each(context, chunks, channels, [=] __device__(int64_t chunk, int64_t channel) {
    const unsigned group = keys[min((chunk + 1) * kChunk, count) - 1];
    if (group == groups || (chunk > 0 && keys[chunk * kChunk - 1] == group)) return;
    A sum = 0;
    for (int64_t i = chunk + 1; i < chunks && keys[i * kChunk] == group; ++i)
      sum += carries[i * channels + channel];
    sums[group * channels + channel] += sum;
  });
}

}  // namespace cvops::cuda

#include "cuda/core/portable.cuh"

// These kernels are written once for both backends, on what the header above supplies.
#include "common/sparse/pooling.h"
#include "common/sparse/rulebook.h"
#include "common/sparse/sorted_pairs.h"

namespace cvops::cuda {
namespace {

// RadixSorter's keys have 32 bits, so longer ones take two stable sorts, the low half first.
void argsort_keys(const Context& context, const uint64_t* keys, int64_t count, int bits,
                  int* order) {
  RadixSorter sorter(context, count);
  for (int shift = 0; shift == 0 || shift < bits; shift += 32) {
    for_each(context, count,
             [=, halves = sorter.keys, values = sorter.values] __device__(int64_t i) {
      if (shift == 0) values[i] = i;
      halves[i] = keys[values[i]] >> shift;
    });
    const bool is_last = bits - shift <= 32;
    sorter.sort(context, is_last ? bits - shift : 32, is_last ? order : nullptr);
  }
}

}  // namespace
}  // namespace cvops::cuda

// Radix sort and prefix sum, for fewer than 2^31 items. CUB is slow to compile, so only sort.cu
// includes it.
#pragma once

#include "common/core/kernel.h"

namespace cvops::cuda {

// Scratch arrays of keys and values. The caller fills them and then calls `sort`.
class RadixSorter {
 public:
  RadixSorter(const Context& context, int64_t count);

  // Sorts stably by the lowest `bits` bits of the keys. The pointers `keys` and `values` may
  // change. If `sorted_values` is given, the values end up there.
  void sort(const Context& context, int bits, int* sorted_values = nullptr);

  // Sorts each tile of tile_size() values separately, by the 32-bit `tile_keys`. It may do nothing
  // if the flag `is_needed` in device memory is 0.
  void sort_tiles_if(const Context& context, const int* is_needed, unsigned* tile_keys);
  static int tile_size(const Context& context);

  unsigned* keys;
  int* values;

 private:
  // items_per_thread_ configures the cooperative sort. It is 0 if CUB sorts instead.
  int count_, items_per_thread_;
  unsigned* spare_keys_;
  int* spare_values_;
  Tensor histograms_;
};

// An in-place prefix sum: each value becomes the sum of itself and all values before it.
void inclusive_scan(const Context& context, int* values, int64_t count);

}  // namespace cvops::cuda

// Sorting and running totals of fewer than 2^31 items. CUB is slow to compile, so it is here once.
#pragma once

#include "common/core/kernel.h"

namespace cvops::cuda {

// Keys and values in scratch memory, for the caller to fill.
class Pairs {
 public:
  Pairs(const Context& context, int64_t count);

  // Stably, by the keys' lowest bits. Both pointers may change.
  void sort(const Context& context, int bits);

  // Sorts each tile of `values` by 32 bits of other keys, if *is_needed on the device is not 0.
  void sort_tiles_if(const Context& context, const int* is_needed, unsigned* tile_keys);
  static int tile_size(const Context& context);

  unsigned* keys;
  int* values;

 private:
  int count_, items_per_thread_;  // for each thread; 0 if CUB sorts
  unsigned* spare_keys_;
  int* spare_values_;
  Tensor workspace_;
};

// In place, each becomes the sum of itself and those before it.
void inclusive_scan(const Context& context, int* values, int64_t count);

}  // namespace cvops::cuda

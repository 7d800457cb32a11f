#include "cpu/core/portable.h"

#include "common/sparse/tap_order.h"
#include "cpu/core/radix_sort.h"

// These kernels are written once for both backends, on what the portable header supplies.
#include "common/sparse/dense.h"
#include "common/sparse/pooling.h"
#include "common/sparse/rulebook.h"
#include "common/sparse/sorted_pairs.h"

namespace cvops::cpu {
namespace {

template <typename KeyOf>
void argsort(const Context& context, int64_t count, int bits, const KeyOf& key_of, int* order) {
  std::vector<KeyedRow> items(count);
  for_each(context, count, [&](int64_t i) { items[i] = {key_of(i), i}; });
  radix_sort(items, bits);
  for_each(context, count, [&](int64_t i) { order[i] = items[i].row; });
}

void argsort_keys(const Context& context, const uint64_t* keys, int64_t count, int bits,
                  int* order) {
  argsort(context, count, bits, [keys](int64_t i) { return keys[i]; }, order);
}

// Sorts the rows of a contiguous `rulebook` (M, K) as cuda/sparse/order.cu does. The CPU's own
// kernels ignore the order, but a program that was exported on a GPU asks for it.
CVOPS_KERNEL(order_sparse_rows, const Context& context, Arg<kInt32, 2> rulebook,
             Arg<kInt32, 1> order) {
  const int taps = rulebook.sizes[1], bits = std::min(taps, kMaskBits);
  const TapBitOrder bit_order(bits);
  unsigned mask_of_tap[kMaskBits];
  for (int bit = 0; bit < kMaskBits; ++bit) mask_of_tap[bit_order.tap_of_bit[bit]] = 1u << bit;
  const auto key_of = [&](int64_t row) {
    const int* entries = rulebook.data<int>() + row * taps;
    unsigned mask = 0;
    for (int first = 0; first < taps; first += kMaskBits) {
      for (int i = 0, count = std::min(taps - first, kMaskBits); i < count; ++i)
        mask |= mask_of_tap[i] & -unsigned(entries[first + i] >= 0);
    }
    return key_of_mask(mask);
  };
  argsort(context, rulebook.sizes[0], bits, key_of, order.data<int>());
}

}  // namespace
}  // namespace cvops::cpu

// The key by which `sparse_order` sorts a rulebook's rows. It is made of a mask of the taps that a
// row has, in which taps beyond 32 fold onto the same bits.
#pragma once

#include <algorithm>

#include "common/core/tensor.h"

namespace cvops::sparse {

constexpr int kMaskBits = 32;

// Assigns taps to the bits of the mask. The corners of a 3x3x3 kernel are the rarest taps, so they
// get the most significant bits, and the centre gets the least.
struct TapBitOrder {
  unsigned char tap_of_bit[kMaskBits];

  explicit TapBitOrder(int bits) {
    const auto off_centre = [](int tap) {
      return (tap % 3 != 1) + (tap / 3 % 3 != 1) + (tap / 9 % 3 != 1);
    };
    for (int bit = 0; bit < kMaskBits; ++bit) tap_of_bit[bit] = bit;
    std::stable_sort(tap_of_bit, tap_of_bit + bits,
                     [&](int a, int b) { return off_centre(a) < off_centre(b); });
  }
};

// Returns the mask's position in the Gray code, along which neighbouring masks differ least.
CVOPS_INLINE unsigned key_of_mask(unsigned mask) {
  for (int shift = 1; shift < kMaskBits; shift *= 2) mask ^= mask >> shift;
  return mask;
}

}  // namespace cvops::sparse

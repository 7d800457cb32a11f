// How farthest point sampling breaks ties: of equally far points, the one of lowest rank wins.
#pragma once

#include <algorithm>

#include "common/core/tensor.h"

namespace cvops {

CVOPS_INLINE unsigned reverse_bits(unsigned x) {
#ifdef __CUDA_ARCH__
  return __brev(x);
#else
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  return __builtin_bswap32((x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f));
#endif
}

// The ranks reproduce mmcv's order. Let T be the largest power of two that is at most `count` and
// at most 1,024. Points are ordered by the bit reversal of index % T, and then by index / T.
class TieBreak {
 public:
  explicit TieBreak(int64_t count)
      : bits_(std::min(bits_for(count) - 1, kMaxBits)), high_values_(((count - 1) >> bits_) + 1) {}
  // A cloud of fewer than 1,024 points has the same order with T = 1,024 as with its own T, so the
  // clouds of a ragged batch all use that. T = 1 orders them by index.
  CVOPS_INLINE TieBreak(int count, bool lowest_index_wins)
      : bits_(lowest_index_wins ? 0 : kMaxBits), high_values_(((count - 1) >> bits_) + 1) {}

  CVOPS_INLINE unsigned rank_of(unsigned index) const {
    return reverse_bits(index & ((1u << bits_) - 1)) >> 1 | index >> bits_;
  }
  CVOPS_INLINE unsigned index_of(unsigned rank) const {
    // The shift by bits_ leaves only one of the reversed bits, at the top.
    return (reverse_bits(rank << 1) & ((1u << bits_) - 1)) | (rank << bits_ & ~0u >> 1);
  }

  // These two enumerate the indices in order of rank. At some positions the index is past the
  // cloud's end, and the caller must skip it.
  CVOPS_INLINE int64_t positions() const { return int64_t(high_values_) << bits_; }
  CVOPS_INLINE unsigned index_at(unsigned position) const {
    const unsigned low_bits = position / high_values_;
    if (low_bits >> bits_) return ~0u;
    return reverse_bits(low_bits) >> 1 >> (31 - bits_) | position % high_values_ << bits_;
  }
  CVOPS_INLINE unsigned position_of(unsigned index) const {
    return (reverse_bits(index) >> 1 >> (31 - bits_)) * high_values_ + (index >> bits_);
  }

 private:
  static constexpr int kMaxBits = 10;
  int bits_;
  unsigned high_values_;
};

}  // namespace cvops

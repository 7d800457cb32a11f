// The bounds of boxes, laid out so that one box is tested against a vector of them.
#pragma once

#include <vector>

#include "common/boxes.h"
#include "cpu/simd.h"

namespace cvops::cpu {

// A bit for each lane of a comparison.
template <typename Mask>
CVOPS_INLINE unsigned true_lanes(Mask mask) {
  constexpr int lanes = sizeof(mask) / sizeof(mask[0]);
#if defined(__AVX512F__)
  return lanes == 16 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return lanes == 8 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  unsigned bits = 0;
  for (int i = 0; i < lanes; ++i) bits |= mask[i] & (1 << i);
  return bits;
#endif
}

template <typename A>
class BoundsList {
 public:
  using Block = boxes::Bounds<Vector<A>>;
  static constexpr int kWidth = kLanes<A>;

  CVOPS_INLINE static Block repeated(const boxes::Bounds<A>& b) {
    return {broadcast(b.x1), broadcast(b.y1), broadcast(b.x2), broadcast(b.y2), broadcast(b.area)};
  }

  int64_t size() const { return size_; }
  const Block& block_at(int64_t first) const { return blocks_[first / kWidth]; }

  void clear() { blocks_.clear(), size_ = 0; }

  void push_back(const boxes::Bounds<A>& b) {
    if (size_ % kWidth == 0) blocks_.emplace_back();
    set(size_++, b);
  }

  void set(int64_t i, const boxes::Bounds<A>& b) {
    Block& block = blocks_[i / kWidth];
    const int lane = i % kWidth;
    block.x1[lane] = b.x1, block.y1[lane] = b.y1, block.x2[lane] = b.x2, block.y2[lane] = b.y2;
    block.area[lane] = b.area;
  }

  // The first place from `begin` to `end` that passes sift(block), a comparison, and then
  // accept(place). Otherwise `end`.
  template <typename Sift, typename Accept>
  CVOPS_INLINE int64_t find(int64_t begin, int64_t end, const Sift& sift,
                            const Accept& accept) const {
    const Block* block = blocks_.data() + begin / kWidth;
    for (int64_t first = begin / kWidth * kWidth; first < end; first += kWidth, ++block) {
      for (unsigned hits = true_lanes(sift(*block)); hits; hits &= hits - 1) {
        const int64_t i = first + __builtin_ctz(hits);
        if (i >= begin && i < end && accept(i)) return i;
      }
    }
    return end;
  }

 private:
  std::vector<Block> blocks_;
  int64_t size_ = 0;
};

}  // namespace cvops::cpu

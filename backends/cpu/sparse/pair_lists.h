// Compacts a tile of a rulebook into a list of (input row, output row) pairs for each tap, so that
// a GEMM spends no work on absent pairs.
#pragma once

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

class PairLists {
 public:
  static constexpr int kMaxRows = 512, kMaxTaps = 32, kPadding = 16;

  struct Pair {
    int in_row, row;  // `row` is the output row, counted from the tile's first.
  };

  PairLists(const Tensor& rulebook, int64_t in_rows)
      : rulebook_(rulebook.data<int>()),
        taps_(rulebook.sizes[1]),
        in_rows_(in_rows),
        pairs_(std::min<int64_t>(taps_, kMaxTaps) * kListStride) {}

  // Lists the pairs of up to kMaxRows rows and kMaxTaps taps, testing a vector of entries at a
  // time. Returns whether any of those entries is kBadSite.
  bool build(int64_t first_row, int rows, int64_t first_tap, int taps) {
    typedef int Ints __attribute__((vector_size(kVectorBytes)));
    std::fill_n(counts_, taps, 0);
    Ints lowest{};
    for (int row = 0; row < rows; ++row) {
      const int* entries = rulebook_ + (first_row + row) * taps_ + first_tap;
      unsigned paired = 0;
      for_each_vector<float>(taps, [&](auto part, int tap) {
        const Ints values = Ints(part.read(reinterpret_cast<const float*>(entries) + tap, 0));
        paired |= movemask(Uint32s(values) < in_rows_) << tap;
        lowest = values < lowest ? values : lowest;
      });
      for_each_bit(paired & (~0u >> (32 - taps)),
                   [&](int tap) { (*this)[tap][counts_[tap]++] = {entries[tap], row}; });
    }
    return movemask(lowest < -1);
  }

  // Returns a tap's list. The caller may append kPadding pairs to it.
  Pair* operator[](int tap) const { return pairs_.data() + tap * kListStride; }
  int count(int tap) const { return counts_[tap]; }

 private:
  static constexpr int kListStride = kMaxRows + kPadding + 8;  // an odd number of cache lines
  const int* rulebook_;
  int64_t taps_;
  uint32_t in_rows_;
  Buffer<Pair> pairs_;
  int counts_[kMaxTaps];
};

}  // namespace cvops::cpu

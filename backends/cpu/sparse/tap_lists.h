// A tile of a table's rows, turned into a list of pairs for each tap.
#pragma once

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

class TapLists {
 public:
  static constexpr int kMaxRows = 512, kMaxTaps = 32, kSpare = 16;

  struct Pair {
    int source, row;  // the second within the tile
  };

  TapLists(const Tensor& table, int64_t sources)
      : table_(table.data<int>()),
        taps_(table.sizes[1]),
        sources_(sources),
        pairs_(std::min<int64_t>(taps_, kMaxTaps) * kRoom) {}

  // Returns whether a row's site is bad.
  bool build(int64_t first_row, int rows, int64_t first_tap, int taps) {
    typedef int Ints __attribute__((vector_size(kVectorBytes)));
    std::fill_n(counts_, taps, 0);
    Ints lowest{};
    for (int row = 0; row < rows; ++row) {
      const int* entries = table_ + (first_row + row) * taps_ + first_tap;
      unsigned paired = 0;
      for_each_vector<float>(taps, [&](auto part, int tap) {
        const Ints values = Ints(part.read(reinterpret_cast<const float*>(entries) + tap, 0));
        paired |= movemask(Words(values) < sources_) << tap;
        lowest = values < lowest ? values : lowest;
      });
      for_each_bit(paired & (~0u >> (32 - taps)),
                   [&](int tap) { (*this)[tap][counts_[tap]++] = {entries[tap], row}; });
    }
    return movemask(lowest < -1);
  }

  // Each has room for kSpare more.
  Pair* operator[](int tap) const { return pairs_.data() + tap * kRoom; }
  int count(int tap) const { return counts_[tap]; }

 private:
  static constexpr int kRoom = kMaxRows + kSpare + 8;  // an odd number of cache lines
  const int* table_;
  int64_t taps_;
  uint32_t sources_;
  Buffer<Pair> pairs_;
  int counts_[kMaxTaps];
};

}  // namespace cvops::cpu

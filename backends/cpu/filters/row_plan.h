// How upfirdn2d turns the strided accesses along a row into dense ones.
//
// Every `up`th output uses the same taps. Those outputs are a phase, and from one to the next the
// pixels that they read move `down` on. So the input row is dealt into `down` piles, like cards.
// A tap of a phase then reads consecutive pixels of one pile, and the finished phases are
// interleaved into the output row. With up = 2 and down = 3:
//
//   row     a b c d e f     piles  a d | b e | c f
//   phases  0 2 4 | 1 3 5   output 0 1 2 3 4 5
#pragma once

#include <vector>

#include "common/filters/upfirdn2d.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

// Copies between a row and its parts: pixel i of part p is pixel i * count + p of the row.
template <bool ToParts, int Count = 0, typename A>
void shuffle(A* __restrict__ row, A* __restrict__ parts, int count, int64_t length, int unit) {
  const auto copy = [](A& in_row, A& in_part) { ToParts ? in_part = in_row : in_row = in_part; };
  if constexpr (Count > 0) {
    // With a constant count the compiler does this by shuffling vectors.
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < Count; ++p) copy(row[i * Count + p], parts[p * length + i]);
    }
  } else if (unit == 1 && count == 2) {
    shuffle<ToParts, 2>(row, parts, count, length, unit);
  } else if (unit == 1 && count == 4) {
    shuffle<ToParts, 4>(row, parts, count, length, unit);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < count; ++p) {
        A *in_row = row + (i * count + p) * unit, *in_part = parts + (p * length + i) * unit;
        for (int c = 0; c < unit; ++c) copy(in_row[c], in_part[c]);
      }
    }
  }
}

// Lengths count pixels, and sizes count elements, of which a pixel has `unit`.
template <typename A>
class RowPlan {
  const resampling::Axis x_;
  const int unit_, first_pixel_;
  const int64_t phase_length_, pile_length_;

 public:
  struct Tap {
    int64_t place;  // in the piles, of the pixel that the phase's first output reads
    int number;     // in a row of the filter
  };

  const int64_t piles_size, phase_size;

  RowPlan(const resampling::Axis& x, int unit)
      : x_(x),
        unit_(unit),
        first_pixel_(x.window(0).pixel),
        phase_length_(ceil_div(x.outputs, x.up)),
        pile_length_(phase_length_ + x.longest_window() / x.down + 2),
        piles_size(pile_length_ * x.down * unit),
        phase_size(phase_length_ * unit),
        padded_row_(piles_size),
        output_row_(phase_size * x.up),
        taps_(x.up) {
    std::fill_n(padded_row_.data(), piles_size, A(0));
    for (int phase = 0; phase < x.up; ++phase) {
      auto [pixel, tap] = x.window(phase);
      for (pixel -= first_pixel_; tap < x.taps; tap += x.up, ++pixel) {
        taps_[phase].push_back({(pixel % x.down * pile_length_ + pixel / x.down) * unit, tap});
      }
    }
  }

  const std::vector<Tap>& taps_of(int phase) const { return taps_[phase]; }

  // read(first element, target, count) gives the row. With a single pile the padding is left
  // alone, so the caller zeroes it once.
  template <typename Read>
  void deal(A* piles, const Read& read) const {
    const int64_t begin = std::max(first_pixel_, 0);
    const int64_t end = std::min<int64_t>(first_pixel_ + pile_length_ * x_.down, x_.pixels);
    if (begin >= end) return;
    A* padded = x_.down == 1 ? piles : padded_row_.data();
    read(begin * unit_, padded + (begin - first_pixel_) * unit_, (end - begin) * unit_);
    if (x_.down > 1) shuffle<true>(padded, piles, x_.down, pile_length_, unit_);
  }

  template <typename T>
  void interleave(A* phases, T* row) const {
    if constexpr (std::is_same_v<T, A>) {
      if (x_.outputs % x_.up == 0) return shuffle<false>(row, phases, x_.up, phase_length_, unit_);
    }
    shuffle<false>(output_row_.data(), phases, x_.up, phase_length_, unit_);
    convert(output_row_.data(), row, int64_t(x_.outputs) * unit_);
  }

 private:
  const Buffer<A> padded_row_, output_row_;
  std::vector<std::vector<Tap>> taps_;
};

}  // namespace cvops::cpu

// The polyphase decomposition, which turns upfirdn2d's strided accesses along a row into contiguous
// ones.
//
// Every `up`th output uses the same taps. Those outputs form an output phase, and from one of them
// to the next the window moves by `down` pixels. So the input row is deinterleaved into `down`
// input phases. Each tap of an output phase then reads consecutive pixels of one input phase. At
// the end, the output phases are interleaved into the output row. With up = 2 and down = 3:
//
//   input row      a b c d e f     ->  input phases  a d | b e | c f
//   output phases  0 2 4 | 1 3 5   ->  output row    0 1 2 3 4 5
#pragma once

#include <vector>

#include "common/filters/upfirdn2d.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

// Deinterleaves a row into `count` parts if ToParts, and otherwise interleaves the parts into the
// row. Pixel i of part p is pixel i * count + p of the row.
template <bool ToParts, int Count = 0, typename A>
void copy_interleaved(A* __restrict__ row, A* __restrict__ parts, int count, int64_t length,
                      int pixel_size) {
  const auto copy = [](A& in_row, A& in_part) { ToParts ? in_part = in_row : in_row = in_part; };
  if constexpr (Count > 0) {
    // With a constant count, the compiler vectorises this loop with shuffles.
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < Count; ++p) copy(row[i * Count + p], parts[p * length + i]);
    }
  } else if (pixel_size == 1 && count == 2) {
    copy_interleaved<ToParts, 2>(row, parts, count, length, pixel_size);
  } else if (pixel_size == 1 && count == 4) {
    copy_interleaved<ToParts, 4>(row, parts, count, length, pixel_size);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < count; ++p) {
        A *in_row = row + (i * count + p) * pixel_size,
          *in_part = parts + (p * length + i) * pixel_size;
        for (int c = 0; c < pixel_size; ++c) copy(in_row[c], in_part[c]);
      }
    }
  }
}

// The taps of each output phase, and the buffers to deinterleave and interleave a row. A "length"
// counts pixels, and a "size" counts elements, of which a pixel has `pixel_size`.
template <typename A>
class PolyphasePlan {
  const resampling::Axis x_;
  const int pixel_size_, first_pixel_;
  const int64_t phase_length_, input_phase_length_;

 public:
  struct Tap {
    // Where in the input phases the first output of the phase reads this tap's pixel.
    int64_t offset;
    int tap_index;  // the tap's column in the filter
  };

  const int64_t input_phases_size, phase_size;

  PolyphasePlan(const resampling::Axis& x, int pixel_size)
      : x_(x),
        pixel_size_(pixel_size),
        first_pixel_(x.window(0).pixel),
        phase_length_(ceil_div(x.outputs, x.up)),
        input_phase_length_(phase_length_ + x.longest_window() / x.down + 2),
        input_phases_size(input_phase_length_ * x.down * pixel_size),
        phase_size(phase_length_ * pixel_size),
        padded_row_(input_phases_size),
        output_row_(phase_size * x.up),
        taps_(x.up) {
    std::fill_n(padded_row_.data(), input_phases_size, A(0));
    for (int phase = 0; phase < x.up; ++phase) {
      auto [pixel, tap] = x.window(phase);
      for (pixel -= first_pixel_; tap < x.taps; tap += x.up, ++pixel) {
        taps_[phase].push_back(
            {(pixel % x.down * input_phase_length_ + pixel / x.down) * pixel_size, tap});
      }
    }
  }

  const std::vector<Tap>& taps_of(int phase) const { return taps_[phase]; }

  // Fills `input_phases` from a row, which read(first element, target, count) supplies. If `down`
  // is 1 the padding is not written, so the caller must zero the buffer once beforehand.
  template <typename Read>
  void deinterleave(A* input_phases, const Read& read) const {
    const int64_t begin = std::max(first_pixel_, 0);
    const int64_t end = std::min<int64_t>(first_pixel_ + input_phase_length_ * x_.down, x_.pixels);
    if (begin >= end) return;
    A* padded = x_.down == 1 ? input_phases : padded_row_.data();
    read(begin * pixel_size_, padded + (begin - first_pixel_) * pixel_size_,
         (end - begin) * pixel_size_);
    if (x_.down > 1)
      copy_interleaved<true>(padded, input_phases, x_.down, input_phase_length_, pixel_size_);
  }

  template <typename T>
  void interleave(A* phases, T* row) const {
    if constexpr (std::is_same_v<T, A>) {
      if (x_.outputs % x_.up == 0)
        return copy_interleaved<false>(row, phases, x_.up, phase_length_, pixel_size_);
    }
    copy_interleaved<false>(output_row_.data(), phases, x_.up, phase_length_, pixel_size_);
    convert(output_row_.data(), row, int64_t(x_.outputs) * pixel_size_);
  }

 private:
  const Buffer<A> padded_row_, output_row_;
  std::vector<std::vector<Tap>> taps_;
};

}  // namespace cvops::cpu

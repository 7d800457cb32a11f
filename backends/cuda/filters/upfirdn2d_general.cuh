// upfirdn2d with any filter and any factors. The outputs of a column that are `up` rows apart use
// the same taps, and their windows are `down` input rows apart. So within an input phase (every
// `down`th row), each such output shares all its pixels but one with the next. A thread computes 16
// of them together, and reuses each loaded pixel from a register.
#pragma once

#include "cuda/filters/upfirdn2d_strip.cuh"

namespace cvops::cuda {

// Computes the kOutputs outputs at column x in the rows y, y + up, y + 2 up and so on.
template <typename T>
class Column {
 public:
  static constexpr int kOutputs = 16;
  Working<T> sums[kOutputs] = {};

  __device__ __forceinline__ Column(const Problem<T>& p, const T* plane, int64_t row_bytes, int y,
                                    int x)
      : p_(p), phase_row_bytes_(p.y.down * row_bytes), x_window_(p.x.clipped_window(x)) {
    const Window window = p.y.window(y);
    const int input_phases = min(p.y.down, ceil_div(p.y.taps - window.tap, p.y.up));
    CVOPS_NO_UNROLL for (int input_phase = 0; input_phase < input_phases; ++input_phase) {
      int row = window.pixel + input_phase, tap = window.tap + input_phase * p.y.up;
      CVOPS_NO_UNROLL for (; tap < p.y.taps; row += kTaps * p.y.down, tap += kTaps * tap_step()) {
        add_taps(plus_bytes(plane, row * row_bytes), row, tap);
      }
    }
  }

 private:
  static constexpr int kTaps = 6, kRows = kOutputs + kTaps - 1;

  __device__ __forceinline__ int tap_step() const { return p_.y.up * p_.y.down; }

  // Applies up to kTaps rows of the filter, starting at `row_tap`. For the first output, that
  // filter row multiplies the input row `row`.
  __device__ __forceinline__ void add_taps(const T* first_row, int row, int row_tap) {
    unsigned inside = 0;
    for (int r = 0; r < kRows; ++r)
      inside |= unsigned(unsigned(row + r * p_.y.down) < unsigned(p_.y.pixels)) << r;
    if (!inside) return;
    int tap = x_window_.first_tap;
    CVOPS_NO_UNROLL for (int column = x_window_.begin; column < x_window_.end;
                         ++column, tap += p_.x.up) {
      const T* source = first_row + column * p_.pixel_size;
      T pixels[kRows];
      for (int r = 0; r < kRows; ++r, source = plus_bytes(source, phase_row_bytes_))
        pixels[r] = inside >> r & 1 ? __ldg(source) : T{};
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (row_tap + t * tap_step() >= p_.y.taps) break;
        const Working<T> weight = p_.weight(row_tap + t * tap_step(), tap);
        for (int s = 0; s < kOutputs; ++s) sums[s] += weight * Working<T>(pixels[s + t]);
      }
    }
  }

  const Problem<T>& p_;
  int64_t phase_row_bytes_;
  resampling::ClippedWindow x_window_;
};

template <typename T>
__device__ __forceinline__ void filter_strip_general(const Problem<T>& p, const Bands& bands,
                                                     const Strip<T>& strip) {
  constexpr int kOutputs = Column<T>::kOutputs;
  CVOPS_NO_UNROLL for (int top = strip.begin; top < strip.end; top += kOutputs * p.y.up) {
    CVOPS_NO_UNROLL for (int y = top; y < min(top + p.y.up, strip.end); ++y) {
      const Column<T> column(p, strip.input, bands.input_row_bytes, y, strip.x);
      T* target = plus_bytes(strip.output, y * bands.output_row_bytes);
      for (int s = 0; s < kOutputs; ++s) {
        if (y + s * p.y.up < strip.end) *target = T(column.sums[s]);
        target = plus_bytes(target, p.y.up * bands.output_row_bytes);
      }
    }
  }
}

}  // namespace cvops::cuda

// The classes of filters that have fast upfirdn2d kernels, and the taps that a thread keeps in
// registers. Along x, the factors only decide where a thread's window lies, so only the factors
// along y are template arguments.
#pragma once

#include "common/filters/upfirdn2d.h"

namespace cvops::cuda {

using resampling::Problem;
using resampling::Window;

// Up and Down are the factors along y, and at least one of them is 1. Taps is the longest filter in
// the class. Columns is how many output columns a thread computes.
template <int Up, int Down, int Taps, bool Separable, int Columns = 1>
struct FilterClass {
  static constexpr int kUp = Up, kDown = Down, kTaps = Taps, kColumns = Columns;
  static constexpr bool kSeparable = Separable;
  static constexpr int kWindow = ceil_div(Taps, Up) + Columns - 1;
  // A step reads kRows input rows, with all their loads in flight at once. It finishes kFinished
  // output rows, and leaves the sums of kPending more for the next step.
  static constexpr int kRows = Separable || Down > 1 ? 4 : 8;
  static constexpr int kFinished = kRows * Up / Down;
  static constexpr int kPending = ceil_div(ceil_div(Taps, Down) - 1, Up) * Up;
  // Longer strips read fewer rows twice, but spread the GPU's accesses over more memory pages at
  // once.
  static constexpr int kLongestStrip = Separable ? 128 : 64;

  // The launch bound, in blocks of 128 threads per SM, that leaves enough registers. Without it the
  // compiler spills.
  static constexpr int kMinBlocksPerSm =
      Taps > 12 ? 3 : (Separable ? 5 : 7) + (Up > 1 ? 2 : Down - 1);

  template <typename T>
  static bool supports(const Problem<T>& p) {
    return p.y.up == Up && p.y.down == Down && p.y.taps <= Taps && p.separable == Separable &&
           p.x.longest_window() <= ceil_div(Taps, Up) && p.x.pixels >= kWindow &&
           (Columns == 1 || (p.x.up == 1 && p.x.down == 1 && p.pixel_size == 1));
  }
};

// The taps for one output column. At the map's edges the window is shifted to lie inside the row,
// and the taps are shifted with it, so the loads need no bounds check.
template <typename F, typename T>
struct ColumnTaps {
  float x_taps[F::kSeparable ? 1 : F::kTaps][F::kWindow], y_taps[F::kTaps];
  int first_pixel;

  __device__ __forceinline__ ColumnTaps(const Problem<T>& p, int x) {
    const Window window = p.x.window(x);
    first_pixel = min(max(window.pixel, 0), p.x.pixels - F::kWindow);
    const int shift = min(max(first_pixel - window.pixel, -F::kWindow), F::kWindow);
#pragma unroll
    for (int k = 0; k < F::kWindow; ++k) {
      const int tap = window.tap + (shift + k) * p.x.up;
      const bool exists = tap >= 0 && tap < p.x.taps;
      if constexpr (F::kSeparable) {
        x_taps[0][k] = exists ? p.tap_1d(tap) : 0;
      } else {
#pragma unroll
        for (int t = 0; t < F::kTaps; ++t)
          x_taps[t][k] = exists && t < p.y.taps ? p.scaled_tap_2d(t, tap) : 0;
      }
    }
#pragma unroll
    for (int t = 0; t < F::kTaps && F::kSeparable; ++t)
      y_taps[t] = t < p.y.taps ? p.gain * p.tap_1d(t) : 0;
  }

  __device__ __forceinline__ bool has(int) const { return true; }

  // Adds the step's input row number `row` to each sum whose window contains it.
  __device__ __forceinline__ void add(int row, const T (&pixels)[F::kWindow],
                                      float (&sums)[F::kPending + F::kFinished][1]) const {
    float filtered = 0;
#pragma unroll
    for (int k = 0; k < F::kWindow && F::kSeparable; ++k)
      filtered += x_taps[0][k] * float(pixels[k]);
#pragma unroll
    for (int s = 0; s < F::kPending + F::kFinished; ++s) {
      const int tap = row * F::kUp - (s - F::kPending) * F::kDown;
      if (tap < 0 || tap >= F::kTaps) continue;
      if constexpr (F::kSeparable) {
        sums[s][0] += y_taps[tap] * filtered;
      } else {
#pragma unroll
        for (int k = 0; k < F::kWindow; ++k) sums[s][0] += x_taps[tap][k] * float(pixels[k]);
      }
    }
  }
};

// The taps for two adjacent output columns. A 16-bit blur is limited by its loads, and the two
// columns share all their pixels but one.
template <typename F, typename T>
struct PairTaps {
  float taps[F::kTaps][F::kTaps];
  int first_pixel;
  bool in_row[F::kWindow];

  __device__ __forceinline__ PairTaps(const Problem<T>& p, int x) : first_pixel(x - p.x.padding) {
#pragma unroll
    for (int i = 0; i < F::kTaps * F::kTaps; ++i) {
      const int t = i / F::kTaps, k = i % F::kTaps;
      taps[t][k] = t < p.y.taps && k < p.x.taps ? p.scaled_tap_2d(t, k) : 0;
    }
    for (int k = 0; k < F::kWindow; ++k)
      in_row[k] = unsigned(first_pixel + k) < unsigned(p.x.pixels);
  }

  __device__ __forceinline__ bool has(int k) const { return in_row[k]; }

  __device__ __forceinline__ void add(int row, const T (&pixels)[F::kWindow],
                                      float (&sums)[F::kPending + F::kFinished][2]) const {
#pragma unroll
    for (int t = 0; t < F::kTaps; ++t) {
      for (int k = 0; k < F::kTaps; ++k) {
        for (int c = 0; c < 2; ++c)
          sums[row + F::kPending - t][c] += taps[t][k] * float(pixels[k + c]);
      }
    }
  }
};

template <typename F, typename T>
using Taps = std::conditional_t<F::kColumns == 1, ColumnTaps<F, T>, PairTaps<F, T>>;

}  // namespace cvops::cuda

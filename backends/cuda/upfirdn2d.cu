// upfirdn2d. A thread walks down one column of outputs: it reads the pixels under its window in
// each input row, and adds them to the few sums that are open. Along x the factors only decide
// where its window is and which taps it holds, so only those along y are compiled in.
#include "common/upfirdn2d.h"
#include "cuda/launch.cuh"

namespace cvops::cuda {
namespace {

using namespace resampling;

#ifndef THREADS
#define THREADS 128
#endif
#ifndef ROWS
#define ROWS 8
#endif
#ifndef LONGEST
#define LONGEST 64
#endif
constexpr int kThreads = THREADS;
// Longer strips waste less on starting, but leave fewer threads.
constexpr int kLongestStrip = LONGEST;

// What a row above or below the image reads. As long as the widest window, in any dtype.
__device__ const float kZeros[24] = {};

// One output from the definition.
template <typename T>
__device__ __noinline__ T output_at(const Problem<T>& p, const T* plane, int y, int x) {
  const Window down = p.y.window(y), across = p.x.window(x);
  const int first = max(across.pixel, 0),
            first_tap = across.tap + min(first - across.pixel, p.x.taps) * p.x.up;
  const int end = min(across.pixel + ceil_div(p.x.taps - across.tap, p.x.up), p.x.pixels);
  Working<T> sum = 0;
  for (int row = down.pixel, row_tap = down.tap; row_tap < p.y.taps; ++row, row_tap += p.y.up) {
    if (row < 0 || row >= p.y.pixels) continue;
    const T* pixels = plane + int64_t(row) * p.x.pixels * p.unit;
    for (int column = first, tap = first_tap; column < end; ++column, tap += p.x.up) {
      sum += Working<T>(__ldg(pixels + column * p.unit)) * p.weight(row_tap, tap);
    }
  }
  return T(sum);
}

// A thread's place: one element of a row, in one of a plane's `parts`.
template <typename T>
struct Column {
  const T* input;
  T* output;
  int x, part, row_length;
  bool exists;

  __device__ Column(const Problem<T>& p, int parts) : row_length(p.x.outputs * p.unit) {
    const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    const int64_t line = thread / row_length, plane = line / parts;
    const int element = thread - line * row_length;
    x = element / p.unit, part = line - plane * parts, exists = plane < p.planes;
    input = p.input + plane * p.y.pixels * p.x.pixels * p.unit + (element - x * p.unit);
    output = p.output + plane * p.y.outputs * row_length + element;
  }
};

template <typename T>
__global__ __launch_bounds__(kThreads) void one_by_one(const __grid_constant__ Problem<T> p) {
  const Column<T> column(p, p.y.outputs);
  if (!column.exists) return;
  column.output[int64_t(column.part) * column.row_length] =
      output_at(p, column.input, column.part, column.x);
}

// A class of problems: the factors along y, of which one is 1, and the largest filter.
template <int Up, int Down, int Taps, bool Separable>
struct Form {
  static constexpr int kUp = Up, kDown = Down, kTaps = Taps;
  static constexpr bool kSeparable = Separable;
  static constexpr int kWindow = ceil_div(Taps, Up);
  // A step reads some rows, all in flight at once. It closes some sums, and leaves some open.
  static constexpr int kRows = kWindow > 4 ? 4 : ROWS;
  static constexpr int kClosed = kRows * Up / Down;
  static constexpr int kOpen = ceil_div(ceil_div(Taps, Down) - 1, Up) * Up;

  template <typename T>
  static bool serves(const Problem<T>& p) {
    return p.y.up == Up && p.y.down == Down && p.y.taps <= Taps && (p.separable || !Separable) &&
           p.x.longest_window() <= kWindow && p.x.pixels >= kWindow;
  }
};

// A window is moved to lie within the row, and its taps with it, so loads need no test.
template <typename F, typename T>
struct Taps {
  float across[F::kSeparable ? 1 : F::kTaps][F::kWindow], down[F::kTaps];
  int first_pixel;

  __device__ __forceinline__ Taps(const Problem<T>& p, int x) {
    const Window window = p.x.window(x);
    first_pixel = min(max(window.pixel, 0), p.x.pixels - F::kWindow);
    const int moved = min(max(first_pixel - window.pixel, -F::kWindow), F::kWindow);
#pragma unroll
    for (int k = 0; k < F::kWindow; ++k) {
      const int tap = window.tap + (moved + k) * p.x.up;
      const bool exists = tap >= 0 && tap < p.x.taps;
      if constexpr (F::kSeparable) {
        across[0][k] = exists ? p.along_axis(tap) : 0;
      } else {
#pragma unroll
        for (int t = 0; t < F::kTaps; ++t)
          across[t][k] = exists && t < p.y.taps ? p.weight(t, tap) : 0;
      }
    }
#pragma unroll
    for (int t = 0; t < F::kTaps && F::kSeparable; ++t)
      down[t] = t < p.y.taps ? p.gain * p.along_axis(t) : 0;
  }

  // Adds a step's `row`th row to each sum whose window holds it.
  __device__ __forceinline__ void add(int row, const T (&pixels)[F::kWindow],
                                      float (&sums)[F::kOpen + F::kClosed]) const {
    float filtered = 0;
#pragma unroll
    for (int k = 0; k < F::kWindow && F::kSeparable; ++k)
      filtered += across[0][k] * float(pixels[k]);
#pragma unroll
    for (int s = 0; s < F::kOpen + F::kClosed; ++s) {
      const int tap = row * F::kUp - (s - F::kOpen) * F::kDown;
      if (tap < 0 || tap >= F::kTaps) continue;
      if constexpr (F::kSeparable) {
        sums[s] += down[tap] * filtered;
      } else {
#pragma unroll
        for (int k = 0; k < F::kWindow; ++k) sums[s] += across[tap][k] * float(pixels[k]);
      }
    }
  }
};

struct Strips {
  int count, length;
  int lead;  // outputs before the first, so that each strip's first tap meets a pixel
};

template <typename F, bool Planar, typename T>
__global__ __launch_bounds__(kThreads) void by_columns(const __grid_constant__ Problem<T> p,
                                                       const Strips strips) {
  const Column<T> column(p, strips.count);
  if (!column.exists) return;
  const Taps<F, T> taps(p, column.x);
  const int unit = Planar ? 1 : p.unit, input_row = p.x.pixels * unit;
  const int top = column.part * strips.length - strips.lead;
  const int begin = max(top, 0), count = min(top + strips.length, p.y.outputs) - begin;
  const T* const source = column.input + taps.first_pixel * unit;
  T* const target = column.output + int64_t(begin) * column.row_length;

  int row = (top * F::kDown - p.y.padding) / F::kUp;
  float sums[F::kOpen + F::kClosed] = {}, check = 0;
  CVOPS_ROLLED
  for (int oldest = top - F::kOpen - begin; oldest < count; oldest += F::kClosed, row += F::kRows) {
    T pixels[F::kRows][F::kWindow];
#pragma unroll
    for (int r = 0; r < F::kRows; ++r) {
      const bool inside = unsigned(row + r) < unsigned(p.y.pixels);
      const T* at =
          inside ? source + int64_t(row + r) * input_row : reinterpret_cast<const T*>(kZeros);
#pragma unroll
      for (int k = 0; k < F::kWindow; ++k)
        pixels[r][k] = __ldg(at + k * (Planar || inside ? unit : 0));
    }
#ifdef PREFETCH
    if (const int ahead = row + PREFETCH * F::kRows + threadIdx.x % F::kRows;
        unsigned(ahead) < unsigned(p.y.pixels)) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(source + int64_t(ahead) * input_row));
    }
#endif
#pragma unroll
    for (int r = 0; r < F::kRows; ++r) taps.add(r, pixels[r], sums);
#pragma unroll
    for (int s = 0; s < F::kClosed; ++s) {
      if (unsigned(oldest + s) < unsigned(count))
        target[int64_t(oldest + s) * column.row_length] = T(sums[s]);
      check += sums[s];
    }
#pragma unroll
    for (int s = 0; s < F::kOpen + F::kClosed; ++s)
      sums[s] = s < F::kOpen ? sums[s + F::kClosed] : 0;
  }

  // A zero that stands in for a missing tap turns an infinity beside the window into NaN.
  for (int i = 0; i < count && isnan(check); ++i) {
    target[int64_t(i) * column.row_length] = output_at(p, column.input, begin + i, column.x);
  }
}

template <typename F, typename T>
bool try_form(const Context& context, const Problem<T>& p) {
  if (!F::serves(p)) return false;
  Strips strips;
  strips.lead = (F::kUp - p.y.padding % F::kUp) % F::kUp;
  const int64_t columns = p.planes * p.x.outputs * p.unit, height = p.y.outputs + strips.lead;
  const int64_t to_fill_the_gpu = ceil_div<int64_t>(1024 * multiprocessors(context), columns);
  const int64_t wanted =
      std::max(ceil_div(height, kLongestStrip), std::min(to_fill_the_gpu, ceil_div(height, 8)));
  strips.length =
      ceil_div<int>(ceil_div(height, wanted) + F::kOpen, F::kClosed) * F::kClosed - F::kOpen;
  strips.count = ceil_div<int>(height, strips.length);
  const auto kernel = p.unit == 1 ? by_columns<F, true, T> : by_columns<F, false, T>;
  launch(context, kernel, {ceil_div(columns * strips.count, kThreads), kThreads}, p, strips);
  return true;
}

template <typename... Forms, typename T>
bool try_forms(const Context& context, const Problem<T>& p) {
  return (try_form<Forms>(context, p) || ...);
}

void upfirdn2d(const Context& context, const Tensor& input, const Tensor& filter,
               const Numbers& options, bool channels_last, const Tensor& output) {
  if (output.numel() == 0) return;
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> p(input, filter, options, channels_last, output);
    if constexpr (sizeof(T) < 8) {
      // StyleGAN2's filters, and StyleGAN3's, which have six taps a unit of the factor.
      if (try_forms<Form<1, 1, 4, false>, Form<2, 1, 4, false>, Form<1, 2, 4, false>,
                    Form<1, 1, 12, true>, Form<2, 1, 12, true>, Form<1, 2, 12, true>,
                    Form<4, 1, 24, true>, Form<1, 4, 24, true>>(context, p)) {
        return;
      }
    }
    launch(context, one_by_one<T>, {ceil_div(output.numel(), kThreads), kThreads}, p);
  });
}
CVOPS_KERNEL(upfirdn2d);

}  // namespace
}  // namespace cvops::cuda

// upfirdn2d. A thread walks down one column of outputs: it reads the pixels under its window in
// each input row, and adds them to the few sums that are open. Along x the factors only decide
// where its window is and which taps it holds, so only those along y are compiled in.
#include "common/upfirdn2d.h"
#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"

namespace cvops::cuda {
namespace {

using namespace resampling;

constexpr int kThreads = 128;
// A block that realigns its stores takes a stretch of one row, of up to this many elements.
constexpr int kMostThreads = 384;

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

// Threads are numbered by plane, part of its height, and element of a row.
struct Places {
  unsigned count, row_length;  // by_row_length may round that up to whole blocks
  Divisor by_row_length, by_parts, by_unit;
  int64_t first_plane, input_plane, output_plane;
};

template <typename T>
struct Column {
  const T* input;
  T* output;
  int x, part, first_element;
  bool exists, in_row;

  __device__ Column(const Problem<T>& p, const Places& places) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned line = thread / places.by_row_length, element = thread % places.by_row_length;
    const int64_t plane = places.first_plane + line / places.by_parts;
    x = min(element, places.row_length - 1) / places.by_unit, part = line % places.by_parts;
    exists = thread < places.count, in_row = element < places.row_length;
    first_element = element - threadIdx.x;
    input = p.input + plane * places.input_plane + element % places.by_unit;
    output = p.output + plane * places.output_plane + element;
  }
};

template <typename T, typename... Parameters, typename... Values>
void launch_columns(const Context& context, void (*kernel)(Parameters...), const Problem<T>& p,
                    int parts, int staged_rows, Values... values) {
  const int64_t row_length = p.x.outputs * p.unit, stretches = ceil_div(row_length, kMostThreads);
  const int threads = staged_rows ? ceil_div(row_length, stretches * kWarp) * kWarp : kThreads;
  const int64_t pitch = staged_rows ? stretches * threads : row_length;
  const int64_t at_once = INT_MAX / (pitch * parts);
  for (int64_t first = 0; first < p.planes; first += at_once) {
    const int64_t count = std::min(at_once, p.planes - first) * pitch * parts;
    const Places places{unsigned(count),
                        unsigned(row_length),
                        Divisor(pitch),
                        Divisor(parts),
                        Divisor(p.unit),
                        first,
                        int64_t(p.y.pixels) * p.x.pixels * p.unit,
                        p.y.outputs * row_length};
    launch(context, kernel, {ceil_div(count, threads), threads, staged_rows * threads * sizeof(T)},
           p, places, values...);
  }
}

// Each part is every `parts`th row.
template <typename T>
__global__ __launch_bounds__(kThreads) void one_by_one(const __grid_constant__ Problem<T> p,
                                                       const Places places, int parts) {
  const Column<T> column(p, places);
  for (int y = column.part; y < p.y.outputs && column.exists; y += parts) {
    column.output[int64_t(y) * p.x.outputs * p.unit] = output_at(p, column.input, y, column.x);
  }
}

// A class of problems: the factors along y, of which one is 1, and the largest filter.
template <int Up, int Down, int Taps, bool Separable>
struct Form {
  static constexpr int kUp = Up, kDown = Down, kTaps = Taps;
  static constexpr bool kSeparable = Separable;
  static constexpr int kWindow = ceil_div(Taps, Up);
  // A step reads some rows, all in flight at once. It closes some sums, and leaves some open.
  static constexpr int kRows = kWindow > 4 || Down > 1 ? 4 : 8;
  static constexpr int kClosed = kRows * Up / Down;
  static constexpr int kOpen = ceil_div(ceil_div(Taps, Down) - 1, Up) * Up;
  // Longer strips read fewer rows twice, but spread the GPU over more pages of memory at once.
  static constexpr int kLongestStrip = Separable ? 128 : 64;

  template <typename T>
  static bool serves(const Problem<T>& p) {
    return p.y.up == Up && p.y.down == Down && p.y.taps <= Taps && p.separable == Separable &&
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
    const int shift = min(max(first_pixel - window.pixel, -F::kWindow), F::kWindow);
#pragma unroll
    for (int k = 0; k < F::kWindow; ++k) {
      const int tap = window.tap + (shift + k) * p.x.up;
      const bool exists = tap >= 0 && tap < p.x.taps;
      if constexpr (F::kSeparable) {
        across[0][k] = exists ? p.along_axis(tap) : 0;
      } else {
#pragma unroll
        for (int t = 0; t < F::kTaps; ++t)
          across[t][k] = exists && t < p.y.taps ? p.in_matrix(t, tap) : 0;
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
  int length;
  int lead;  // outputs before the first, so that each strip's first tap meets a pixel
  int64_t input_row_bytes, output_row_bytes;
};

// Left in sight, the compiler works each address out anew, which triples its cost.
template <typename T>
__device__ __forceinline__ T* plus_bytes(T* pointer, int64_t bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

enum class Rows { planar, misaligned, channels_last };

// A store that covers part of a sector makes L2 fetch the rest. So if rows start anywhere, their
// results pass through shared memory to the threads whose warp stores whole sectors.
template <int Count, typename T, typename Wanted>
__device__ __forceinline__ void store_realigned(const float* sums, T* target, int64_t row_bytes,
                                                int length, const Wanted& wanted) {
  extern __shared__ float room[];
  T* staged = reinterpret_cast<T*>(room);
#pragma unroll
  for (int s = 0; s < Count; ++s) staged[s * blockDim.x + threadIdx.x] = T(sums[s]);
  __syncthreads();
  target -= threadIdx.x;
#pragma unroll
  for (int s = 0; s < Count; ++s, target = plus_bytes(target, row_bytes)) {
    int place = threadIdx.x - unsigned(reinterpret_cast<uintptr_t>(target)) / sizeof(T) % kWarp;
    if (place < 0) place += blockDim.x;
    if (place < length && wanted(s)) target[place] = staged[s * blockDim.x + place];
  }
  __syncthreads();
}

template <typename F, Rows Layout, typename T>
__global__ __launch_bounds__(Layout == Rows::misaligned ? kMostThreads : kThreads,
                             Layout == Rows::misaligned
                                 ? 2
                                 : 0) void by_columns(const __grid_constant__ Problem<T> p,
                                                      const Places places, const Strips strips) {
  const Column<T> column(p, places);
  if (!column.exists) return;
  const Taps<F, T> taps(p, column.x);
  const int unit = Layout == Rows::channels_last ? p.unit : 1,
            top = column.part * strips.length - strips.lead;
  const int begin = max(top, 0), end = min(top + strips.length, p.y.outputs);
  // The next row to read and the next to write. Either may be outside, and is then not touched.
  int row = (top * F::kDown - p.y.padding) / F::kUp, output = top - F::kOpen;
  const T* source =
      plus_bytes(column.input + taps.first_pixel * unit, row * strips.input_row_bytes);
  T* target = plus_bytes(column.output, output * strips.output_row_bytes);
  float sums[F::kOpen + F::kClosed] = {}, check = 0;

  const auto step = [&](bool at_an_edge) __attribute__((always_inline)) {
    T pixels[F::kRows][F::kWindow];
#pragma unroll
    for (int r = 0; r < F::kRows; ++r, source = plus_bytes(source, strips.input_row_bytes)) {
      const bool inside = !at_an_edge || unsigned(row + r) < unsigned(p.y.pixels);
#pragma unroll
      for (int k = 0; k < F::kWindow; ++k) pixels[r][k] = inside ? __ldg(source + k * unit) : T{};
    }
#pragma unroll
    for (int r = 0; r < F::kRows; ++r) taps.add(r, pixels[r], sums);
    const auto wanted = [&](int s) {
      return !at_an_edge || (output + s >= begin && output + s < end);
    };
    if constexpr (Layout == Rows::misaligned) {
      store_realigned<F::kClosed>(sums, target, strips.output_row_bytes,
                                  places.row_length - column.first_element, wanted);
    }
#pragma unroll
    for (int s = 0; s < F::kClosed; ++s, target = plus_bytes(target, strips.output_row_bytes)) {
      if (Layout != Rows::misaligned && wanted(s)) *target = T(sums[s]);
      check += sums[s];
    }
#pragma unroll
    for (int s = 0; s < F::kOpen + F::kClosed; ++s)
      sums[s] = s < F::kOpen ? sums[s + F::kClosed] : 0;
  };

  // A thread has too few loads in flight to cover the memory's latency, so lanes take turns to
  // prefetch the next step's rows. Further ahead, they would be evicted before their use.
  const int ahead = F::kRows + threadIdx.x % F::kRows;
  const unsigned end_row = min(max(p.y.window(end - 1).pixel + F::kWindow, 0), p.y.pixels);
  const int64_t bytes_ahead = ahead * strips.input_row_bytes;
  CVOPS_ROLLED
  for (; output < end; output += F::kClosed, row += F::kRows) {
    if (unsigned(row + ahead) < end_row) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(plus_bytes(source, bytes_ahead)));
    }
    if (row >= 0 && row + F::kRows <= p.y.pixels && output >= begin && output + F::kClosed <= end) {
      step(false);
    } else {
      step(true);
    }
  }

  // A zero that stands in for a missing tap turns an infinity beside the window into NaN.
  CVOPS_ROLLED
  for (int y = begin; y < end && isnan(check) && column.in_row; ++y) {
    *plus_bytes(column.output, y * strips.output_row_bytes) =
        output_at(p, column.input, y, column.x);
  }
}

// A plane's threads are counted in 31 bits, and a row has fewer than 2^24 elements.
constexpr int kMostParts = 128;
// Shorter rows would leave too many threads of their last warp idle, and longer ones overflow.
constexpr int kShortestRealigned = 100, kLongestRealigned = 1 << 23;

template <typename F, typename T>
bool try_form(const Context& context, const Problem<T>& p) {
  if (!F::serves(p)) return false;
  const int lead = (F::kUp - p.y.padding % F::kUp) % F::kUp, pixel_bytes = p.unit * sizeof(T);
  const int64_t columns = p.planes * p.x.outputs * p.unit, height = p.y.outputs + lead;
  const int64_t to_fill_the_gpu = ceil_div<int64_t>(2048 * multiprocessors(context), columns);
  const int64_t parts =
      std::clamp(to_fill_the_gpu, ceil_div(height, F::kLongestStrip), ceil_div(height, 8));
  const int shortest = ceil_div(height, std::min<int64_t>(parts, kMostParts));
  const int length = ceil_div(shortest + F::kOpen, F::kClosed) * F::kClosed - F::kOpen;
  const Strips strips{length, lead, p.x.pixels * pixel_bytes, p.x.outputs * pixel_bytes};
  auto kernel =
      p.unit == 1 ? by_columns<F, Rows::planar, T> : by_columns<F, Rows::channels_last, T>;
  int staged_rows = 0;
  // With more arithmetic a byte than these have, the barriers cost more than they save.
  if constexpr (!F::kSeparable && (sizeof(T) == 4 || F::kUp * F::kDown > 1)) {
    if (p.unit == 1 && strips.output_row_bytes % kSector && p.x.outputs >= kShortestRealigned &&
        p.x.outputs < kLongestRealigned)
      kernel = by_columns<F, Rows::misaligned, T>, staged_rows = F::kClosed;
  }
  launch_columns(context, kernel, p, ceil_div(height, length), staged_rows, strips);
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
    const int parts = std::min(p.y.outputs, kMostParts);
    launch_columns(context, one_by_one<T>, p, parts, 0, parts);
  });
}
CVOPS_KERNEL(upfirdn2d);

}  // namespace
}  // namespace cvops::cuda

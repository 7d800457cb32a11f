// The sliding window of upfirdn2d's fast kernels. A thread moves down a strip, which is one or two
// columns of outputs within a band of rows. It reads the pixels under its window in each input row
// once, and adds them to all the pending sums that need them.
#pragma once

#include "cuda/core/divisor.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/filters/upfirdn2d_taps.cuh"

namespace cvops::cuda {

// Computes one output directly from the definition.
template <typename T>
__device__ __forceinline__ T output_at(const Problem<T>& p, const T* plane, int y, int x) {
  const Window y_window = p.y.window(y);
  const auto [first, end, first_tap] = p.x.clipped_window(x);
  Working<T> sum = 0;
  for (int row = y_window.pixel, row_tap = y_window.tap; row_tap < p.y.taps;
       ++row, row_tap += p.y.up) {
    if (row < 0 || row >= p.y.pixels) continue;
    const T* pixels = plane + int64_t(row) * p.x.pixels * p.pixel_size;
    for (int column = first, tap = first_tap; column < end; ++column, tap += p.x.up) {
      sum += Working<T>(__ldg(pixels + column * p.pixel_size)) * p.weight(row_tap, tap);
    }
  }
  return T(sum);
}

// Advances a pointer. The addition is PTX because otherwise the compiler recomputes each address
// from its base, which triples its cost.
template <typename T>
__device__ __forceinline__ T* plus_bytes(T* pointer, int64_t bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// How one launch cuts its planes into bands of rows.
struct Bands {
  int height;
  // The first band starts this many rows above the output, so that the first tap of every band
  // falls on an input row.
  int lead_rows;
  FastDivisor by_bands, by_pixel_size;
  int64_t first_plane, input_row_bytes, output_row_bytes;
};

// One thread's share: the outputs at one element of each row of a band. Bands are numbered
// consecutively through all the planes.
template <typename T>
struct Strip {
  const T* input;
  T* output;
  int x, top, begin, end;

  __device__ Strip(const Problem<T>& p, const Bands& bands, unsigned band, unsigned element) {
    const int64_t plane = bands.first_plane + band / bands.by_bands;
    x = element / bands.by_pixel_size, top = band % bands.by_bands * bands.height - bands.lead_rows;
    begin = max(top, 0), end = min(top + bands.height, p.y.outputs);
    input = plus_bytes(p.input, plane * p.y.pixels * bands.input_row_bytes) +
            element % bands.by_pixel_size;
    output = plus_bytes(p.output, plane * p.y.outputs * bands.output_row_bytes) + element;
  }
};

// The slow path for a strip whose fast result had a NaN. It locates the strip again, so that the
// fast kernel keeps no registers for it.
template <typename T>
__device__ __noinline__ void recompute_strip(const Problem<T>& p, const Bands& bands, unsigned band,
                                             unsigned element, int columns) {
  const Strip<T> strip(p, bands, band, element);
  for (int y = strip.begin; y < strip.end; ++y) {
    T* target = plus_bytes(strip.output, y * bands.output_row_bytes);
    for (int x = strip.x; x < min(strip.x + columns, p.x.outputs); ++x)
      *target++ = output_at(p, strip.input, y, x);
  }
}

// Computes a strip, and calls store(sums, target, first, last) at each step to write the finished
// rows [first, last). `pixel_size` is p.pixel_size, or a constant where the caller knows it.
//
// Returns false if a result was NaN, and the caller must then recompute the strip. Missing taps are
// stored as zeros, and a zero times an infinity next to the true window gives a false NaN.
template <typename F, typename T, typename Store>
__device__ __forceinline__ bool filter_strip(const Problem<T>& p, const Bands& bands,
                                             const Strip<T>& strip, int pixel_size,
                                             const Store& store) {
  const Taps<F, T> taps(p, strip.x);
  // These are the next row to read and the next row to write. Either may be outside the map, and is
  // then skipped.
  int row = (strip.top * F::kDown - p.y.padding) / F::kUp, output = strip.top - F::kPending;
  const T* source =
      plus_bytes(strip.input + taps.first_pixel * pixel_size, row * bands.input_row_bytes);
  T* target = plus_bytes(strip.output, output * bands.output_row_bytes);
  float sums[F::kPending + F::kFinished][F::kColumns] = {}, checksum = 0;

  const auto step = [&](bool at_an_edge) __attribute__((always_inline)) {
    T pixels[F::kRows][F::kWindow];
#pragma unroll
    for (int r = 0; r < F::kRows; ++r, source = plus_bytes(source, bands.input_row_bytes)) {
      const bool inside = !at_an_edge || unsigned(row + r) < unsigned(p.y.pixels);
#pragma unroll
      for (int k = 0; k < F::kWindow; ++k)
        pixels[r][k] = inside && taps.has(k) ? __ldg(source + k * pixel_size) : T{};
    }
#pragma unroll
    for (int r = 0; r < F::kRows; ++r) taps.add(r, pixels[r], sums);
    store(sums, target, at_an_edge ? max(strip.begin - output, 0) : 0,
          at_an_edge ? min(strip.end - output, F::kFinished) : F::kFinished);
    target = plus_bytes(target, F::kFinished * bands.output_row_bytes);
#pragma unroll
    for (int s = 0; s < F::kPending + F::kFinished; ++s) {
      for (int c = 0; c < F::kColumns; ++c) {
        if (s < F::kFinished) checksum += sums[s][c];
        sums[s][c] = s < F::kPending ? sums[s + F::kFinished][c] : 0;
      }
    }
  };

  // A thread has too few loads in flight to hide the memory latency, so each lane prefetches one of
  // the next step's rows. Rows further ahead would be evicted before their use.
  const int ahead = F::kRows + threadIdx.x % F::kRows;
  const unsigned end_row =
      min(max(p.y.window(strip.end - 1).pixel + F::kWindow - F::kColumns + 1, 0), p.y.pixels);
  const int64_t bytes_ahead = ahead * bands.input_row_bytes;
  CVOPS_NO_UNROLL
  for (; output < strip.end; output += F::kFinished, row += F::kRows) {
    if (unsigned(row + ahead) < end_row && taps.has(0)) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(plus_bytes(source, bytes_ahead)));
    }
    if (row >= 0 && row + F::kRows <= p.y.pixels && output >= strip.begin &&
        output + F::kFinished <= strip.end) {
      step(false);
    } else {
      step(true);
    }
  }
  return !isnan(checksum);
}

}  // namespace cvops::cuda

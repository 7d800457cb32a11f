// A masked convolution runs as a sparse convolution whose output sites are the pixels that the mask
// selects. These kernels build its rulebook: a table with the source of each output pixel and tap.
// They are compiled for both native backends.
#pragma once

#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

CVOPS_OPTIONS(WindowOptions, {
  IntList<2> sides, source_sides, padding;
  int64_t kernel_width;
});

// Maps a target pixel and a tap to the source pixel that the tap reads. Pixels are numbered through
// all images.
struct Window {
  int height, width, source_height, source_width, kernel_width, top, left;

  explicit Window(const WindowOptions& options)
      : height(options.sides[0]),
        width(options.sides[1]),
        source_height(options.source_sides[0]),
        source_width(options.source_sides[1]),
        kernel_width(options.kernel_width),
        top(options.padding[0]),
        left(options.padding[1]) {}

  // Returns -1 if the tap falls in the padding.
  CVOPS_INLINE int source(int pixel, int tap) const {
    const int y = pixel / width % height + tap / kernel_width - top,
              x = pixel % width + tap % kernel_width - left;
    if (y < 0 || y >= source_height || x < 0 || x >= source_width) return -1;
    return (pixel / width / height * source_height + y) * source_width + x;
  }
};

// Says which elements of a contiguous mask of any dtype are above zero. It reads them as integers,
// since the bits of a positive float are a positive integer up to those of infinity.
class Selection {
 public:
  explicit Selection(const Tensor& mask)
      : data_(mask.address),
        dtype_(mask.dtype),
        greatest_(dtype_ == Dtype::float64    ? 0x7ff0000000000000
                  : dtype_ == Dtype::float32  ? 0x7f800000
                  : dtype_ == Dtype::bfloat16 ? 0x7f80
                  : dtype_ == Dtype::float16  ? 0x7c00
                                              : INT64_MAX) {}

  CVOPS_INLINE bool operator[](int i) const {
    const int64_t bits = dtype_ >= Dtype::uint8 ? read<uint8_t>(i)
                         : size_of(dtype_) == 8 ? read<int64_t>(i)
                         : size_of(dtype_) == 4 ? read<int32_t>(i)
                         : size_of(dtype_) == 2 ? read<int16_t>(i)
                                                : read<int8_t>(i);
    return bits > 0 && bits <= greatest_;
  }

 private:
  template <typename Integer>
  CVOPS_INLINE int64_t read(int i) const {
    return static_cast<const Integer*>(data_)[i];
  }

  const void* data_;
  Dtype dtype_;
  int64_t greatest_;
};

// Marks the pixels that take part, given a contiguous mask (N, Ho, Wo). The flat `numbers` has
// three parts, whose entries are otherwise -1:
// - for each input pixel, its own index if a selected output pixel reads it;
// - for each output pixel, its own index if it is selected;
// - on CUDA, a list of the selected pixels in any order, and a counter in the last element. The
//   list is filled from its end, because that is where the sparse products start.
//
// If `table` (N * Ho * Wo, taps) is given, it gets the source pixel of each output pixel and tap,
// which saves a launch. There is then a work item for each pixel and tap, and otherwise one per
// pixel.
CVOPS_KERNEL(mark_masked_pixels, const Context& context, Arg<kAnyDtype, 3> mask,
             Arg<kInt32, 1> numbers, OptionalArg<kInt32, 2> table, int64_t tap_count,
             WindowOptions options) {
  const Window window(options);
  const int taps = tap_count, lanes = table ? taps : 1;
  int *inputs = numbers.data<int>(),
      *outputs = inputs + mask.sizes[0] * window.source_height * window.source_width;
  fill_bytes(context, numbers, 0xff);
  for_each(context, mask.numel(), lanes,
           [=, pixels = mask.numel(), wanted = Selection(mask),
            sources = table ? table.data<int>() : nullptr] CVOPS_DEVICE(int pixel, int lane) {
    if (!wanted[pixel]) {
      if (sources) sources[int64_t(pixel) * taps + lane] = -1;
      return;
    }
    for (int tap = lane; tap < taps; tap += lanes) {
      const int source = window.source(pixel, tap);
      if (source >= 0) store_relaxed(inputs + source, source);
      if (sources) sources[int64_t(pixel) * taps + tap] = source;
    }
    if (lane > 0) return;
    outputs[pixel] = pixel;
#ifdef __CUDACC__
    int* list = outputs + pixels;
    list[pixels - 2 - atomic_increment(list + pixels)] = pixel;
#endif
  });
}

// Writes part of the rulebook to the contiguous `result` (len(pixels), taps), with a work item for
// each entry. result[i, t] is the feature row that tap first_tap + t of target pixel pixels[i]
// reads, or -1. `pixels` may hold -1, and `slots` holds each source pixel's feature row, or -1.
CVOPS_KERNEL(masked_table, const Context& context, Arg<kInt32, 1> pixels, Arg<kInt32, 1> slots,
             Arg<kInt32, 2> result, int64_t first_tap, WindowOptions options) {
  const int taps = result.sizes[1];
  for_each(
      context, result.sizes[0], taps,
      [=, window = Window(options), first_tap = int(first_tap), targets = pixels.data<int>(),
       rows = slots.data<int>(), table = result.data<int>()] CVOPS_DEVICE(int64_t row, int tap) {
    const int source = targets[row] < 0 ? -1 : window.source(targets[row], first_tap + tap);
    table[row * taps + tap] = source < 0 ? -1 : rows[source];
  });
}

template <typename Bits>
void gather_rows(const Context& context, const Tensor& by_pixel, const int* pixels,
                 const Tensor& rows) {
  const int64_t channels = by_pixel.sizes[1], width = rows.sizes[1];
  for_each<4>(context, rows.sizes[0], width,
              [=, source = by_pixel.data<const Bits>(), target = rows.data<Bits>()] CVOPS_DEVICE(
                  int64_t row, int64_t c) {
    const int64_t pixel = pixels[row];
    target[row * width + c] = pixel >= 0 && c < channels ? source[pixel * channels + c] : 0;
  });
}

// Computes rows[i] = by_pixel[pixels[i]], for maps that are channels-last. A row whose pixel is -1
// gets zeros, as do any spare columns. All tensors are contiguous.
CVOPS_KERNEL(masked_rows, const Context& context, Arg<kFloat, 2> by_pixel, Arg<kInt32, 1> pixels,
             Arg<kSame, 2> rows) {
  const int size = size_of(rows.dtype);
  const auto gather = size == 8   ? gather_rows<int64_t>
                      : size == 4 ? gather_rows<int32_t>
                                  : gather_rows<int16_t>;
  gather(context, by_pixel, pixels.data<int>(), rows);
}

}  // namespace
}  // namespace CVOPS_BACKEND

// A masked convolution is a sparse one whose outputs are the wanted pixels. Both native backends.
#pragma once

#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

CVOPS_OPTIONS(WindowOptions, {
  IntList<2> sides, source_sides, padding;
  int64_t across;  // the kernel's width
});

// Which pixel of a source map each tap brings to a pixel of a target map. Pixels are numbered
// through all images.
struct Window {
  int height, width, source_height, source_width, kernel_width, top, left;

  explicit Window(const WindowOptions& options)
      : height(options.sides[0]),
        width(options.sides[1]),
        source_height(options.source_sides[0]),
        source_width(options.source_sides[1]),
        kernel_width(options.across),
        top(options.padding[0]),
        left(options.padding[1]) {}

  // -1 in the padding.
  CVOPS_INLINE int source(int pixel, int tap) const {
    const int y = pixel / width % height + tap / kernel_width - top,
              x = pixel % width + tap % kernel_width - left;
    if (y < 0 || y >= source_height || x < 0 || x >= source_width) return -1;
    return (pixel / width / height * source_height + y) * source_width + x;
  }
};

// `numbers` has three parts, which are -1 where nothing else is said:
// - for each pixel of the input, its own number if a wanted pixel reads it;
// - the same for each pixel of the output, if it is wanted;
// - on CUDA, the wanted pixels in any order, and in the last place a counter.
// If there is a `table`, it gets the source of each pixel and tap, which saves a launch.
CVOPS_KERNEL(mark_masked_pixels, const Context& context, Arg<kBool, 3> mask, Arg<kInt32, 1> numbers,
             OptionalArg<kInt32, 2> table, int64_t tap_count, WindowOptions options) {
  const Window window(options);
  const int taps = tap_count, lanes = table ? taps : 1;
  int *inputs = numbers.data<int>(),
      *outputs = inputs + mask.sizes[0] * window.source_height * window.source_width;
  fill_bytes(context, numbers, 0xff);
  for_each(context, mask.numel(), lanes,
           [=, pixels = mask.numel(), wanted = mask.data<bool>(),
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
    list[atomic_increment(list + pixels) + 1] = pixel;
#endif
  });
}

// A table with a row for each of `pixels`, which has no pairs if that is -1, and a column for each
// tap from `first_tap` on. `slots` has the row of each source pixel, or -1.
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

}  // namespace
}  // namespace CVOPS_BACKEND

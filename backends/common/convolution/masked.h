// A masked convolution is a sparse one whose outputs are the wanted pixels. Both native backends.
#pragma once

#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

// The table has a row for every pixel of `mask`, with no pairs where that is false. `list`, if
// given, gets the wanted pixels in any order, then -1, and last a number of its own.
void masked_table(const Context& context, const Tensor& mask, const Tensor& result,
                  const Tensor& list, const Options& options) {
  const int height = options.integer("sides", 0), width = options.integer("sides", 1),
            across = options.integer("across");
  const int top = options.integer("padding", 0), left = options.integer("padding", 1);
  const int rows = mask.sizes[1], columns = mask.sizes[2], taps = result.sizes[1];
  if (list) fill_bytes(context, list, 0xff);
  for_each(context, mask.numel(), taps,
           [=, listed = list.data<int>(), pixels = mask.numel(), wanted = mask.data<bool>(),
            table = result.data<int>()] CVOPS_DEVICE(int pixel, int tap) {
    int source = -1;
    if (wanted[pixel]) {
#ifdef __CUDACC__
      if (listed && tap == 0) listed[atomicAdd(listed + pixels, 1) + 1] = pixel;
#endif
      const int y = pixel / columns % rows + tap / across - top,
                x = pixel % columns + tap % across - left;
      if (y >= 0 && y < height && x >= 0 && x < width)
        source = (pixel / columns / rows * height + y) * width + x;
    }
    table[int64_t(pixel) * taps + tap] = source;
  });
}
CVOPS_KERNEL(masked_table);

// From (N, pixels, O) to (N, O, pixels), with zeros where the mask is false.
template <typename T>
void copy_wanted(const Context& context, const T* rows, const bool* wanted, const Tensor& maps) {
  const int64_t channels = maps.sizes[1], pixels = maps.sizes[2] * maps.sizes[3];
  for_each<4>(context, maps.sizes[0] * channels, pixels,
              [=, target = maps.data<T>()] CVOPS_DEVICE(int64_t plane, int64_t i) {
    const int64_t image = plane < channels ? 0 : plane / channels, pixel = image * pixels + i;
    target[plane * pixels + i] =
        wanted[pixel] ? rows[pixel * channels + plane - image * channels] : T(0.f);
  });
}

void masked_maps(const Context& context, const Tensor& rows, const Tensor& mask,
                 const Tensor& maps) {
  with_portable_type(rows.dtype, [&](auto stored) {
    copy_wanted(context, rows.data<const decltype(stored)>(), mask.data<bool>(), maps);
  });
}
CVOPS_KERNEL(masked_maps);

}  // namespace
}  // namespace CVOPS_BACKEND

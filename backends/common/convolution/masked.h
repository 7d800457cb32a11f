// A masked convolution is a sparse one whose outputs are the wanted pixels. Both native backends.
#pragma once

#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

// The table has a row for every pixel of `mask`, with no pairs where that is false. `numbers` has
// three parts, which are -1 where nothing else is said:
// - for each pixel of the input, its own number if a pair reads it;
// - the same for each pixel of the output, if it is wanted;
// - on CUDA, the wanted pixels in any order, and in the last place a number of its own.
void masked_table(const Context& context, const Tensor& mask, const Tensor& result,
                  const Tensor& numbers, const Options& options) {
  const int height = options.integer("sides", 0), width = options.integer("sides", 1),
            across = options.integer("across");
  const int top = options.integer("padding", 0), left = options.integer("padding", 1);
  const int rows = mask.sizes[1], columns = mask.sizes[2], taps = result.sizes[1];
  int *inputs = numbers.data<int>(), *outputs = inputs + mask.sizes[0] * height * width;
  fill_bytes(context, numbers, 0xff);
  for_each(context, mask.numel(), taps,
           [=, pixels = mask.numel(), wanted = mask.data<bool>(),
            table = result.data<int>()] CVOPS_DEVICE(int pixel, int tap) {
    int source = -1;
    if (wanted[pixel]) {
      if (tap == 0) outputs[pixel] = pixel;
#ifdef __CUDACC__
      if (int* list = outputs + pixels; tap == 0) list[atomicAdd(list + pixels, 1) + 1] = pixel;
#endif
      const int y = pixel / columns % rows + tap / across - top,
                x = pixel % columns + tap % across - left;
      if (y >= 0 && y < height && x >= 0 && x < width) {
        source = (pixel / columns / rows * height + y) * width + x;
        inputs[source] = source;
      }
    }
    table[int64_t(pixel) * taps + tap] = source;
  });
}
CVOPS_KERNEL(masked_table);

}  // namespace
}  // namespace CVOPS_BACKEND

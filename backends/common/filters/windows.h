// CARAFE and correlation are one sum, over channels, pixels and the taps of a square window, of
//
//   fine[c, Y, X] * weights[p, q, Y, X] * coarse[c, Y / scale + (p - radius) dy, X / scale + (q -
//   radius) dx]
//
// To mix is to take its derivative by `fine`, to match by `weights`, and to spread by `coarse`.
#pragma once

#include "common/core/kernel.h"

namespace cvops {

CVOPS_OPTIONS(WindowsOptions, {
  int64_t size, scale;
  IntList<2> dilation;
});

struct Windows {
  int64_t groups, channels;  // of all images; and of each group
  int height, width;         // of the coarse maps
  int size, radius, scale, dy, dx;

  Windows(const Tensor& fine, const Tensor& weights, const WindowsOptions& options)
      : size(options.size),
        radius(size / 2),
        scale(options.scale),
        dy(options.dilation[0]),
        dx(options.dilation[1]) {
    const int64_t groups_per_image = weights.sizes[1] / (size * size);
    groups = fine.sizes[0] * groups_per_image, channels = fine.sizes[1] / groups_per_image;
    height = fine.sizes[2] / scale, width = fine.sizes[3] / scale;
  }
};

CVOPS_CHOICES(WindowPass, mix, match, spread);

}  // namespace cvops

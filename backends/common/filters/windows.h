// CARAFE, correlation and their gradients are all derivatives of one trilinear sum. It runs over
// the channels c, the fine pixels (Y, X) and the taps (p, q) of a square window:
//
//   fine[c, Y, X] * weights[p, q, Y, X] *
//       coarse[c, Y / scale + (p - radius) dy, X / scale + (q - radius) dx]
//
// The fine maps are `scale` times as large as the coarse maps. There is one pass for each factor,
// which computes the derivative by that factor from the other two:
//
//   pass    result   what it computes                     in CARAFE           in correlation
//   mix     fine     weighted sums over each window       output              first's gradient
//   match   weights  dot products over the channels       masks' gradient     output
//   spread  coarse   the transpose of mix                 features' gradient  second's gradient
#pragma once

#include "common/core/kernel.h"

namespace cvops {

CVOPS_OPTIONS(WindowsOptions, {
  int64_t size, scale;
  IntList<2> dilation;
});

struct Windows {
  int64_t groups, channels;  // groups in the whole batch, and channels per group
  int height, width;         // the size of the coarse maps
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

// The gather indices and weights of rotated_feature_align, for the CPU and CUDA. That op adds to
// each pixel the bilinear samples at the centre, and optionally the corners, of the pixel's own
// box. So each output is a weighted sum of 1 + 4 * points pixels, which this kernel lists.
#pragma once

#include "common/core/portable.h"
#include "common/roi/axis.h"

namespace CVOPS_BACKEND {
namespace {

// A work item takes one sample of one box (y, x, w, h, angle), and writes its four bilinear
// corners. A sample off the map points at the box's own pixel, with a weight of zero.
template <typename A>
void find_taps(const Context& context, const Tensor& boxes, A scale, int points, int* indices,
               A* weights) {
  const int height = boxes.sizes[1], width = boxes.sizes[2], pixels = height * width;
  for_each(context, boxes.numel() / 5, points,
           [=, all = boxes.data<const A>()] CVOPS_DEVICE(int64_t row, int point) {
    const A* box = all + 5 * row;
    A y = rounded_product(box[0], scale), x = rounded_product(box[1], scale);
    if (point > 0) {
      const A cos = std::cos(box[4]), sin = std::sin(box[4]);
      const A along = box[2] * scale / (point < 3 ? 2 : -2);
      const A across = box[3] * scale / (point % 2 ? 2 : -2);
      y += rounded_product(sin, along) + rounded_product(cos, across);
      x += rounded_product(cos, along) - rounded_product(sin, across);
    }
    const int64_t first = row * (1 + 4 * points), term = first + 1 + 4 * point;
    const int own_pixel = row % pixels;
    if (point == 0) indices[first] = own_pixel, weights[first] = 1;
    const bool is_inside = y >= -1 && y <= height && x >= -1 && x <= width;
    const auto rows = roi::bilinear_pair(is_inside ? y : 0, height);
    const auto columns = roi::bilinear_pair(is_inside ? x : 0, width);
    for (int i = 0; i < 4; ++i) {
      const int down = i / 2 && rows.high_weight > 0, right = i % 2 && columns.high_weight > 0;
      const A weight = (i / 2 ? rows.high_weight : rows.low_weight) *
                       (i % 2 ? columns.high_weight : columns.low_weight);
      indices[term + i] = is_inside ? (rows.low + down) * width + columns.low + right : own_pixel;
      weights[term + i] = is_inside ? weight : 0;
    }
  });
}

// All tensors are contiguous. `boxes` is (N, H, W, 5). The outputs `indices` and `weights` are (N,
// H * W, 1 + 4 * points).
CVOPS_KERNEL(feature_taps, const Context& context, Arg<kFloat32Or64, 4> boxes,
             Arg<kInt32, 3> indices, Arg<kSame, 3> weights, double scale) {
  dispatch_working_type(boxes.dtype, [&](auto number) {
    using A = decltype(number);
    find_taps<A>(context, boxes, scale, indices.sizes[2] / 4, indices.data<int>(),
                 weights.data<A>());
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

// Precise RoI pooling (PrRoI), for the CPU and CUDA: the exact integral of the bilinearly
// interpolated map over each bin, divided by the bin's area.
//
// The integral is separable, so a pixel's weight is a y weight times an x weight. Maps and outputs
// are channels-last, and a work item takes one bin and one span of kSpan consecutive channels. The
// backend's precise_bins header supplies that loop, `sum_over_bins`, and must be included first.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

CVOPS_CONSTANT(channels_a_span, int64_t(kSpan));

// A box's bins along y or x.
template <typename A>
struct PreciseAxis {
  A start, step;
  int size;

  CVOPS_INLINE A edge(int bin) const { return start + rounded_product(A(bin), step); }
  CVOPS_INLINE int first_pixel(int bin) const {
    return min_of(max_of(std::floor(edge(bin)), A(0)), A(size));
  }
  CVOPS_INLINE int end_pixel(int bin) const {
    return min_of(max_of(std::ceil(edge(bin + 1)) + 1, A(0)), A(size));
  }

  // Returns the mean over a bin of a pixel's bilinear tent function. The tent's two sides are
  // integrated separately, which avoids cancellation.
  CVOPS_INLINE A weight(int bin, int pixel) const {
    const A low = edge(bin) - pixel, high = edge(bin + 1) - pixel;
    const auto side = [](A from, A to) {
      from = min_of(max_of(from, A(0)), A(1)), to = min_of(max_of(to, A(0)), A(1));
      return (to - from) * (1 - (from + to) / 2);
    };
    return (side(low, high) + side(-high, -low)) / step;
  }
};

template <typename A>
struct PreciseBoxes {
  const A* rois;
  A scale;
  int64_t count, channels;
  int images, height, width, rows, columns;

  struct Box {
    // This is -1 if the box's image index is invalid.
    int image;
    bool is_usable;
    PreciseAxis<A> y, x;
  };
  CVOPS_INLINE Box operator[](int64_t k) const {
    const A *roi = rois + 5 * k, x1 = rounded_product(roi[1], scale),
            y1 = rounded_product(roi[2], scale);
    const A x2 = rounded_product(roi[3], scale), y2 = rounded_product(roi[4], scale), far = 1 << 22;
    const Box box{roi[0] > -1 && roi[0] < images ? int(roi[0]) : -1,
                  false,
                  {y1, (y2 - y1) / rows, height},
                  {x1, (x2 - x1) / columns, width}};
    return {box.image,
            box.image >= 0 && box.y.step > 0 && box.x.step > 0 && x1 >= -far && y1 >= -far &&
                x2 <= far && y2 <= far,
            box.y, box.x};
  }

  // Calls body(y, x, offset of the pixel's first channel, y weight, x weight) for every `step`th
  // pixel of bin (i, j), beginning with pixel number `first`.
  template <typename Body>
  CVOPS_INLINE void for_each_pixel(const Box& box, int i, int j, int first, int step,
                                   const Body& body) const {
    if (!box.is_usable) return;
    const int left = box.x.first_pixel(j), across = box.x.end_pixel(j) - left;
    if (across <= 0) return;
    int x = first;
    for (int y = box.y.first_pixel(i), end = box.y.end_pixel(i); y < end; ++y, x -= across) {
      const int64_t row = (int64_t(box.image) * height + y) * width + left;
      for (const A down = box.y.weight(i, y); x < across; x += step)
        body(y, left + x, (row + x) * channels, down, box.x.weight(j, left + x));
    }
  }
};

template <typename A>
void prroi_forward(const Context& context, PreciseBoxes<A> boxes, const A* maps, A* result) {
  using Box = typename PreciseBoxes<A>::Box;
  const auto add = [=] CVOPS_DEVICE(const Box& box, int64_t, int bin, int64_t span, int first,
                                    int step, A* sums) {
    boxes.for_each_pixel(box, bin / boxes.columns, bin % boxes.columns, first, step,
                         [&](int, int, int64_t pixel, A down, A across) {
      for_span(boxes.channels - span * kSpan,
               [&](int c) { sums[c] += maps[pixel + span * kSpan + c] * (down * across); });
    });
  };
  sum_over_bins(context, boxes, add,
                [=] CVOPS_DEVICE(const Box& box, int64_t bin_index, int64_t span, const A* sums) {
    A* target = result + bin_index * boxes.channels + span * kSpan;
    for_span(boxes.channels - span * kSpan,
             [&](int c) { target[c] = box.image < 0 ? NAN : sums[c]; });
  });
}

// Writes the gradient with respect to (x1, y1, x2, y2) as one term for each bin and span. `result`
// is (K, bins, spans, 4), and launchers.py sums it.
template <typename A>
void prroi_box_gradient(const Context& context, PreciseBoxes<A> boxes, const A* maps, const A* grad,
                        A* result) {
  using Box = typename PreciseBoxes<A>::Box;
  const auto add = [=] CVOPS_DEVICE(const Box& box, int64_t bin_index, int bin, int64_t span,
                                    int first, int step, A* box_grad) {
    const auto along = [&](const PreciseAxis<A>& axis, int bin, int bins, int at, A weight,
                           A factor, A* target) {
      const A by_low = (weight - linear_weight(axis.edge(bin) - at)) * factor,
              by_high = (linear_weight(axis.edge(bin + 1) - at) - weight) * factor;
      const A scale = boxes.scale / (axis.step * bins);
      target[0] += (by_low * (bins - bin) + by_high * (bins - bin - 1)) * scale;
      target[2] += (by_low * bin + by_high * (bin + 1)) * scale;
    };
    const int i = bin / boxes.columns, j = bin % boxes.columns;
    const A* upstream = grad + bin_index * boxes.channels + span * kSpan;
    boxes.for_each_pixel(box, i, j, first, step,
                         [&](int y, int x, int64_t pixel, A down, A across) {
      A product = 0;
      for_span(boxes.channels - span * kSpan,
               [&](int c) { product += maps[pixel + span * kSpan + c] * upstream[c]; });
      along(box.x, j, boxes.columns, x, across, down * product, box_grad);
      along(box.y, i, boxes.rows, y, down, across * product, box_grad + 1);
    });
  };
  sum_over_bins(context, boxes, add,
                [=, spans = ceil_div(boxes.channels, kSpan)] CVOPS_DEVICE(
                    const Box&, int64_t bin_index, int64_t span, const A* box_grad) {
    for (int k = 0; k < 4; ++k) result[(bin_index * spans + span) * 4 + k] = box_grad[k];
  });
}

// Computes the maps' gradient without atomics. A work item owns one span of one row of the map, and
// loops over all boxes in order, so the result is deterministic.
template <typename A>
void prroi_input_gradient(const Context& context, PreciseBoxes<A> boxes, const A* grad, A* sums) {
  using Box = typename PreciseBoxes<A>::Box;
  Tensor scratch = Tensor::dense(Dtype::uint8, {boxes.count * int(sizeof(Box))});
  context.allocate({&scratch});
  Box* decoded = scratch.data<Box>();
  for_each(context, boxes.count, [=] CVOPS_DEVICE(int64_t k) { decoded[k] = boxes[k]; });
  const int64_t channels = boxes.channels;
  for_each(context, int64_t(boxes.images) * boxes.height, ceil_div(channels, kSpan),
           [=] CVOPS_DEVICE(int64_t map_row, int64_t span) {
    const int image = map_row / boxes.height, y = map_row % boxes.height;
    const int64_t left = channels - span * kSpan;
    for (int64_t k = 0; k < boxes.count; ++k) {
      const Box box = decoded[k];
      if (box.image != image || !box.is_usable || y + 1 <= box.y.start ||
          y - 1 >= box.y.edge(boxes.rows))
        continue;
      for (int i = 0; i < boxes.rows; ++i) {
        const A down = box.y.weight(i, y);
        for (int j = 0; j < boxes.columns && down != 0; ++j) {
          A upstream[kSpan] = {};
          for_span(left, [&](int c) {
            upstream[c] =
                grad[((k * boxes.rows + i) * boxes.columns + j) * channels + span * kSpan + c];
          });
          for (int x = box.x.first_pixel(j); x < box.x.end_pixel(j); ++x) {
            const A weight = down * box.x.weight(j, x);
            for_span(left, [&](int c) {
              sums[(map_row * boxes.width + x) * channels + span * kSpan + c] +=
                  upstream[c] * weight;
            });
          }
        }
      }
    }
  });
}

// All tensors are contiguous. `maps` is (N, H, W, C), `rois` is (K, 5), `bins` is (K, ph, pw, C),
// and `box_grad` is (K, ph * pw * spans, 4). The kernel does one of three jobs:
//   - By default, it writes the output to `bins`.
//   - Given `box_grad`, it reads the output's gradient from `bins` and fills `box_grad`.
//   - With `into_maps`, it reads the output's gradient from `bins` and adds the input's gradient
//     to `maps`, which must be zeroed. `in_order` forbids atomics.
CVOPS_KERNEL(prroi_pool, const Context& context, Arg<kFloat32Or64, 4> maps, Arg<kSame, 2> rois,
             Arg<kSame, 4> bins, OptionalArg<kSame, 3> box_grad, double scale, bool into_maps,
             bool in_order) {
  dispatch_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    const PreciseBoxes<A> boxes{rois.data<A>(),     A(scale),           rois.sizes[0],
                                maps.sizes[3],      int(maps.sizes[0]), int(maps.sizes[1]),
                                int(maps.sizes[2]), int(bins.sizes[1]), int(bins.sizes[2])};
    if (box_grad)
      return prroi_box_gradient(context, boxes, maps.data<const A>(), bins.data<const A>(),
                                box_grad.data<A>());
    if (!into_maps) return prroi_forward(context, boxes, maps.data<const A>(), bins.data<A>());
#ifdef __CUDACC__
    if constexpr (std::is_same_v<A, float>) {
      if (!in_order) return scatter_from_bins(context, boxes, bins.data<const A>(), maps.data<A>());
    }
#endif
    prroi_input_gradient<A>(context, boxes, bins.data<A>(), maps.data<A>());
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

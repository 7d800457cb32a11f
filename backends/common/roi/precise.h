// Precise RoI pooling, for both native backends. Maps and bins have their channels last.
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
    return lesser(greater(std::floor(edge(bin)), A(0)), A(size));
  }
  CVOPS_INLINE int end_pixel(int bin) const {
    return lesser(greater(std::ceil(edge(bin + 1)) + 1, A(0)), A(size));
  }

  // The mean of a pixel's tent over a bin, from its two sides apart so that nothing cancels.
  CVOPS_INLINE A weight(int bin, int pixel) const {
    const A low = edge(bin) - pixel, high = edge(bin + 1) - pixel;
    const auto side = [](A from, A to) {
      from = lesser(greater(from, A(0)), A(1)), to = lesser(greater(to, A(0)), A(1));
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
    int image;  // -1 if it names none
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
};

// With `grad`, the result is (K, bin, span, 4): the parts of the coordinates' gradient.
template <typename A>
void pool_precisely(const Context& context, PreciseBoxes<A> boxes, const A* maps, const A* grad,
                    A* result) {
  const int64_t channels = boxes.channels, spans = ceil_div(channels, kSpan),
                bins = boxes.rows * boxes.columns;
  for_each(context, boxes.count * bins, spans, [=] CVOPS_DEVICE(int64_t place, int64_t span) {
    const auto box = boxes[place / bins];
    const int i = place % bins / boxes.columns, j = place % bins % boxes.columns;
    const int64_t left = channels - span * kSpan, own = place * channels + span * kSpan;
    A sums[kSpan] = {}, slopes[4] = {};
    for (int y = box.is_usable ? box.y.first_pixel(i) : 0,
             end = box.is_usable ? box.y.end_pixel(i) : 0;
         y < end; ++y) {
      const A down = box.y.weight(i, y);
      for (int x = box.x.first_pixel(j); x < box.x.end_pixel(j); ++x) {
        const A* pixel = maps +
                         ((int64_t(box.image) * boxes.height + y) * boxes.width + x) * channels +
                         span * kSpan;
        const A across = box.x.weight(j, x);
        if (!grad) {
          for_span(left, [&](int c) { sums[c] += pixel[c] * (down * across); });
          continue;
        }
        A product = 0;
        for_span(left, [&](int c) { product += pixel[c] * grad[own + c]; });
        const auto add = [&](const PreciseAxis<A>& axis, int bin, int bins, int at, A weight,
                             A factor, int first) {
          const A by_low = (weight - tent(axis.edge(bin) - at)) * factor,
                  by_high = (tent(axis.edge(bin + 1) - at) - weight) * factor;
          const A scale = boxes.scale / (axis.step * bins);
          slopes[first] += (by_low * (bins - bin) + by_high * (bins - bin - 1)) * scale;
          slopes[first + 2] += (by_low * bin + by_high * (bin + 1)) * scale;
        };
        add(box.x, j, boxes.columns, x, across, down * product, 0),
            add(box.y, i, boxes.rows, y, down, across * product, 1);
      }
    }
    if (!grad)
      return for_span(left, [&](int c) { result[own + c] = box.image < 0 ? NAN : sums[c]; });
    for (int k = 0; k < 4; ++k) result[(place * spans + span) * 4 + k] = slopes[k];
  });
}

// A call owns some channels of a row of the map, and goes through the boxes in order.
template <typename A>
void spread_precisely(const Context& context, PreciseBoxes<A> boxes, const A* grad, A* sums) {
  using Box = typename PreciseBoxes<A>::Box;
  Tensor scratch = Tensor::dense(Dtype::uint8, {boxes.count * int(sizeof(Box))});
  context.allocate({&scratch});
  Box* ready = scratch.data<Box>();
  for_each(context, boxes.count, [=] CVOPS_DEVICE(int64_t k) { ready[k] = boxes[k]; });
  const int64_t channels = boxes.channels;
  for_each(context, int64_t(boxes.images) * boxes.height, ceil_div(channels, kSpan),
           [=] CVOPS_DEVICE(int64_t line, int64_t span) {
    const int image = line / boxes.height, y = line % boxes.height;
    const int64_t left = channels - span * kSpan;
    for (int64_t k = 0; k < boxes.count; ++k) {
      const Box box = ready[k];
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
              sums[(line * boxes.width + x) * channels + span * kSpan + c] += upstream[c] * weight;
            });
          }
        }
      }
    }
  });
}

// `bins` is the result, or its gradient if there are `slopes` to fill or the `maps` are to be
// summed into.
void prroi_pool(const Context& context, const Tensor& maps, const Tensor& rois, const Tensor& bins,
                const Tensor& slopes, const Options& options) {
  with_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    const PreciseBoxes<A> boxes{rois.data<A>(),     A(options.number("scale")), rois.sizes[0],
                                maps.sizes[3],      int(maps.sizes[0]),         int(maps.sizes[1]),
                                int(maps.sizes[2]), int(bins.sizes[1]),         int(bins.sizes[2])};
    if (options.flag("into_maps"))
      return spread_precisely<A>(context, boxes, bins.data<A>(), maps.data<A>());
    pool_precisely<A>(context, boxes, maps.data<A>(), slopes ? bins.data<A>() : nullptr,
                      (slopes ? slopes : bins).data<A>());
  });
}
CVOPS_KERNEL(prroi_pool);

}  // namespace
}  // namespace CVOPS_BACKEND

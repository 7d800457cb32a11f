// Which boxes hold which points: a point against a vector of boxes, or a box against one of points.
#include <cmath>
#include <vector>

#include "common/boxes3d/box_frame.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// Spare lanes have no size, and so hold nothing.
template <typename A>
std::vector<BoxFrame<Vector<A>>> make_frame_vectors(const A* boxes, int64_t count) {
  std::vector<BoxFrame<Vector<A>>> frames(ceil_div(count, kLanes<A>));
  for (int64_t i = 0; i < count; ++i) {
    const BoxFrame<A> one = make_frame(boxes + 7 * i);
    auto& all = frames[i / kLanes<A>];
    const int lane = i % kLanes<A>;
    all.x[lane] = one.x, all.y[lane] = one.y, all.bottom[lane] = one.bottom;
    all.half_x[lane] = one.half_x, all.half_y[lane] = one.half_y, all.top[lane] = one.top;
    all.cos[lane] = one.cos, all.sin[lane] = one.sin;
  }
  return frames;
}

// The result is (B, N, K) for every box, or (B, N) for the first.
CVOPS_KERNEL(points_in_boxes, const Context& context, Arg<kWideFloat, 3> points,
             Arg<kSame, 3> boxes, Arg<kInt32, 2, 3> result) {
  const int64_t length = points.sizes[1], count = boxes.sizes[1];
  const bool every_box = result.dims == 3;
  with_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    in_parallel(context, points.sizes[0], length, points.numel() * (count + 1),
                [&](WorkQueue& queue) {
      queue.take([&](int64_t cloud, int64_t first, int64_t last) {
        const auto frames = make_frame_vectors(boxes.data<A>() + 7 * cloud * count, count);
        for (int64_t i = cloud * length + first; i < cloud * length + last; ++i) {
          const A* p = points.data<A>() + 3 * i;
          int* output = result.data<int>() + (every_box ? i * count : i);
          every_box ? std::fill_n(output, count, 0) : std::fill_n(output, 1, -1);
          for (size_t group = 0; group < frames.size(); ++group) {
            const unsigned containing_boxes = movemask(frames[group].contains(p[0], p[1], p[2]));
            if (every_box) {
              for_each_bit(containing_boxes,
                           [&](int lane) { output[group * kLanes<A> + lane] = 1; });
            } else if (containing_boxes) {
              *output = group * kLanes<A> + __builtin_ctz(containing_boxes);
              break;
            }
          }
        }
      });
    });
  });
}

// Calls body(point) in order, for as long as it returns true. `planes` is (3, count).
template <typename A, typename Body>
void for_each_inside(const BoxFrame<A>& frame, const A* xyz, int64_t count, Body body) {
  for (int64_t first = 0; first < count; first += kLanes<A>) {
    const int lanes = std::min<int64_t>(kLanes<A>, count - first);
    const auto read = [&](int axis) {
      const A* source = xyz + axis * count + first;
      return lanes == kLanes<A> ? load(source) : load(source, lanes);
    };
    unsigned inside = movemask(frame.contains(read(0), read(1), read(2))) & ((1u << lanes) - 1);
    for (; inside; inside &= inside - 1) {
      if (!body(first + __builtin_ctz(inside))) return;
    }
  }
}

CVOPS_KERNEL(points_of_boxes, const Context& context, Arg<kWideFloat, 3> xyz, Arg<kSame, 3> boxes,
             Arg<kInt64, 3> result) {
  const int64_t length = xyz.sizes[2], count = boxes.sizes[1], slots = result.sizes[2];
  with_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    for_each_in_parallel(context, boxes.sizes[0] * count, xyz.numel() * count, [&](int64_t box) {
      int64_t* output = result.data<int64_t>() + box * slots;
      int64_t found = 0;
      for_each_inside(
          make_frame(boxes.data<A>() + 7 * box), xyz.data<A>() + box / count * 3 * length, length,
          [&](int point) { return output[found++] = box / count * length + point, found < slots; });
      for (int64_t i = found; i < slots; ++i) output[i] = found ? output[i - found] : -1;
    });
  });
}

// Runs twice. Without `points` and `cells`, it gives each box's number of pairs in `ends`; with
// them, `ends` has the running totals. `counts` is (K, x, y, z).
CVOPS_KERNEL(points_of_box_cells, const Context& context, Arg<kWideFloat, 2> xyz,
             Arg<kSame, 2> boxes, Arg<kInt32, 4> counts, Arg<kInt64, 1> ends,
             OptionalArg<kInt64, 1> points, OptionalArg<kInt64, 1> cells, int64_t most) {
  const int64_t length = xyz.sizes[1], *size = counts.sizes + 1;
  const int64_t volume = size[0] * size[1] * size[2];
  with_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    const A *x = xyz.data<A>(), *y = x + length, *z = y + length;
    for_each_in_parallel(context, boxes.sizes[0], xyz.numel() * boxes.sizes[0], [&](int64_t k) {
      const A* box = boxes.data<A>() + 7 * k;
      const BoxFrame<A> frame = make_frame(box);
      int* cell_counts = counts.data<int>() + k * volume;
      std::fill_n(cell_counts, volume, 0);
      int64_t pair = points && k ? ends.data<int64_t>()[k - 1] : 0;
      for_each_inside(frame, x, length, [&](int64_t i) {
        const int64_t cell = cell_in_box(frame, box, x[i], y[i], z[i], size);
        if (cell_counts[cell] == most) return true;
        if (points)
          points.data<int64_t>()[pair] = i, cells.data<int64_t>()[pair] = k * volume + cell;
        return ++cell_counts[cell], ++pair, true;
      });
      if (!points) ends.data<int64_t>()[k] = pair;
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

// Tests points against 3-D boxes on the CPU, by brute force. SIMD lanes hold several boxes where
// the result is by point, and several points where it is by box.
#include <cmath>
#include <vector>

#include "common/boxes3d/box_frame.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// Packs the boxes' frames into SIMD vectors. Unused lanes have size zero, and so contain nothing.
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

// Tests `points` (B, N, 3) against `boxes` (B, K, 7). A `result` of (B, N, K) gets 1 or 0 for every
// pair, and one of (B, N) gets the first box that contains each point, or -1. All are contiguous.
// The threads divide the points.
CVOPS_KERNEL(points_in_boxes, const Context& context, Arg<kFloat32Or64, 3> points,
             Arg<kSame, 3> boxes, Arg<kInt32, 2, 3> result) {
  const int64_t length = points.sizes[1], count = boxes.sizes[1];
  const bool every_box = result.dims == 3;
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, points.sizes[0], length, points.numel() * (count + 1),
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t cloud, int64_t first, int64_t last) {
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

// Calls body(point) in order for each point in the box, until it returns false. `xyz` is (3,
// count).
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

// Writes to `result` (B, K, slots) the first points of `xyz` (B, 3, N) in each of `boxes`
// (B, K, 7), as rows among all clouds' points. They repeat cyclically to fill the slots, and an
// empty box gets -1. All are contiguous. The threads divide the boxes.
CVOPS_KERNEL(points_of_boxes, const Context& context, Arg<kFloat32Or64, 3> xyz, Arg<kSame, 3> boxes,
             Arg<kInt64, 3> result) {
  const int64_t length = xyz.sizes[2], count = boxes.sizes[1], slots = result.sizes[2];
  dispatch_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_for(context, boxes.sizes[0] * count, xyz.numel() * count, [&](int64_t box) {
      int64_t* output = result.data<int64_t>() + box * slots;
      int64_t found = 0;
      for_each_inside(
          make_frame(boxes.data<A>() + 7 * box), xyz.data<A>() + box / count * 3 * length, length,
          [&](int point) { return output[found++] = box / count * length + point, found < slots; });
      for (int64_t i = found; i < slots; ++i) output[i] = found ? output[i - found] : -1;
    });
  });
}

// Lists the (point, cell) pairs of RoI-aware pooling, for `xyz` (3, N) and `boxes` (K, 7). Each
// cell keeps its first `max_points` points, and `counts` (K, x, y, z) gets their number. All are
// contiguous. The threads divide the boxes.
//
// The plan calls this twice. Without `points` and `cells`, it writes to `ends` (K) where each box's
// pairs end, and returns the number of all `pairs`. With them, it writes the pairs.
CVOPS_KERNEL(points_of_box_cells, const Context& context, Arg<kFloat32Or64, 2> xyz,
             Arg<kSame, 2> boxes, Arg<kInt32, 4> counts, Arg<kInt64, 1> ends,
             OptionalArg<kInt64, 1> points, OptionalArg<kInt64, 1> cells, int64_t max_points,
             int64_t& pairs) {
  const int64_t length = xyz.sizes[1], *size = counts.sizes + 1;
  const int64_t volume = size[0] * size[1] * size[2];
  dispatch_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    const A *x = xyz.data<A>(), *y = x + length, *z = y + length;
    parallel_for(context, boxes.sizes[0], xyz.numel() * boxes.sizes[0], [&](int64_t k) {
      const A* box = boxes.data<A>() + 7 * k;
      const BoxFrame<A> frame = make_frame(box);
      int* cell_counts = counts.data<int>() + k * volume;
      std::fill_n(cell_counts, volume, 0);
      int64_t pair = points && k ? ends.data<int64_t>()[k - 1] : 0;
      for_each_inside(frame, x, length, [&](int64_t i) {
        const int64_t cell = cell_in_box(frame, box, x[i], y[i], z[i], size);
        if (cell_counts[cell] == max_points) return true;
        if (points)
          points.data<int64_t>()[pair] = i, cells.data<int64_t>()[pair] = k * volume + cell;
        return ++cell_counts[cell], ++pair, true;
      });
      if (!points) ends.data<int64_t>()[k] = pair;
    });
  });
  for (int64_t k = 0; k < boxes.sizes[0] && !points; ++k)
    ends.data<int64_t>()[k] = pairs += ends.data<int64_t>()[k];
}

}  // namespace
}  // namespace cvops::cpu

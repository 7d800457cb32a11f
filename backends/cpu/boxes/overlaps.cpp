// The IoU or IoF of boxes on the CPU. Threads take chunks of the result's rows. One box of the
// first set is tested against a SIMD vector of the second set at a time. For axis-aligned boxes
// that gives the result. For the other types it tests the bounding boxes, and only the pairs that
// touch get the exact scalar computation.

#include <vector>

#include "cpu/boxes/vector.h"
#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

// The number of results that are computed before they are converted and stored.
constexpr int64_t kChunk = 1024;

template <typename Box>
class Overlaps {
 public:
  using A = typename Box::A;

  Overlaps(const Tensor& first, const Tensor& second, int option, bool of_union, bool aligned)
      : first_(first),
        second_(second),
        option_(option),
        offset_(Box::offset_of(option)),
        of_union_(of_union) {
    for (int64_t i = 0; i < second.sizes[0] && !aligned; ++i) {
      others_.push_back(box(second, i));
      if (i % kLanes<A> == 0) bounds_.emplace_back();
      set_lane(bounds_.back(), i % kLanes<A>, others_.back().bounds);
    }
  }

  void compute_aligned(int64_t begin, int64_t end, A* results) const {
    for (int64_t i = begin; i < end; ++i) {
      *results++ = box(first_, i).overlap(box(second_, i), offset_, of_union_, offset_);
    }
  }

  void compute_row(int64_t row, int64_t begin, int64_t end, A* results) const {
    const Box row_box = box(first_, row);
    const auto bounds = broadcast_bounds(row_box.bounds);
    const A offset = offset_;
    for (int64_t i = begin; i < end; i += kLanes<A>, results += kLanes<A>) {
      const auto& others = bounds_[i / kLanes<A>];
      const Vector<A> inter_area = bounds.intersection(others, offset);
      if constexpr (Box::kColumns == 4) {
        store(results, ratio(inter_area, bounds.area, others.area, of_union_, offset));
      } else {
        store(results, Vector<A>{});
        for (unsigned touching = movemask(inter_area > 0); touching; touching &= touching - 1) {
          const int lane = __builtin_ctz(touching);
          results[lane] = row_box.overlap(others_[i + lane], offset, of_union_);
        }
      }
    }
  }

 private:
  Box box(const Tensor& boxes, int64_t i) const {
    return {boxes.data<A>() + i * Box::kColumns, option_};
  }

  const Tensor &first_, &second_;
  const int option_;
  const A offset_;
  const bool of_union_;
  std::vector<Box> others_;
  std::vector<Bounds<Vector<A>>> bounds_;
};

template <typename A, typename T>
void write(const A* results, T* target, int64_t count) {
  if constexpr (std::is_same_v<A, Working<T>>) {
    convert(results, target, count);
  } else {
    Working<T> converted[kChunk];
    std::copy_n(results, count, converted);
    convert(converted, target, count);
  }
}

// `first` is (N, K) and `second` is (M, K), where K is 4, 5 or 8. `output` is (N, M), or (N) to
// pair row i of one with row i of the other. All are contiguous.
CVOPS_KERNEL(box_overlaps, const Context& context, Arg<kFloat32Or64, 2> first, Arg<kSame, 2> second,
             Arg<kFloat, 1, 2> output, int64_t box_option, bool of_union) {
  const int option = box_option;
  const bool aligned = output.dims == 1;
  const int64_t length = second.sizes[0], chunks = ceil_div(length, kChunk),
                rows = aligned ? 1 : first.sizes[0];
  with_box_type(first, [&](auto box) {
    const Overlaps<decltype(box)> overlaps(first, second, option, of_union, aligned);
    parallel_region(context, 1, rows * chunks, output.numel() * 8, [&](WorkQueue& queue) {
      typename decltype(box)::A results[kChunk];
      queue.for_each_range([&](int64_t, int64_t task, int64_t last) {
        for (; task < last; ++task) {
          const int64_t row = task / chunks, begin = task % chunks * kChunk,
                        end = std::min(begin + kChunk, length);
          aligned ? overlaps.compute_aligned(begin, end, results)
                  : overlaps.compute_row(row, begin, end, results);
          dispatch_float_type(output.dtype, [&](auto value) {
            write(results, output.data<decltype(value)>() + row * length + begin, end - begin);
          });
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

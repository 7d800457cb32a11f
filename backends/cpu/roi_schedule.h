// Which bins read each plane, in what order to visit them, and which pixels they touch.
#pragma once

#include <tuple>
#include <vector>

#include "common/roi_boxes.h"
#include "cpu/parallel.h"

namespace cvops::cpu {

// Consecutive bins of one box that read one plane.
struct Run {
  static constexpr int kLongest = 256;  // so that their results fit in L1 until they are stored
  int plane, box, first, count;
  roi::Rect first_bounds;

  int64_t first_number(const roi::Shape& shape) const {
    return int64_t(box) * shape.bins_a_box() + first;
  }

  // visit(place in the run, row, column)
  template <typename Visit>
  CVOPS_INLINE void for_each_bin(const roi::Shape& shape, const Visit& visit) const {
    int row = first / shape.columns, column = first % shape.columns;
    for (int i = 0; i < count; ++i) {
      visit(i, row, column);
      if (++column == shape.columns) column = 0, ++row;
    }
  }
};

// The segments of rows that hold a pixel in use. Only those are copied, so a few boxes on a large
// map cost what they cover.
class Footprint {
 public:
  static constexpr int kSegment = 16;

  explicit Footprint(const roi::Shape& shape)
      : height_(shape.height),
        width_(shape.width),
        segments_(ceil_div(shape.width, kSegment)),
        used_(int64_t(shape.planes()) * height_ * segments_) {}

  void mark(int plane, roi::Rect rect) {
    if (rect.empty()) return;
    for (int y = rect.top; y < rect.bottom; ++y) {
      for (int i = rect.left / kSegment; i <= (rect.right - 1) / kSegment; ++i) {
        std::atomic<bool>& used = used_[first_of_row(plane, y) + i];
        if (!used.load(std::memory_order_relaxed)) used.store(true, std::memory_order_relaxed);
      }
    }
  }

  // visit(y, first x, pixels, in use?) for stretches that together cover the plane.
  template <typename Visit>
  CVOPS_INLINE void for_each_stretch(int plane, const Visit& visit) const {
    for (int y = 0; y < height_; ++y) {
      const auto used = [row = used_.data() + first_of_row(plane, y)](int i) {
        return row[i].load(std::memory_order_relaxed);
      };
      for (int first = 0, end; first < segments_; first = end) {
        for (end = first + 1; end < segments_ && used(end) == used(first);) ++end;
        visit(y, first * kSegment, std::min(end * kSegment, width_) - first * kSegment,
              used(first));
      }
    }
  }

 private:
  int64_t first_of_row(int plane, int y) const {
    return (int64_t(plane) * height_ + y) * segments_;
  }

  const int height_, width_, segments_;
  std::vector<std::atomic<bool>> used_;
};

// Roughly the multiply-adds that working out one bin is worth.
constexpr int64_t kWorkOfABin = 1024;

class Schedule {
 public:
  template <typename Boxes>
  Schedule(const Context& context, const Boxes& boxes) : footprint(boxes.shape) {
    const roi::Shape& shape = boxes.shape;
    const int64_t map_size = int64_t(shape.planes()) * shape.height * shape.width * shape.channels;
    const bool crowded = shape.regions == 1 && map_size <= kElementsWorthABin * shape.bins();
    for (int plane = 0; crowded && plane < shape.planes(); ++plane) {
      footprint.mark(plane, {0, shape.height, 0, shape.width});
    }
    std::vector<std::vector<Run>> of_boxes(shape.boxes);
    in_parallel(context, shape.boxes, 1, shape.bins() * kWorkOfABin, [&](WorkQueue& queue) {
      queue.take([&](int64_t box, int64_t, int64_t) {
        of_boxes[box] = crowded ? cut_into_runs(boxes, box) : survey(boxes, box);
      });
    });
    for (const auto& runs : of_boxes) runs_.insert(runs_.end(), runs.begin(), runs.end());
    // Neighbours in turn, so that pixels are found in L2. The order depends on the boxes alone.
    const auto key = [](const Run& run) {
      return std::tuple(run.plane, run.first_bounds.top / kBand, run.first_bounds.left, run.box,
                        run.first);
    };
    std::sort(runs_.begin(), runs_.end(),
              [&](const Run& a, const Run& b) { return key(a) < key(b); });
    starts_.resize(shape.planes() + 1);
    for (const Run& run : runs_) ++starts_[run.plane + 1];
    for (int plane = 0; plane < shape.planes(); ++plane) starts_[plane + 1] += starts_[plane];
  }

  const Run* begin(int plane) const { return runs_.data() + starts_[plane]; }
  const Run* end(int plane) const { return begin(plane + 1); }

  Footprint footprint;

 private:
  static constexpr int kBand = 32;
  // A larger bin may have few samples, far apart.
  static constexpr int kSurelyDense = 64;

  // Copying this many elements of the map costs about as much as finding a bin's pixels.
  static constexpr int64_t kElementsWorthABin = 256;

  template <typename Boxes>
  static auto checked_bin(const Boxes& boxes, int box, int row, int column) {
    const auto bin = boxes.bin(box, row, column);
    if (bin.plane < 0) throw std::invalid_argument("a box names no image");
    return bin;
  }

  // For a box whose bins all read one plane.
  template <typename Boxes>
  static std::vector<Run> cut_into_runs(const Boxes& boxes, int box) {
    const int bins = boxes.shape.bins_a_box(), columns = boxes.shape.columns;
    std::vector<Run> runs;
    for (int first = 0; first < bins; first += Run::kLongest) {
      const auto bin = checked_bin(boxes, box, first / columns, first % columns);
      runs.push_back({bin.plane, box, first, std::min(bins - first, Run::kLongest), bin.bounds()});
    }
    return runs;
  }

  // The same for any box, whose pixels it marks.
  template <typename Boxes>
  std::vector<Run> survey(const Boxes& boxes, int box) {
    std::vector<Run> runs;
    Run{0, box, 0, boxes.shape.bins_a_box()}.for_each_bin(boxes.shape,
                                                          [&](int i, int row, int column) {
      const auto bin = checked_bin(boxes, box, row, column);
      const roi::Rect rect = bin.bounds();
      if (runs.empty() || runs.back().plane != bin.plane || runs.back().count == Run::kLongest) {
        runs.push_back({bin.plane, box, i, 0, rect});
      }
      ++runs.back().count;
      if (rect.empty()) return;
      if constexpr (Boxes::Bin::kAverages) {
        if ((rect.bottom - rect.top) * (rect.right - rect.left) > kSurelyDense) {
          return bin.for_each_patch([&](const auto& y, const auto& x) {
            footprint.mark(bin.plane, {y.low, y.high + 1, x.low, x.high + 1});
          });
        }
      }
      footprint.mark(bin.plane, rect);
    });
    return runs;
  }

  std::vector<Run> runs_;
  std::vector<int> starts_;
};

}  // namespace cvops::cpu

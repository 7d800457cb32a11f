// The plan of a CPU pass: which bins read each plane, in what order to visit them, and which pixels
// they touch. It is made once, and all threads and channel slices share it.
#pragma once

#include <vector>

#include "common/roi/boxes.h"
#include "cpu/core/memory.h"

namespace cvops::cpu {

// Consecutive bins of one box that read the same plane.
struct BinRange {
  // This limit lets a range's results stay in L1 until they are stored.
  static constexpr int kMaxBins = 256;
  int plane, box, first, count;
  // The position of the first bin, along a path that sweeps the map in horizontal bands.
  int64_t sort_key;

  int64_t first_number(const roi::Shape& shape) const {
    return int64_t(box) * shape.bins_per_box() + first;
  }

  // Calls visit(index in the range, row, column) for each bin.
  template <typename Visit>
  CVOPS_INLINE void for_each_bin(const roi::Shape& shape, const Visit& visit) const {
    int row = first / shape.columns, column = first % shape.columns;
    for (int i = 0; i < count; ++i) {
      visit(i, row, column);
      if (++column == shape.columns) column = 0, ++row;
    }
  }
};

// Marks each segment of kSegment pixels of a row that some bin touches. Only those segments are
// packed, so a few boxes on a large map cost only as much as the area that they cover.
class Footprint {
 public:
  static constexpr int kSegment = 16;

  explicit Footprint(const roi::Shape& shape)
      : height_(shape.height),
        width_(shape.width),
        segments_(ceil_div(shape.width, kSegment)),
        used_(int64_t(shape.planes()) * height_ * segments_) {}

  __attribute__((noinline)) void mark(int plane, roi::Rect rect) {
    if (rect.empty()) return;
    for (int y = rect.top; y < rect.bottom; ++y) {
      for (int i = rect.left / kSegment; i <= (rect.right - 1) / kSegment; ++i) {
        std::atomic<bool>& used = used_[first_of_row(plane, y) + i];
        if (!used.load(std::memory_order_relaxed)) used.store(true, std::memory_order_relaxed);
      }
    }
  }

  // Says how to allocate a PackedSlice. Call choose_use() first, once everything is marked.
  Use use() const { return use_; }
  void choose_use() {
    size_t count = 0;
    for (const auto& used : used_) count += used.load(std::memory_order_relaxed);
    use_ = count * kSparse < used_.size() ? Use::sparse : Use::dense;
  }

  // Cuts some rows of a plane into intervals that are wholly marked or wholly unmarked, and calls
  // visit(y, first x, length, is marked) for each.
  template <typename Visit>
  CVOPS_INLINE void for_each_interval(int plane, int first_row, int end_row,
                                      const Visit& visit) const {
    for (int y = first_row; y < end_row; ++y) {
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
  static constexpr int kSparse = 8;

  int64_t first_of_row(int plane, int y) const {
    return (int64_t(plane) * height_ + y) * segments_;
  }

  const int height_, width_, segments_;
  std::vector<std::atomic<bool>> used_;
  Use use_ = Use::dense;
};

// The rough cost of computing one bin's geometry, in multiply-adds.
constexpr int64_t kWorkPerBin = 1024;

// The BinRanges of each plane in visiting order, and their footprint.
class Schedule {
 public:
  Schedule(const Context& context, const roi::Problem& problem) : footprint(problem.shape) {
    const roi::Shape& shape = problem.shape;
    const int64_t map_size =
        int64_t(shape.planes()) * shape.height * shape.width * std::max(shape.channels, 4);
    // So many boxes probably cover the map, and packing all of it is faster than finding out.
    const bool copies_whole_map =
        shape.regions == 1 && map_size <= kCopiedElementsPerBin * bins_on_this_level(problem);
    for (int plane = 0; copies_whole_map && plane < shape.planes(); ++plane) {
      footprint.mark(plane, {0, shape.height, 0, shape.width});
    }
    std::vector<std::vector<BinRange>> batch_ranges(ceil_div(shape.boxes, kBoxesPerBatch));
    dispatch_working_type(problem.rois.dtype, [&](auto number) {
      roi::with_boxes<decltype(number)>(problem, [&](const auto& boxes) {
        const int64_t work = (copies_whole_map ? shape.boxes : shape.bins()) * kWorkPerBin;
        parallel_for(context, batch_ranges.size(), work, [&](int batch) {
          const int end = std::min(shape.boxes, (batch + 1) * kBoxesPerBatch);
          for (int box = batch * kBoxesPerBatch; box < end; ++box) {
            if (!boxes.is_on_another_level(box))
              list_ranges(boxes, box, !copies_whole_map, batch_ranges[batch]);
          }
        });
      });
    });
    if (!copies_whole_map) footprint.choose_use();
    for (const auto& ranges : batch_ranges)
      ranges_.insert(ranges_.end(), ranges.begin(), ranges.end());
    // Visiting nearby bins together keeps their pixels in L2. The order depends only on the boxes,
    // so results do not depend on the number of threads.
    std::sort(ranges_.begin(), ranges_.end(), [](const BinRange& a, const BinRange& b) {
      if (a.plane != b.plane) return a.plane < b.plane;
      if (a.sort_key != b.sort_key) return a.sort_key < b.sort_key;
      return a.box != b.box ? a.box < b.box : a.first < b.first;
    });
    starts_.resize(shape.planes() + 1);
    for (const BinRange& range : ranges_) ++starts_[range.plane + 1];
    for (int plane = 0; plane < shape.planes(); ++plane) starts_[plane + 1] += starts_[plane];
  }

  const BinRange* begin(int plane) const { return ranges_.data() + starts_[plane]; }
  const BinRange* end(int plane) const { return begin(plane + 1); }

  Footprint footprint;

 private:
  static constexpr int kBandRows = 32, kBoxesPerBatch = 4;
  // A bin with a larger bounding rectangle may have only a few samples, far apart, so its patches
  // are marked one by one.
  static constexpr int kMaxRectPixels = 64;
  // Packing this many elements of the map costs about as much as finding one bin's pixels.
  static constexpr int64_t kCopiedElementsPerBin = 256;

  static int64_t bins_on_this_level(const roi::Problem& problem) {
    int64_t count = problem.shape.boxes;
    dispatch_working_type(problem.rois.dtype, [&](auto number) {
      const roi::Boxes<decltype(number)> boxes(problem);
      for (int box = 0; boxes.is_level() && box < boxes.shape.boxes; ++box)
        count -= boxes.is_on_another_level(box);
    });
    return count * problem.shape.bins_per_box();
  }

  // Appends the ranges of one box. With `marks_footprint`, it examines every bin and marks its
  // pixels. Otherwise it examines one bin per range, so all the box's bins must read one plane.
  template <typename Boxes>
  void list_ranges(const Boxes& boxes, int box, bool marks_footprint,
                   std::vector<BinRange>& ranges) {
    const int bins = boxes.shape.bins_per_box(), columns = boxes.shape.columns;
    const int step = marks_footprint ? 1 : BinRange::kMaxBins;
    for (int i = 0; i < bins; i += step) {
      const auto bin = boxes.bin(box, i / columns, i % columns);
      if (bin.plane < 0) reject("a box names no image");
      const roi::Rect rect = bin.bounds();
      if (i == 0 || ranges.back().plane != bin.plane || ranges.back().count == BinRange::kMaxBins) {
        ranges.push_back(
            {bin.plane, box, i, 0, int64_t(rect.top / kBandRows) << 32 | unsigned(rect.left)});
      }
      ranges.back().count += std::min(step, bins - i);
      if (marks_footprint && !rect.empty()) mark(bin, rect);
    }
  }

  template <typename Bin>
  CVOPS_INLINE void mark(const Bin& bin, roi::Rect rect) {
    if constexpr (Bin::kAverages) {
      if ((rect.bottom - rect.top) * (rect.right - rect.left) > kMaxRectPixels) {
        return bin.for_each_patch([&](const auto& y, const auto& x) {
          footprint.mark(bin.plane, {y.low, y.high + 1, x.low, x.high + 1});
        });
      }
    }
    footprint.mark(bin.plane, rect);
  }

  std::vector<BinRange> ranges_;
  std::vector<int> starts_;
};

}  // namespace cvops::cpu

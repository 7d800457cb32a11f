// Each averaging bin as a list of pixels and weights, worked out once for all slices of channels.
// For what a Sheet does not cover: float64, position-sensitive pooling, and a map read in place.
#pragma once

#include "cpu/memory.h"
#include "cpu/roi_schedule.h"

namespace cvops::cpu {

// A pixel's weight in a bin's result.
template <typename A>
struct Tap {
  int pixel;
  A weight;

  template <typename Bin>
  CVOPS_INLINE static void list(const Bin& bin, int width, std::vector<Tap>& taps) {
    bin.for_each_patch([&](const roi::Pair<A>& y, const roi::Pair<A>& x) {
      // Where a pair is one pixel twice, the second has no weight.
      const auto add_row = [&](int row, A weight) {
        taps.push_back({row * width + x.low, weight * x.low_weight});
        if (x.high > x.low) taps.push_back({row * width + x.high, weight * x.high_weight});
      };
      add_row(y.low, y.low_weight * bin.scale);
      if (y.high > y.low) add_row(y.high, y.high_weight * bin.scale);
    });
  }
};

// A pixel's weights in the derivatives of a bin's result by its offsets.
template <typename A>
struct SlopeTap {
  int pixel;
  A by_x, by_y;

  template <typename Bin>
  CVOPS_INLINE static void list(const Bin& bin, int width, std::vector<SlopeTap>& taps) {
    const A x_gain = bin.scale * bin.x_gain, y_gain = bin.scale * bin.y_gain;
    bin.for_each_sample([&](const auto& y, const auto& x, const auto& dy, const auto& dx) {
      const auto add_row = [&](int row, A weight, A slope) {
        taps.push_back({row * width + x.low, weight * dx.low_weight, slope * x.low_weight});
        taps.push_back({row * width + x.high, weight * dx.high_weight, slope * x.high_weight});
      };
      add_row(y.low, y.low_weight * x_gain, dy.low_weight * y_gain);
      add_row(y.high, y.high_weight * x_gain, dy.high_weight * y_gain);
    });
  }
};

template <typename Entry, typename Boxes>
class TapTable {
 public:
  struct List {
    const Entry *begin, *end;
  };

  // `uses` is how often each bin will be asked for.
  TapTable(const Context& context, const Boxes& boxes, int uses)
      : boxes_(boxes), kept_(boxes.shape.boxes) {
    if (uses < 2) return;
    const roi::Shape& shape = boxes.shape;
    in_parallel(context, shape.boxes, 1, shape.bins() * kWorkOfABin, [&](WorkQueue& queue) {
      Kept box;
      queue.take([&](int64_t number, int64_t, int64_t) {
        if (list_box(number, box)) kept_[number] = box;
      });
    });
  }

  // Valid until the next call with the same scratch.
  CVOPS_INLINE List of(const Run& run, int i, int row, int column,
                       std::vector<Entry>& scratch) const {
    const Kept& box = kept_[run.box];
    if (box.starts.empty()) {
      scratch.clear();
      list_bin(run.box, row, column, scratch);
      return {scratch.data(), scratch.data() + scratch.size()};
    }
    return {box.taps.data() + box.starts[run.first + i],
            box.taps.data() + box.starts[run.first + i + 1]};
  }

 private:
  // Bounds the table's size. Larger boxes are listed anew each time.
  static constexpr size_t kMostTapsABin = 256;

  struct Kept {
    std::vector<Entry> taps;
    std::vector<size_t> starts;
  };

  CVOPS_NOINLINE void list_bin(int box, int row, int column, std::vector<Entry>& taps) const {
    Entry::list(boxes_.bin(box, row, column), boxes_.shape.width, taps);
  }

  bool list_box(int number, Kept& box) const {
    box.taps.clear();
    box.starts.assign(1, 0);
    for (int row = 0; row < boxes_.shape.rows; ++row) {
      for (int column = 0; column < boxes_.shape.columns; ++column) {
        list_bin(number, row, column, box.taps);
        if (box.taps.size() > kMostTapsABin * boxes_.shape.bins_a_box()) return false;
        box.starts.push_back(box.taps.size());
      }
    }
    return true;
  }

  const Boxes& boxes_;
  std::vector<Kept> kept_;
};

}  // namespace cvops::cpu

// Pooling by a list of pixels and weights for each bin, worked out once for all slices. It is for
// what sheets do not cover: float64, position-sensitive pooling, and a map read in place.
#pragma once

#include "cpu/roi/pooling.h"

namespace cvops::cpu {

// Appends one bin's taps. Once they are many, one that names a recent pixel is merged with it, so
// that a fine grid of samples takes memory as its pixels do.
template <typename Entry>
class Listing {
 public:
  explicit Listing(std::vector<Entry>& taps) : taps_(taps), many_(taps.size() + kMany) {}

  CVOPS_INLINE void add(const Entry& tap) {
    taps_.size() < many_ ? taps_.push_back(tap) : merge(tap);
  }

 private:
  static constexpr size_t kMany = 2048;

  CVOPS_NOINLINE void merge(const Entry& tap) {
    if (recent_.empty()) recent_.assign(256, many_ - 1);
    size_t& place = recent_[uint32_t(tap.pixel) * 0x9e3779b1u >> 24];
    if (taps_[place].pixel == tap.pixel) return taps_[place] += tap;
    place = taps_.size();
    taps_.push_back(tap);
  }

  std::vector<Entry>& taps_;
  const size_t many_;
  std::vector<size_t> recent_;  // by a hash of the pixel
};

// A pixel's weight in a bin's result.
template <typename A>
struct Tap {
  using Number = A;
  template <typename Boxes>
  static constexpr bool kServes = Boxes::Bin::kAverages;

  int pixel;
  A weight;

  void operator+=(const Tap& other) { weight += other.weight; }

  template <typename Bin>
  CVOPS_NOINLINE static void list(const Bin& bin, int width, std::vector<Tap>& all) {
    Listing<Tap> taps(all);
    bin.for_each_patch([&](const roi::Pair<A>& y, const roi::Pair<A>& x) {
      // Where a pair is one pixel twice, the second has no weight.
      const auto add_row = [&](int row, A weight) {
        taps.add({row * width + x.low, weight * x.low_weight});
        if (x.high > x.low) taps.add({row * width + x.high, weight * x.high_weight});
      };
      add_row(y.low, y.low_weight * bin.scale);
      if (y.high > y.low) add_row(y.high, y.high_weight * bin.scale);
    });
  }
};

// A pixel's weights in the derivatives of a bin's result by its offsets.
template <typename A>
struct SlopeTap {
  using Number = A;
  template <typename Boxes>
  static constexpr bool kServes = Boxes::kMovable;

  int pixel;
  A by_x, by_y;

  void operator+=(const SlopeTap& other) { by_x += other.by_x, by_y += other.by_y; }

  template <typename Bin>
  CVOPS_NOINLINE static void list(const Bin& bin, int width, std::vector<SlopeTap>& all) {
    Listing<SlopeTap> taps(all);
    const A x_gain = bin.scale * bin.x_gain, y_gain = bin.scale * bin.y_gain;
    bin.for_each_sample([&](const auto& y, const auto& x, const auto& dy, const auto& dx) {
      const auto add_row = [&](int row, A weight, A slope) {
        taps.add({row * width + x.low, weight * dx.low_weight, slope * x.low_weight});
        taps.add({row * width + x.high, weight * dx.high_weight, slope * x.high_weight});
      };
      add_row(y.low, y.low_weight * x_gain, dy.low_weight * y_gain);
      add_row(y.high, y.high_weight * x_gain, dy.high_weight * y_gain);
    });
  }
};

// Appends the taps of one bin of any averaging kind.
template <typename Entry>
CVOPS_NOINLINE void list_taps(const roi::Problem& problem, int box, int row, int column,
                              std::vector<Entry>& taps) {
  roi::with_boxes<typename Entry::Number>(problem, [&](const auto& boxes) {
    using Boxes = std::decay_t<decltype(boxes)>;
    if constexpr (Entry::template kServes<Boxes>) {
      Entry::list(boxes.bin(box, row, column), problem.shape.width, taps);
    }
  });
}

template <typename Entry>
class TapTable {
 public:
  struct List {
    const Entry *begin, *end;
  };

  // `uses` is how often each bin will be asked for.
  TapTable(const Context& context, const roi::Problem& problem, int uses)
      : problem_(problem), kept_(uses < 2 ? 0 : problem.shape.boxes) {
    const int64_t work = problem.shape.bins() * kWorkOfABin;
    in_parallel(context, kept_.size(), 1, work, [&](WorkQueue& queue) {
      Kept box;
      queue.take([&](int64_t number, int64_t, int64_t) {
        if (list_box(number, box)) kept_[number] = box;
      });
    });
  }

  // visit(place in the run, its List)
  template <typename Visit>
  CVOPS_INLINE void for_each_bin(const Run& run, const Visit& visit) const {
    const Kept* box = kept_.empty() || kept_[run.box].starts.empty() ? nullptr : &kept_[run.box];
    std::vector<Entry> fresh;
    run.for_each_bin(problem_.shape, [&](int i, int row, int column) CVOPS_INLINE_LAMBDA {
      List list;
      if (box) {
        const size_t* start = &box->starts[run.first + i];
        list = {box->taps.data() + start[0], box->taps.data() + start[1]};
      } else {
        fresh.clear();
        list_taps(problem_, run.box, row, column, fresh);
        list = {fresh.data(), fresh.data() + fresh.size()};
      }
      visit(i, list);
    });
  }

 private:
  // Bounds the table's size. Larger boxes are listed anew each time.
  static constexpr size_t kMaxTapsABin = 256;

  struct Kept {
    std::vector<Entry> taps;
    std::vector<size_t> starts;
  };

  bool list_box(int number, Kept& box) const {
    const roi::Shape& shape = problem_.shape;
    box.taps.clear();
    box.starts.assign(1, 0);
    for (int row = 0; row < shape.rows; ++row) {
      for (int column = 0; column < shape.columns; ++column) {
        list_taps(problem_, number, row, column, box.taps);
        if (box.taps.size() > kMaxTapsABin * shape.bins_a_box()) return false;
        box.starts.push_back(box.taps.size());
      }
    }
    return true;
  }

  const roi::Problem& problem_;
  std::vector<Kept> kept_;
};

// How often each bin will be pooled or spread, and how often its slopes will be summed.
struct Uses {
  int of_taps, of_slopes;
};

template <typename A>
class ByTaps : public Pooling<A> {
 public:
  ByTaps(const Context& context, const roi::Problem& problem, Uses uses)
      : taps_(context, problem, uses.of_taps), slopes_(context, problem, uses.of_slopes) {}

  void pool(const Run& run, const A* slab, A* results) const override {
    taps_.for_each_bin(run, [&](int i, auto taps) {
      weighted_sum(taps, Pixels<Line<A>>{slab, kDepth}).write_to(results + i * kDepth);
    });
  }

  void pool_in_place(const Run& run, const Stored& stored, A* results) const override {
    const Stored plane = stored;  // in registers, where no store can change it
    with_stored_type<A>(plane.dtype, [&](auto type) {
      taps_.for_each_bin(run, [&](int i, auto taps) {
        for_each_line<decltype(type)>(
            plane, 0, results + i * plane.channels,
            [&](const auto& pixels) { return weighted_sum(taps, pixels); });
      });
    });
  }

  void spread(const Run& run, const A*, const A* grads, int, A* sums) const override {
    taps_.for_each_bin(run, [&](int i, auto taps) {
      const auto grad = Line<A>::from(grads + i * kDepth);
      for (const Tap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        A* pixel = sums + int64_t(tap->pixel) * kDepth;
        auto sum = Line<A>::from(pixel);
        sum.add(grad, tap->weight);
        sum.write_to(pixel);
      }
    });
  }

  void sum_slopes(const Run& run, const A* slab, const A* grads, A* terms) const override {
    const Pixels<Line<A>> pixels{slab, kDepth};
    slopes_.for_each_bin(run, [&](int i, auto taps) {
      Line<A> by_x{}, by_y{};
      for (const SlopeTap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        const Line<A> line = pixels[tap->pixel];
        by_x.add(line, tap->by_x), by_y.add(line, tap->by_y);
      }
      const auto grad = Line<A>::from(grads + i * kDepth);
      const Vector<A> products[4] = {by_x.times(grad), by_y.times(grad)};
      A totals[4] = {};
      add_lane_sums<A>(products, totals);
      terms[2 * i] = totals[0], terms[2 * i + 1] = totals[1];
    });
  }

 private:
  static constexpr int kDepth = Line<A>::kChannels;

  template <typename Source>
  CVOPS_INLINE static Line<A> weighted_sum(typename TapTable<Tap<A>>::List taps,
                                           const Source& pixels) {
    Line<A> even{}, odd{};
    const Tap<A>* tap = taps.begin;
    for (; tap + 1 < taps.end; tap += 2) {
      even.add(pixels[tap[0].pixel], tap[0].weight);
      odd.add(pixels[tap[1].pixel], tap[1].weight);
    }
    if (tap < taps.end) even.add(pixels[tap->pixel], tap->weight);
    return even + odd;
  }

  const TapTable<Tap<A>> taps_;
  const TapTable<SlopeTap<A>> slopes_;
};

}  // namespace cvops::cpu

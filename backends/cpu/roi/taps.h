// The general pooling strategy for bins that average. It lists each bin's taps, the pixels that it
// reads and their weights, and then takes their weighted sum with one channel in each SIMD lane.
// The lists are cached when several channel slices will use them.
//
// It serves what vectorized_average.h does not: float64, position-sensitive pooling, and a
// channels-last map that is read in place.
#pragma once

#include "cpu/roi/pooling.h"

namespace cvops::cpu {

// Appends one bin's taps to a list. After the first kUnmergedTaps, a tap on a recently listed pixel
// is merged into that entry, so that memory follows a bin's pixels and not its samples.
template <typename Entry>
class TapListBuilder {
 public:
  explicit TapListBuilder(std::vector<Entry>& taps)
      : taps_(taps), merge_from_(taps.size() + kUnmergedTaps) {}

  CVOPS_INLINE void add(const Entry& tap) {
    taps_.size() < merge_from_ ? taps_.push_back(tap) : merge(tap);
  }

 private:
  static constexpr size_t kUnmergedTaps = 2048;

  CVOPS_NOINLINE void merge(const Entry& tap) {
    if (recent_.empty()) recent_.assign(256, merge_from_ - 1);
    size_t& index = recent_[uint32_t(tap.pixel) * 0x9e3779b1u >> 24];
    if (taps_[index].pixel == tap.pixel) return taps_[index] += tap;
    index = taps_.size();
    taps_.push_back(tap);
  }

  std::vector<Entry>& taps_;
  const size_t merge_from_;
  // A hash table from a pixel to the index of its latest tap.
  std::vector<size_t> recent_;
};

// A pixel and its weight in a bin's result.
template <typename A>
struct Tap {
  using Number = A;
  template <typename Boxes>
  static constexpr bool kAppliesTo = Boxes::Bin::kAverages;

  int pixel;
  A weight;

  void operator+=(const Tap& other) { weight += other.weight; }

  template <typename Bin>
  CVOPS_NOINLINE static void list(const Bin& bin, int width, std::vector<Tap>& all) {
    TapListBuilder<Tap> taps(all);
    bin.for_each_patch([&](const roi::PixelPair<A>& y, const roi::PixelPair<A>& x) {
      // At the map's edge a pair holds the same pixel twice, and its second weight is zero.
      const auto add_row = [&](int row, A weight) {
        taps.add({row * width + x.low, weight * x.low_weight});
        if (x.high > x.low) taps.add({row * width + x.high, weight * x.high_weight});
      };
      add_row(y.low, y.low_weight * bin.scale);
      if (y.high > y.low) add_row(y.high, y.high_weight * bin.scale);
    });
  }
};

// A pixel and its weights in the derivatives of a bin's result with respect to the x and y offsets.
template <typename A>
struct DerivativeTap {
  using Number = A;
  template <typename Boxes>
  static constexpr bool kAppliesTo = Boxes::kHasOffsets;

  int pixel;
  A by_x, by_y;

  void operator+=(const DerivativeTap& other) { by_x += other.by_x, by_y += other.by_y; }

  template <typename Bin>
  CVOPS_NOINLINE static void list(const Bin& bin, int width, std::vector<DerivativeTap>& all) {
    TapListBuilder<DerivativeTap> taps(all);
    const A x_gain = bin.scale * bin.x_gain, y_gain = bin.scale * bin.y_gain;
    bin.for_each_sample([&](const auto& y, const auto& x, const auto& dy, const auto& dx) {
      const auto add_row = [&](int row, A weight, A derivative) {
        taps.add({row * width + x.low, weight * dx.low_weight, derivative * x.low_weight});
        taps.add({row * width + x.high, weight * dx.high_weight, derivative * x.high_weight});
      };
      add_row(y.low, y.low_weight * x_gain, dy.low_weight * y_gain);
      add_row(y.high, y.high_weight * x_gain, dy.high_weight * y_gain);
    });
  }
};

// Appends the taps of one bin, for any op that averages.
template <typename Entry>
CVOPS_NOINLINE void list_taps(const roi::Problem& problem, int box, int row, int column,
                              std::vector<Entry>& taps) {
  roi::with_boxes<typename Entry::Number>(problem, [&](const auto& boxes) {
    using Boxes = std::decay_t<decltype(boxes)>;
    if constexpr (Entry::template kAppliesTo<Boxes>) {
      Entry::list(boxes.bin(box, row, column), problem.shape.width, taps);
    }
  });
}

// Supplies each bin's taps, from a cache if they are needed more than once.
template <typename Entry>
class TapTable {
 public:
  struct List {
    const Entry *begin, *end;
  };

  // `uses` is how many times each bin's taps will be requested.
  TapTable(const Context& context, const roi::Problem& problem, int uses)
      : problem_(problem), cache_(uses < 2 ? 0 : problem.shape.boxes) {
    const int64_t work = problem.shape.bins() * kWorkPerBin;
    parallel_region(context, cache_.size(), 1, work, [&](WorkQueue& queue) {
      CachedBox box;
      queue.for_each_range([&](int64_t number, int64_t, int64_t) {
        if (list_box(number, box)) cache_[number] = box;
      });
    });
  }

  // Calls visit(index in the range, the bin's List) for each bin.
  template <typename Visit>
  CVOPS_INLINE void for_each_bin(const BinRange& range, const Visit& visit) const {
    const CachedBox* box =
        cache_.empty() || cache_[range.box].starts.empty() ? nullptr : &cache_[range.box];
    std::vector<Entry> fresh;
    range.for_each_bin(problem_.shape, [&](int i, int row, int column) CVOPS_INLINE_LAMBDA {
      List list;
      if (box) {
        const size_t* start = &box->starts[range.first + i];
        list = {box->taps.data() + start[0], box->taps.data() + start[1]};
      } else {
        fresh.clear();
        list_taps(problem_, range.box, row, column, fresh);
        list = {fresh.data(), fresh.data() + fresh.size()};
      }
      visit(i, list);
    });
  }

 private:
  // This bounds the cache. A box with more taps per bin, on average, is listed again on each use.
  static constexpr size_t kMaxTapsPerBin = 256;

  struct CachedBox {
    std::vector<Entry> taps;
    std::vector<size_t> starts;
  };

  bool list_box(int number, CachedBox& box) const {
    const roi::Shape& shape = problem_.shape;
    box.taps.clear();
    box.starts.assign(1, 0);
    for (int row = 0; row < shape.rows; ++row) {
      for (int column = 0; column < shape.columns; ++column) {
        list_taps(problem_, number, row, column, box.taps);
        if (box.taps.size() > kMaxTapsPerBin * shape.bins_per_box()) return false;
        box.starts.push_back(box.taps.size());
      }
    }
    return true;
  }

  const roi::Problem& problem_;
  std::vector<CachedBox> cache_;
};

// How many times each bin's Taps, and its DerivativeTaps, will be requested.
struct UseCounts {
  int taps, derivatives;
};

template <typename A>
class TapListPooling : public Pooling<A> {
 public:
  TapListPooling(const Context& context, const roi::Problem& problem, UseCounts uses)
      : taps_(context, problem, uses.taps), derivatives_(context, problem, uses.derivatives) {}

  void pool(const BinRange& range, const A* packed, A* results) const override {
    taps_.for_each_bin(range, [&](int i, auto taps) {
      weighted_sum(taps, Pixels<ChannelVector<A>>{packed, kSliceChannels})
          .write_to(results + i * kSliceChannels);
    });
  }

  void pool_in_place(const BinRange& range, const StridedChannels& stored,
                     A* results) const override {
    // A local copy can stay in registers, since no store can alias it.
    const StridedChannels plane = stored;
    dispatch_stored_type<A>(plane.dtype, [&](auto type) {
      taps_.for_each_bin(range, [&](int i, auto taps) {
        for_each_vector<decltype(type)>(
            plane, 0, results + i * plane.channels,
            [&](const auto& pixels) { return weighted_sum(taps, pixels); });
      });
    });
  }

  void backward_input(const BinRange& range, const A*, const A* grads, int,
                      A* sums) const override {
    taps_.for_each_bin(range, [&](int i, auto taps) {
      const auto grad = ChannelVector<A>::from(grads + i * kSliceChannels);
      for (const Tap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        A* pixel = sums + int64_t(tap->pixel) * kSliceChannels;
        auto sum = ChannelVector<A>::from(pixel);
        sum.add(grad, tap->weight);
        sum.write_to(pixel);
      }
    });
  }

  void backward_offset(const BinRange& range, const A* packed, const A* grads,
                       A* terms) const override {
    const Pixels<ChannelVector<A>> pixels{packed, kSliceChannels};
    derivatives_.for_each_bin(range, [&](int i, auto taps) {
      ChannelVector<A> by_x{}, by_y{};
      for (const DerivativeTap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        const ChannelVector<A> block = pixels[tap->pixel];
        by_x.add(block, tap->by_x), by_y.add(block, tap->by_y);
      }
      const auto grad = ChannelVector<A>::from(grads + i * kSliceChannels);
      const Vector<A> products[4] = {by_x.partial_dot(grad), by_y.partial_dot(grad)};
      A totals[4] = {};
      add_lane_sums<A>(products, totals);
      terms[2 * i] = totals[0], terms[2 * i + 1] = totals[1];
    });
  }

 private:
  static constexpr int kSliceChannels = ChannelVector<A>::kChannels;

  template <typename Source>
  CVOPS_INLINE static ChannelVector<A> weighted_sum(typename TapTable<Tap<A>>::List taps,
                                                    const Source& pixels) {
    ChannelVector<A> even{}, odd{};
    const Tap<A>* tap = taps.begin;
    for (; tap + 1 < taps.end; tap += 2) {
      even.add(pixels[tap[0].pixel], tap[0].weight);
      odd.add(pixels[tap[1].pixel], tap[1].weight);
    }
    if (tap < taps.end) even.add(pixels[tap->pixel], tap->weight);
    return even + odd;
  }

  const TapTable<Tap<A>> taps_;
  const TapTable<DerivativeTap<A>> derivatives_;
};

}  // namespace cvops::cpu

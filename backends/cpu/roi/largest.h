// Pooling for bins that take a maximum.
#pragma once

#include "cpu/roi/pooling.h"

namespace cvops::cpu {

// For each channel of a Line, the largest candidate and its number. Of equals, the first; and
// a NaN is larger than any number.
template <typename Channels>
class Largest {
 public:
  using A = typename Channels::Element;

  template <typename Bin, typename Read>
  CVOPS_INLINE static Largest of(const Bin& bin, const Read& read) {
    Largest found;
    for (auto& part : found.numbers_) part = Numbers{} + roi::kNoWinner;
    bin.offer_backwards(read, [&](const Channels& line, int number) { found.offer(line, number); });
    return found;
  }

  // Without their numbers. An empty bin gives zeros.
  template <typename Bin, typename Read>
  CVOPS_INLINE static Channels values_of(const Bin& bin, const Read& read) {
    Channels best = Channels::filled(bin.samples() ? -INFINITY : 0);
    bin.offer_backwards(read, [&](const Channels& line, int) {
      for (int i = 0; i < Channels::kVectors; ++i) best.of[i] = max_or_nan(line.of[i], best.of[i]);
    });
    return best;
  }

  // Adds each channel's gradient to its winner's pixels in `sums`, which has a line for each.
  template <typename Bin>
  CVOPS_INLINE void send(const Bin& bin, const A* grad, int channels, A* sums) const {
    std::conditional_t<sizeof(A) == 4, int32_t, int64_t> winners[Channels::kChannels];
    std::memcpy(winners, numbers_, sizeof(winners));
    for (int c = 0; c < channels; ++c) {
      if (winners[c] == roi::kNoWinner) continue;
      bin.for_each_tap_of(winners[c], [&](int pixel, A weight) {
        sums[int64_t(pixel) * Channels::kChannels + c] += weight * grad[c];
      });
    }
  }

 private:
  using Part = typename Channels::Part;
  using Numbers = decltype(Part{} < Part{});

  CVOPS_INLINE void offer(const Channels& line, int number) {
    for (int i = 0; i < Channels::kVectors; ++i) {
      numbers_[i] = line.of[i] >= best_.of[i] ? Numbers{} + number : numbers_[i];
      numbers_[i] = line.of[i] != line.of[i] ? Numbers{} + number : numbers_[i];
      best_.of[i] = max_or_nan(line.of[i], best_.of[i]);
    }
  }

  Channels best_ = Channels::filled(-INFINITY);
  Numbers numbers_[Channels::kVectors];
};

template <typename Boxes, typename Channels, typename A = typename Channels::Element>
class ByWinners : public Pooling<A> {
 public:
  explicit ByWinners(const Boxes& boxes) : boxes_(boxes) {}

  void pool(const Run& run, const A* slab, A* __restrict results) const override {
    const Boxes boxes = boxes_;  // in registers, where no store can change it
    const Pixels<Channels> pixels{slab, kDepth, boxes.shape.width};
    run.for_each_bin(boxes.shape, [&](int i, int row, int column) {
      const auto bin = boxes.bin(run.box, row, column);
      Largest<Channels>::values_of(bin, pixels).write_to(results + i * kDepth);
    });
  }

  void pool_in_place(const Run& run, const Stored& plane, A* results) const override {
    if constexpr (kDepth == Line<float>::kChannels) {
      run.for_each_bin(boxes_.shape, [&](int i, int row, int column) {
        const auto bin = boxes_.bin(run.box, row, column);
        with_stored_type<A>(plane.dtype, [&](auto type) {
          pool_bin<decltype(type)>(bin, plane, results + i * plane.channels);
        });
      });
    }
  }

  // The winners are found again, which costs about as much as to store and load them.
  void spread(const Run& run, const A* slab, const A* grads, int channels,
              A* __restrict sums) const override {
    const Boxes boxes = boxes_;
    const Pixels<Channels> pixels{slab, kDepth, boxes.shape.width};
    run.for_each_bin(boxes.shape, [&](int i, int row, int column) {
      const auto bin = boxes.bin(run.box, row, column);
      Largest<Channels>::of(bin, pixels).send(bin, grads + i * kDepth, channels, sums);
    });
  }

 private:
  static constexpr int kDepth = Channels::kChannels;

  template <typename T>
  CVOPS_NOINLINE void pool_bin(const typename Boxes::Bin& bin, const Stored plane,
                               A* results) const {
    for_each_line<T>(plane, boxes_.shape.width, results,
                     [&](const auto& pixels) { return Largest<Channels>::values_of(bin, pixels); });
  }

  const Boxes boxes_;
};

}  // namespace cvops::cpu

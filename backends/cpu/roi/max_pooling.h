// The pooling strategy for bins that take a maximum. It handles one bin at a time, with one channel
// in each SIMD lane.
#pragma once

#include "cpu/roi/pooling.h"

namespace cvops::cpu {

// The maximum and argmax of each channel of a ChannelVector. The first of equal candidates wins,
// and NaN counts as larger than any number.
template <typename Channels>
class RunningMax {
 public:
  using A = typename Channels::Element;

  template <typename Bin, typename Read>
  CVOPS_INLINE static RunningMax of(const Bin& bin, const Read& read) {
    RunningMax found;
    for (auto& each : found.indices_) each = IndexRegister{} + roi::kNoArgmax;
    bin.for_each_candidate_reversed(
        read, [&](const Channels& block, int index) { found.consider(block, index); });
    return found;
  }

  // Returns the maxima alone, which is all that the forward pass needs. An empty bin gives zeros.
  template <typename Bin, typename Read>
  CVOPS_INLINE static Channels values_of(const Bin& bin, const Read& read) {
    Channels best = Channels::filled(bin.samples() ? -INFINITY : 0);
    bin.for_each_candidate_reversed(read, [&](const Channels& block, int) {
      for (int i = 0; i < Channels::kVectors; ++i) best.of[i] = max_or_nan(block.of[i], best.of[i]);
    });
    return best;
  }

  // Adds each channel's gradient to the pixels of its argmax. `sums` has one vector per pixel.
  template <typename Bin>
  CVOPS_INLINE void scatter(const Bin& bin, const A* grad, int channels, A* sums) const {
    std::conditional_t<sizeof(A) == 4, int32_t, int64_t> argmaxes[Channels::kChannels];
    std::memcpy(argmaxes, indices_, sizeof(argmaxes));
    for (int c = 0; c < channels; ++c) {
      if (argmaxes[c] == roi::kNoArgmax) continue;
      bin.for_each_tap_of(argmaxes[c], [&](int pixel, A weight) {
        sums[int64_t(pixel) * Channels::kChannels + c] += weight * grad[c];
      });
    }
  }

 private:
  using Register = typename Channels::Register;
  using IndexRegister = decltype(Register{} < Register{});

  CVOPS_INLINE void consider(const Channels& block, int index) {
    for (int i = 0; i < Channels::kVectors; ++i) {
      indices_[i] = block.of[i] >= best_.of[i] ? IndexRegister{} + index : indices_[i];
      indices_[i] = block.of[i] != block.of[i] ? IndexRegister{} + index : indices_[i];
      best_.of[i] = max_or_nan(block.of[i], best_.of[i]);
    }
  }

  Channels best_ = Channels::filled(-INFINITY);
  IndexRegister indices_[Channels::kVectors];
};

template <typename Boxes, typename Channels, typename A = typename Channels::Element>
class MaxPooling : public Pooling<A> {
 public:
  explicit MaxPooling(const Boxes& boxes) : boxes_(boxes) {}

  void pool(const BinRange& range, const A* packed, A* __restrict results) const override {
    // A local copy can stay in registers, since no store can alias it.
    const Boxes boxes = boxes_;
    const Pixels<Channels> pixels{packed, kSliceChannels, boxes.shape.width};
    range.for_each_bin(boxes.shape, [&](int i, int row, int column) {
      const auto bin = boxes.bin(range.box, row, column);
      RunningMax<Channels>::values_of(bin, pixels).write_to(results + i * kSliceChannels);
    });
  }

  void pool_in_place(const BinRange& range, const StridedChannels& plane,
                     A* results) const override {
    if constexpr (kSliceChannels == ChannelVector<float>::kChannels) {
      range.for_each_bin(boxes_.shape, [&](int i, int row, int column) {
        const auto bin = boxes_.bin(range.box, row, column);
        dispatch_stored_type<A>(plane.dtype, [&](auto type) {
          pool_bin<decltype(type)>(bin, plane, results + i * plane.channels);
        });
      });
    }
  }

  // The argmax is computed again, which costs about as much as storing and loading it would.
  void backward_input(const BinRange& range, const A* packed, const A* grads, int channels,
                      A* __restrict sums) const override {
    const Boxes boxes = boxes_;
    const Pixels<Channels> pixels{packed, kSliceChannels, boxes.shape.width};
    range.for_each_bin(boxes.shape, [&](int i, int row, int column) {
      const auto bin = boxes.bin(range.box, row, column);
      RunningMax<Channels>::of(bin, pixels)
          .scatter(bin, grads + i * kSliceChannels, channels, sums);
    });
  }

 private:
  static constexpr int kSliceChannels = Channels::kChannels;

  template <typename T>
  CVOPS_NOINLINE void pool_bin(const typename Boxes::Bin& bin, const StridedChannels plane,
                               A* results) const {
    for_each_vector<T>(plane, boxes_.shape.width, results, [&](const auto& pixels) {
      return RunningMax<Channels>::values_of(bin, pixels);
    });
  }

  const Boxes boxes_;
};

}  // namespace cvops::cpu

// The winners of an RoI bin that takes a maximum.
#pragma once

#include "common/roi_bins.h"
#include "cpu/line.h"

namespace cvops::cpu {

// For each channel of a Line, the largest candidate and its number. Of equals, the first.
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

  CVOPS_INLINE Channels or_zeros() const {
    Channels result;
    for (int i = 0; i < Channels::kVectors; ++i) {
      result.of[i] = numbers_[i] == roi::kNoWinner ? Part{} : best_.of[i];
    }
    return result;
  }

  // Adds each channel's gradient to its winner's pixels in `sums`, which has a line for each.
  template <typename Bin>
  CVOPS_INLINE void send(const Bin& bin, const Channels& grad, int channels, A* sums) const {
    std::conditional_t<sizeof(A) == 4, int32_t, int64_t> winners[Channels::kChannels];
    std::memcpy(winners, numbers_, sizeof(winners));
    for (int c = 0; c < channels; ++c) {
      if (winners[c] == roi::kNoWinner) continue;
      bin.for_each_tap_of(winners[c], [&](int pixel, A weight) {
        sums[int64_t(pixel) * Channels::kChannels + c] +=
            weight * reinterpret_cast<const A*>(&grad)[c];
      });
    }
  }

 private:
  using Part = typename Channels::Part;
  using Numbers = decltype(Part{} < Part{});

  CVOPS_INLINE void offer(const Channels& line, int number) {
    for (int i = 0; i < Channels::kVectors; ++i) {
      numbers_[i] = line.of[i] >= best_.of[i] ? Numbers{} + number : numbers_[i];
      best_.of[i] = line.of[i] > best_.of[i] ? line.of[i] : best_.of[i];
    }
  }

  Channels best_ = Channels::filled(-INFINITY);
  Numbers numbers_[Channels::kVectors];
};

}  // namespace cvops::cpu

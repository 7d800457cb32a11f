// The samples of one RoI bin along y or x, and the pixels that they touch.
// Coordinates are rounded step by step as in python/roi/_roi.py, so that all backends keep the
// same samples.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops::roi {

// Two pixels of an axis and their weights. A pair of each axis makes a patch of 2 x 2 pixels.
template <typename A>
struct PixelPair {
  int low, high;
  A low_weight, high_weight;
};

template <typename A>
CVOPS_INLINE A clamp_to_map(A position, int size) {
  return min_of(max_of(position, A(0)), A(size - 1));
}

template <typename A>
CVOPS_INLINE PixelPair<A> bilinear_pair(A position, int size) {
  const A clamped = clamp_to_map(position, size);
  const int low = static_cast<int>(clamped);
  const A fraction = clamped - A(low);
  return {low, min_of(low + 1, size - 1), 1 - fraction, fraction};
}

// The derivatives of those weights: zero where clamped, and the higher cell's at an integer.
template <typename A>
CVOPS_INLINE PixelPair<A> bilinear_pair_derivative(A position, int size) {
  const PixelPair<A> pair = bilinear_pair(position, size);
  const A derivative = zero_unless((position >= 0) & (position < A(size - 1)), A(1));
  return {pair.low, pair.high, -derivative, derivative};
}

// Evenly spaced samples, of which those from `begin` up to `end` are in use.
template <typename A>
struct Samples {
  A origin = 0, step = 0, phase = 0;
  int begin = 0, end = 0;

  CVOPS_INLINE int count() const { return end - begin; }
  CVOPS_INLINE A from_origin(int sample) const { return rounded_product(A(sample) + phase, step); }
  CVOPS_INLINE A position(int sample) const { return origin + from_origin(sample); }

  // Those from low to high, by bisection, so that work depends on the map and not on the box.
  CVOPS_INLINE Samples within(A low, A high) const {
    const A first = position(begin), last = position(end - 1);
    if (first >= low && first <= high && last >= low && last <= high) return *this;
    // Mirrored if need be, so that positions rise. NaN is before everything.
    const A sign = step < 0 ? -1 : 1, entry = step < 0 ? -high : low, exit = step < 0 ? -low : high;
    Samples kept = *this;
    for (int after = end; kept.begin < after;) {
      const int middle = kept.begin + (after - kept.begin) / 2;
      if (sign * position(middle) >= entry) {
        after = middle;
      } else {
        kept.begin = middle + 1;
      }
    }
    for (int before = kept.begin; before < kept.end;) {
      const int middle = before + (kept.end - before) / 2;
      if (sign * position(middle) > exit) {
        kept.end = middle;
      } else {
        before = middle + 1;
      }
    }
    return kept;
  }
};

// The samples that lie on a map of `size` pixels, or within `border` of it.
template <typename A>
class Axis {
 public:
  Axis() = default;
  CVOPS_INLINE Axis(const Samples<A>& all, int size, A border) : size_(size) {
    if (all.count() > 0 && size > 0) samples_ = all.within(-border, A(size - 1) + border);
    if (samples_.count() == 0) return;
    const A first = samples_.position(samples_.begin), last = samples_.position(samples_.end - 1);
    first_pixel_ = bilinear_pair(min_of(first, last), size).low;
    end_pixel_ = bilinear_pair(max_of(first, last), size).high + 1;
  }

  CVOPS_INLINE int size() const { return size_; }
  CVOPS_INLINE int first_pixel() const { return first_pixel_; }
  CVOPS_INLINE int end_pixel() const { return end_pixel_; }
  CVOPS_INLINE int skipped_at_start() const { return samples_.begin; }
  CVOPS_INLINE int count() const { return samples_.count(); }

  CVOPS_INLINE PixelPair<A> sample(int i) const { return bilinear_pair(position(i), size_); }
  CVOPS_INLINE PixelPair<A> sample_derivative(int i) const {
    return bilinear_pair_derivative(position(i), size_);
  }

  // The sum of all samples, as few pairs. Samples that share pixels are merged, which about halves
  // the pixels to read along each axis.
  CVOPS_INLINE int pairs() const {
    return merges() ? (end_pixel_ - first_pixel_ + 1) / 2 : count();
  }
  CVOPS_INLINE PixelPair<A> pair(int i) const {
    if (!merges()) return sample(i);
    const int low = first_pixel_ + 2 * i;
    A weights[2];
    compute_weights(low, weights);
    return {low, min_of(low + 1, end_pixel_ - 1), weights[0], weights[1]};
  }

  // The weights of N pixels in the sum of all samples.
  template <int N>
  CVOPS_INLINE void compute_weights(int first, A (&weights)[N]) const {
    const Samples<A> near = samples_near(first, N);
    for (int i = 0; i < N; ++i) weights[i] = 0;
    CVOPS_ROLLED
    for (int sample = near.begin; sample < near.end; ++sample) {
      const A from_first = clamp_to_map(near.position(sample), size_) - A(first);
      for (int i = 0; i < N; ++i) weights[i] += tent(from_first - A(i));
    }
  }

  // visit(pair) for the samples that touch some pixels, and perhaps for others.
  template <typename Visit>
  CVOPS_INLINE void for_each_sample_near(int first, int pixels, const Visit& visit) const {
    const Samples<A> near = samples_near(first, pixels);
    CVOPS_ROLLED
    for (int i = near.begin; i < near.end; ++i) visit(bilinear_pair(near.position(i), size_));
  }

 private:
  static constexpr int kMinSamplesToBisect = 12;

  CVOPS_INLINE Samples<A> samples_near(int first, int pixels) const {
    return count() > kMinSamplesToBisect ? samples_.within(A(first - 1), A(first + pixels))
                                         : samples_;
  }
  CVOPS_INLINE A position(int i) const { return samples_.position(samples_.begin + i); }
  // Samples more than two pixels apart leave gaps, which must not be read.
  CVOPS_INLINE bool merges() const {
    return std::fabs(samples_.step) <= 2 && end_pixel_ - first_pixel_ < 2 * count() - 1;
  }

  Samples<A> samples_;
  int size_ = 0, first_pixel_ = 0, end_pixel_ = 0;
};

}  // namespace cvops::roi

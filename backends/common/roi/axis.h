// The samples of one RoI bin along one axis, y or x, and their bilinear weights.
//
// Bilinear interpolation is separable, so an upright bin is described by one Axis for y and one for
// x. Coordinates are rounded at the same steps as in python/roi/_roi.py, so that all backends agree
// on which samples lie on the map. Throughout the RoI kernels, A is the working type: float, or
// double for float64 tensors.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops::roi {

// The two pixels that a sample interpolates between along one axis, and their weights. A pair along
// y and a pair along x make a patch: the four corners of a bilinear sample.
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

// The derivatives of bilinear_pair's weights with respect to the position. They are zero where the
// position is clamped. At an integer position they are those of the cell above it.
template <typename A>
CVOPS_INLINE PixelPair<A> bilinear_pair_derivative(A position, int size) {
  const PixelPair<A> pair = bilinear_pair(position, size);
  const A derivative = zero_unless((position >= 0) & (position < A(size - 1)), A(1));
  return {pair.low, pair.high, -derivative, derivative};
}

// Evenly spaced samples. Sample i lies at origin + (i + phase) * step, for begin <= i < end.
template <typename A>
struct Samples {
  A origin = 0, step = 0, phase = 0;
  int begin = 0, end = 0;

  CVOPS_INLINE int count() const { return end - begin; }
  CVOPS_INLINE A from_origin(int sample) const { return rounded_product(A(sample) + phase, step); }
  CVOPS_INLINE A position(int sample) const { return origin + from_origin(sample); }

  // Returns the samples that lie in [low, high]. It uses binary search, so that a huge box costs no
  // more than the part of it that lies on the map.
  CVOPS_INLINE Samples within(A low, A high) const {
    const A first = position(begin), last = position(end - 1);
    if (first >= low && first <= high && last >= low && last <= high) return *this;
    // A negative step is mirrored, so that positions increase. NaN counts as below the interval.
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

// The samples of a bin that lie on an axis of `size` pixels, or within `border` of its end pixels.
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

  // The sum of all samples can be read as pairs() pixel pairs, pair(0) onwards. Where samples share
  // pixels, their weights are merged, which about halves the reads along each axis.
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

  // Computes the weights that the N pixels from `first` onwards have in the sum of all samples.
  template <int N>
  CVOPS_INLINE void compute_weights(int first, A (&weights)[N]) const {
    const Samples<A> near = samples_near(first, N);
    for (int i = 0; i < N; ++i) weights[i] = 0;
    CVOPS_NO_UNROLL
    for (int sample = near.begin; sample < near.end; ++sample) {
      const A from_first = clamp_to_map(near.position(sample), size_) - A(first);
      for (int i = 0; i < N; ++i) weights[i] += linear_weight(from_first - A(i));
    }
  }

  // Calls visit(pair) for every sample that touches the `pixels` pixels from `first` onwards. It
  // may visit other samples too.
  template <typename Visit>
  CVOPS_INLINE void for_each_sample_near(int first, int pixels, const Visit& visit) const {
    const Samples<A> near = samples_near(first, pixels);
    CVOPS_NO_UNROLL
    for (int i = near.begin; i < near.end; ++i) visit(bilinear_pair(near.position(i), size_));
  }

 private:
  static constexpr int kMinSamplesToBisect = 12;

  CVOPS_INLINE Samples<A> samples_near(int first, int pixels) const {
    return count() > kMinSamplesToBisect ? samples_.within(A(first - 1), A(first + pixels))
                                         : samples_;
  }
  CVOPS_INLINE A position(int i) const { return samples_.position(samples_.begin + i); }
  // Merging reads every pixel from the first to the last. Samples more than two pixels apart skip
  // some pixels, which must not be read, since they might hold a NaN.
  CVOPS_INLINE bool merges() const {
    return std::fabs(samples_.step) <= 2 && end_pixel_ - first_pixel_ < 2 * count() - 1;
  }

  Samples<A> samples_;
  int size_ = 0, first_pixel_ = 0, end_pixel_ = 0;
};

}  // namespace cvops::roi

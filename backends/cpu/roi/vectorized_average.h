// The fast pooling strategy for bins that average, which vectorises the geometry as well.
//
// All bins of a box have the same grid of samples. So for each position in that grid, it first
// computes that sample's bilinear corners in all bins of a range, with one bin in each SIMD lane.
// It then accumulates them, with one channel in each lane. Computing a corner in this way is faster
// than reading it from a cached list.
#pragma once

#include "cpu/roi/taps.h"

namespace cvops::cpu {

// This strategy needs float32, and boxes whose bins all read one plane.
template <typename Boxes>
constexpr bool kVectorizesBins = std::is_same_v<Boxes, roi::UprightBoxes<float, true>> ||
                                 std::is_same_v<Boxes, roi::RotatedBoxes<float>>;

// The quantity to accumulate: a bin's result, or its derivative with respect to its x or y offset.
enum class Sum { result, by_x, by_y };

// The four bilinear corners of one sample in each bin of a range. The corners of a sample off the
// map point at the zero pixel that follows the last one of a PackedSlice.
template <typename Boxes>
class SampleCorners {
 public:
  static constexpr int kCorners = 4;
  alignas(kCacheLine) float weights[kCorners][BinRange::kMaxBins];
  alignas(kCacheLine) int pixels[kCorners][BinRange::kMaxBins];

  // The arguments are copies, which the stores cannot alias, so that the compiler can hoist the
  // box's divisions out of the loop.
  CVOPS_NOINLINE void set_origins(const Boxes boxes, const typename Boxes::BoxGeometry geometry,
                                  const BinRange range) {
    height_ = boxes.shape.height, width_ = boxes.shape.width, count_ = range.count;
    const int last_vector = (count_ - 1) / kLanes<float> * kLanes<float>;
    store(origins_y_ + last_vector, Floats{}), store(origins_x_ + last_vector, Floats{});
    range.for_each_bin(boxes.shape, [&](int i, int row, int column) {
      const roi::SampleGrid<float> grid = boxes.grid(geometry, row, column);
      origins_y_[i] = grid.y.origin, origins_x_[i] = grid.x.origin;
    });
  }

  // Computes the corners of the sample at this row and column of each bin's grid.
  template <Sum Of>
  CVOPS_NOINLINE void locate(const typename Boxes::BoxGeometry geometry,
                             const roi::SampleGrid<float> grid, int row, int column) {
    const int height = height_, width = width_, count = count_;
    const float down = grid.y.from_origin(row), across = grid.x.from_origin(column);
    float scale = grid.sample_weight();
    if constexpr (Of != Sum::result) scale *= Of == Sum::by_x ? geometry.x_gain : geometry.y_gain;
    for (int first = 0; first < count; first += kLanes<float>) {
      CVOPS_INDEPENDENT_ITERATIONS
      for (int i = first; i < first + kLanes<float>; ++i) {
        const auto at = geometry.to_map_point(origins_y_[i] + down, origins_x_[i] + across);
        const bool inside = (at.y >= -1) & (at.y <= height) & (at.x >= -1) & (at.x <= width);
        const auto y = pair<Of == Sum::by_y>(zero_unless(inside, at.y), height);
        const auto x = pair<Of == Sum::by_x>(zero_unless(inside, at.x), width);
        for (int c = 0; c < kCorners; ++c) {
          const int pixel = (c / 2 ? y.high : y.low) * width + (c % 2 ? x.high : x.low);
          const float y_weight =
              (c / 2 ? y.high_weight : y.low_weight) * zero_unless(inside, scale);
          pixels[c][i] = inside ? pixel : height * width;
          weights[c][i] = y_weight * (c % 2 ? x.high_weight : x.low_weight);
        }
      }
    }
  }

 private:
  template <bool Derivative>
  CVOPS_INLINE static roi::PixelPair<float> pair(float position, int size) {
    return Derivative ? roi::bilinear_pair_derivative(position, size)
                      : roi::bilinear_pair(position, size);
  }

  alignas(kCacheLine) float origins_y_[BinRange::kMaxBins], origins_x_[BinRange::kMaxBins];
  int height_, width_, count_;
};

template <typename Boxes, typename Channels>
class VectorizedAveragePooling : public Pooling<float> {
 public:
  explicit VectorizedAveragePooling(const roi::Problem& problem)
      : problem_(problem), boxes_(problem) {}

  void pool(const BinRange& range, const float* packed, float* results) const override {
    accumulate<Sum::result>(range, vectors(packed), reinterpret_cast<Channels*>(results));
  }

  void backward_input(const BinRange& range, const float*, const float* grads, int,
                      float* sums) const override {
    scatter_vectors(range, vectors(grads), reinterpret_cast<Channels*>(sums));
  }

  void backward_offset(const BinRange& range, const float* packed, const float* grads,
                       float* terms) const override {
    if constexpr (Boxes::kHasOffsets) {
      Channels derivatives[BinRange::kMaxBins];
      for (int axis = 0; axis < 2; ++axis) {
        axis == 0 ? accumulate<Sum::by_x>(range, vectors(packed), derivatives)
                  : accumulate<Sum::by_y>(range, vectors(packed), derivatives);
        for (int i = 0; i < range.count; ++i) {
          terms[2 * i + axis] = horizontal_sum(derivatives[i].partial_dot(vectors(grads)[i]));
        }
      }
    }
  }

 private:
  // Samples are summed in batches of this many, which limits the rounding error of a large bin.
  static constexpr int kBatch = 64;

  static const Channels* vectors(const float* values) {
    return reinterpret_cast<const Channels*>(values);
  }

  template <Sum Of>
  CVOPS_NOINLINE void accumulate(const BinRange range, const Channels* __restrict map,
                                 Channels* __restrict sums) const {
    Channels earlier[BinRange::kMaxBins];
    bool has_earlier = false;
    const auto add = [=](int i, int pixel, float weight) { sums[i].add(map[pixel], weight); };
    const auto end_batch = [&] {
      for (int i = 0; i < range.count; ++i)
        earlier[i] = has_earlier ? earlier[i] + sums[i] : sums[i];
      std::fill_n(sums, range.count, Channels{});
      has_earlier = true;
    };
    std::fill_n(sums, range.count, Channels{});
    for_each_tap<Of>(range, add, end_batch);
    for (int i = 0; has_earlier && i < range.count; ++i) sums[i] = sums[i] + earlier[i];
  }

  CVOPS_NOINLINE void scatter_vectors(const BinRange range, const Channels* __restrict grads,
                                      Channels* __restrict map) const {
    const auto add = [=](int i, int pixel, float weight) { map[pixel].add(grads[i], weight); };
    for_each_tap<Sum::result>(range, add, [] {});
  }

  // Calls visit(index in the range, pixel, weight) for every corner of every sample.
  template <Sum Of, typename Visit, typename EndBatch>
  CVOPS_INLINE void for_each_tap(const BinRange& range, const Visit& visit,
                                 const EndBatch& end_batch) const {
    const auto geometry = boxes_.geometry(range.box);
    if (!geometry.usable) return;
    const roi::SampleGrid<float> grid = boxes_.grid(geometry, 0, 0);
    if (has_too_many_samples(grid)) return for_each_listed_tap<Of>(range, visit);
    SampleCorners<Boxes> corners;
    corners.set_origins(boxes_, geometry, range);
    unsigned samples = 0;
    for (int row = 0; row < grid.y.count() && grid.x.count() > 0; ++row) {
      for (int column = 0; column < grid.x.count(); ++column) {
        corners.template locate<Of>(geometry, grid, row, column);
        for (int i = 0; i < range.count; ++i) {
          for (int c = 0; c < corners.kCorners; ++c)
            visit(i, corners.pixels[c][i], corners.weights[c][i]);
        }
        if (++samples % kBatch == 0) end_batch();
      }
    }
  }

  // If so, most samples lie off the map or share their pixels, and a bin's tap list is far shorter.
  bool has_too_many_samples(const roi::SampleGrid<float>& grid) const {
    const roi::Shape& shape = boxes_.shape;
    const int64_t pixels_per_bin = shape.height * shape.width / shape.bins_per_box();
    return int64_t(grid.y.count()) * grid.x.count() > 4 * pixels_per_bin + 16;
  }

  template <Sum Of, typename Visit>
  CVOPS_NOINLINE void for_each_listed_tap(const BinRange& range, const Visit visit) const {
    using Entry = std::conditional_t<Of == Sum::result, Tap<float>, DerivativeTap<float>>;
    std::vector<Entry> taps;
    range.for_each_bin(boxes_.shape, [&](int i, int row, int column) {
      taps.clear();
      list_taps(problem_, range.box, row, column, taps);
      for (const Entry& tap : taps) {
        if constexpr (Of == Sum::result) {
          visit(i, tap.pixel, tap.weight);
        } else {
          visit(i, tap.pixel, Of == Sum::by_x ? tap.by_x : tap.by_y);
        }
      }
    });
  }

  const roi::Problem& problem_;
  const Boxes boxes_;
};

}  // namespace cvops::cpu

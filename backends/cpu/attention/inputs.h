// One description of the inputs of deformable attention and of DCNv3/v4, so that the same CPU
// kernels serve both.
#pragma once

#include "common/attention/taps.h"

namespace cvops::cpu {

using attention::kCorners;
using attention::Level;
using attention::LevelTable;
using attention::PointStrides;
using attention::Taps;

// The index of a point's first element in the locations, and in the weights.
struct PointIndex {
  int64_t location, weight;
};

// In these methods, `head` counts through the whole batch: it is image * M + the head in the image.
struct Inputs {
  int64_t batch, pixels, heads, channels, queries, levels, points;
  Tensor value, locations, weights;
  PointStrides location_strides, weight_strides;
  LevelTable table;
  attention::References references{Tensor{}};
  const Taps* taps = nullptr;  // This is set for DCNv3/v4, where `locations` holds offsets.

  // For attention: value is (N, S, M, D), and locations is (N, Q, M, L, P, 2).
  Inputs(const Tensor& value, const Tensor& shapes, const Tensor& starts, const Tensor& locations,
         const Tensor& weights, const Tensor& references)
      : batch(value.sizes[0]),
        pixels(value.sizes[1]),
        heads(value.sizes[2]),
        channels(value.sizes[3]),
        queries(locations.sizes[1]),
        levels(locations.sizes[3]),
        points(locations.sizes[4]),
        value(value),
        locations(locations),
        weights(weights),
        location_strides{2 * heads * levels * points, 2 * levels * points},
        weight_strides{heads * levels * points, levels * points},
        table(shapes, starts),
        references(references) {}

  // For DCNv3 and DCNv4.
  Inputs(const Taps& taps, const Tensor& input, const Tensor& offset, const Tensor& mask)
      : batch(taps.batch),
        pixels(taps.level.area()),
        heads(taps.groups),
        channels(taps.channels),
        queries(int64_t(taps.output_height) * taps.output_width),
        levels(1),
        points(taps.count),
        value(input),
        locations(offset),
        weights(taps.masks(offset, mask)),
        location_strides(taps.offset_strides),
        weight_strides(taps.mask_strides),
        table({}, {}),
        taps(&taps) {}

  Level level(int index) const { return taps ? taps->level : table[index]; }
  int64_t row_stride() const { return heads * channels; }
  int64_t value_offset(int64_t head) const {
    return (head / heads * pixels * heads + head % heads) * channels;
  }
  int64_t query_row(int64_t head, int64_t query) const {
    return (head / heads * queries + query) * heads + head % heads;
  }
  PointIndex first_point(int64_t head, int64_t query, int64_t level) const {
    const auto by = [&](PointStrides strides) {
      return (head / heads * queries + query) * strides.query + head % heads * strides.head;
    };
    return {by(location_strides) + 2 * level * points, by(weight_strides) + level * points};
  }
  // Estimates the multiply-adds of a pass, for parallel_region.
  int64_t work() const {
    return batch * heads * (queries * levels * points * kCorners + pixels) * channels;
  }
};

}  // namespace cvops::cpu

// Rotated boxes and quadrilaterals of float32, with the interface of common/boxes/geometry.h. They
// work in float32 instructions, and turn to that header's float64 only for a pair that is in doubt.
#pragma once

#include "common/boxes/geometry.h"
#include "cuda/polygons/outlines.h"

namespace cvops::float32 {

struct RotatedBox {
  using A = float;
  using Compared = float;
  static constexpr int kColumns = 5;
  boxes::Bounds<float> bounds;  // with a margin for rounding, so that it always contains the box
  Rectangle shape;

  RotatedBox() = default;

  CVOPS_INLINE RotatedBox(const float* row, int clockwise)
      : bounds{}, shape({row[0], row[1]}, row[2], row[3], clockwise ? row[4] : -row[4]) {
    if (!boxes::is_valid<5>(row) || !(row[2] * row[3] > 0)) return;
    // The axis of a box that is not ordinary is unknown.
    const float cos = shape.is_ordinary() ? std::fabs(shape.axis.x.high) : 1,
                sin = shape.is_ordinary() ? std::fabs(shape.axis.y.high) : 1;
    const float width = std::fabs(row[2]), height = std::fabs(row[3]);
    const auto extent = [&](float centre, float size) {
      return size / 2 + (std::fabs(centre) + 2 * (width + height)) * 0x1p-22f;
    };
    const float x = extent(row[0], width * cos + height * sin),
                y = extent(row[1], width * sin + height * cos);
    bounds = {row[0] - x, row[1] - y, row[0] + x, row[1] + y, width * height};
  }

  CVOPS_INLINE static float offset_of(int) { return 0; }

  CVOPS_INLINE boxes::Rotated<float> in_float64() const {
    const float row[] = {shape.centre.x, shape.centre.y, shape.width, shape.height, shape.angle};
    return {row, true};
  }

  CVOPS_INLINE float overlap(const RotatedBox& other, float, bool of_union, float) const;

  CVOPS_INLINE Interval<float> iou_range(const RotatedBox& other) const {
    return float32::iou_range(shape, other.shape);
  }
};

struct QuadriBox {
  using A = float;
  using Compared = float;
  static constexpr int kColumns = 8;
  boxes::Bounds<float> bounds;
  Corner corners[4];

  QuadriBox() = default;

  CVOPS_INLINE QuadriBox(const float* row, int) : bounds{row[0], row[1], row[0], row[1], 0} {
    for (int i = 0; i < 4; ++i) {
      const Corner p = corners[i] = {row[2 * i], row[2 * i + 1]};
      bounds = {min_of(bounds.x1, p.x), min_of(bounds.y1, p.y), max_of(bounds.x2, p.x),
                max_of(bounds.y2, p.y), 0};
    }
    const AreaSum area = area_of(corners);
    bounds.area = area.magnitude().high;
    if (!(area.is_accurate() & boxes::is_valid<8>(row))) bounds = in_float64().bounds;
  }

  CVOPS_INLINE static float offset_of(int) { return 0; }

  CVOPS_INLINE boxes::Quadri<float> in_float64() const {
    float row[8];
    for (int i = 0; i < 4; ++i) row[2 * i] = corners[i].x, row[2 * i + 1] = corners[i].y;
    return {row, 0};
  }

  CVOPS_INLINE float overlap(const QuadriBox& other, float, bool of_union, float) const;

  // The margin covers kTolerance, and the rounding of both this IoU and the true one.
  CVOPS_INLINE Interval<float> iou_range(const QuadriBox& other) const {
    float iou;
    if (!measure(corners, 4, other.corners).overlap(true, iou)) return {0, 1};
    const float margin = iou > 0 ? 8 * kTolerance : 0;
    return {iou - margin, iou + margin};
  }
};

// This is not inlined, or the compiler could hoist a box's float64 out of the loop over its pairs.
template <typename Box>
#ifdef __CUDACC__
__host__ __device__ __noinline__
#endif
    float overlap_in_float64(Box a, Box b, bool of_union) {
  return a.in_float64().overlap(b.in_float64(), 0, of_union);
}

CVOPS_INLINE float RotatedBox::overlap(const RotatedBox& other, float, bool of_union, float) const {
  if (bounds.intersection(other.bounds, 0.0f) == 0) return 0;
  float ratio;
  if (overlap_of(shape, other.shape, of_union, ratio)) return ratio;
  return overlap_in_float64(*this, other, of_union);
}

CVOPS_INLINE float QuadriBox::overlap(const QuadriBox& other, float, bool of_union, float) const {
  if (bounds.intersection(other.bounds, 0.0f) == 0) return 0;
  float ratio;
  if (measure(corners, 4, other.corners).overlap(of_union, ratio)) return ratio;
  return overlap_in_float64(*this, other, of_union);
}

// The type that the CUDA kernels use for a box type of common/boxes/geometry.h.
template <typename Box>
using DeviceBox = std::conditional_t<
    std::is_same_v<Box, boxes::Rotated<float>>, RotatedBox,
    std::conditional_t<std::is_same_v<Box, boxes::Quadri<float>>, QuadriBox, Box>>;

// Returns whether one box suppresses another, as the criterion decides in float64.
template <typename Box>
CVOPS_INLINE bool suppresses(const boxes::Criterion<Box>& criterion, const Box& earlier,
                             const Box& later) {
  if constexpr (std::is_same_v<Box, RotatedBox> || std::is_same_v<Box, QuadriBox>) {
    if (earlier.bounds.intersection(later.bounds, 0.0f) == 0) return criterion.passes(0);
    const Interval<float> iou = earlier.iou_range(later);
    if (criterion.passes(iou.start) == criterion.passes(iou.end)) return criterion.passes(iou.end);
    return criterion.passes(overlap_in_float64(earlier, later, true));
  } else {
    return criterion.suppresses(earlier, later);
  }
}

}  // namespace cvops::float32

// The float32 paths of the kernels in common/polygons, which try them first on CUDA. Each reads one
// row, and either writes its results and returns true, or leaves it to the kernel's float64. They
// leave it every row with an invalid number, and every row if any tensor is float64.
#pragma once

#include "common/boxes/geometry.h"
#include "cuda/core/portable.cuh"
#include "cuda/polygons/outlines.h"

namespace cvops::float32 {

using Floats = cuda::DynamicFloatView<float>;

template <typename... Tensors>
bool are_narrow(const Tensors&... tensors) {
  return ((!tensors || tensors.dtype != Dtype::float64) && ...);
}

// Reads one row's points, and returns whether they are valid.
template <int Count>
__device__ __forceinline__ bool read_corners(const Floats& coordinates, int64_t row,
                                             Corner* points) {
  float values[2 * Count];
  coordinates.visit([&](const auto* data) {
    for (int i = 0; i < 2 * Count; ++i) values[i] = float(data[row * 2 * Count + i]);
  });
  for (int i = 0; i < Count; ++i) points[i] = {values[2 * i], values[2 * i + 1]};
  return boxes::is_valid<2 * Count>(values);
}

template <int Count>
__device__ __forceinline__ void write_corners(const Floats& coordinates, int64_t row,
                                              const Corner (&points)[Count]) {
  coordinates.visit([&](auto* data) {
    for (int i = 0; i < Count; ++i)
      data[2 * (row * Count + i)] = points[i].x, data[2 * (row * Count + i) + 1] = points[i].y;
  });
}

struct ConvexGiou {
  Floats sets, polygons, gious, gradients;
  bool applies;

  ConvexGiou(const Tensor& sets, const Tensor& polygons, const Tensor& gious,
             const Tensor& gradients)
      : sets(sets),
        polygons(polygons),
        gious(gious),
        gradients(gradients),
        applies(are_narrow(sets, polygons, gious)) {}

  __device__ __forceinline__ bool operator()(int64_t row) const {
    Corner points[13], gradient[9];
    float giou;
    if (!applies ||
        !(read_corners<9>(sets, row, points) & read_corners<4>(polygons, row, points + 9)) ||
        !giou_of(points, giou, gradient))
      return false;
    gious.set(row, giou), write_corners(gradients, row, gradient);
    return true;
  }
};

struct MinAreaPolygon {
  Floats sets, result;
  bool applies;

  MinAreaPolygon(const Tensor& sets, const Tensor& result)
      : sets(sets), result(result), applies(are_narrow(sets)) {}

  __device__ __forceinline__ bool operator()(int64_t row) const {
    Corner points[9], corners[4];
    if (!applies || !read_corners<9>(sets, row, points) || !smallest_rectangle(points, corners))
      return false;
    write_corners(result, row, corners);
    return true;
  }
};

struct DiffIouRotated {
  Floats firsts, seconds, upstream, output, second_output;
  int64_t rows;
  bool is_2d, applies;

  DiffIouRotated(const Tensor& boxes1, const Tensor& boxes2, const Tensor& grad,
                 const Tensor& result, const Tensor& second_result)
      : firsts(boxes1),
        seconds(boxes2),
        upstream(grad),
        output(result),
        second_output(second_result),
        rows(boxes1.sizes[0] * boxes1.sizes[1]),
        is_2d(boxes1.sizes[2] == 5),
        applies(are_narrow(boxes1, boxes2, grad, result, second_result)) {}

  __device__ __forceinline__ bool operator()(int which, int64_t row) const {
    const Floats target = which ? second_output : output;
    if (!target) return true;
    if (!applies) return false;
    const float factor = upstream ? upstream[row] : 1;
    float box[7], other[7], iou, gradients[7];
    read(which ? seconds : firsts, row, box), read(which ? firsts : seconds, row, other);
    if (!(boxes::is_valid<7>(box) & boxes::is_valid<7>(other)) ||
        !iou_of(Cuboid(box), Cuboid(other), bool(upstream), factor, iou, gradients))
      return false;
    if (upstream) {
      for_each_field(target, row, [&](int field, auto& stored) { stored = gradients[field]; });
    } else {
      target.set(row, iou);
    }
    return true;
  }

 private:
  // Calls body(field, its element). A 2-D box lacks z and the length, which are fields 2 and 5.
  template <typename Body>
  __device__ __forceinline__ void for_each_field(const Floats& tensor, int64_t row,
                                                 const Body& body) const {
    tensor.visit([&](auto* data) {
      if (is_2d) {
        for (int i = 0; i < 5; ++i) body(i + i / 2, data[5 * row + i]);
      } else {
        for (int i = 0; i < 7; ++i) body(i, data[7 * row + i]);
      }
    });
  }

  __device__ __forceinline__ void read(const Floats& tensor, int64_t row, float (&box)[7]) const {
    box[2] = 0, box[5] = 1;
    for_each_field(tensor, row, [&](int field, auto stored) { box[field] = float(stored); });
  }
};

// A loss has a few thousand pairs, so small blocks spread them over the SMs.
constexpr int kLossThreads = 64;

// Each thread takes one pair, and in the backward pass the one of its boxes that blockIdx.y names.
template <typename InFloat64>
__global__ __launch_bounds__(kLossThreads) void diff_iou_kernel(
    const __grid_constant__ DiffIouRotated in_float32,
    const __grid_constant__ InFloat64 in_float64) {
  const int64_t row = int64_t(blockIdx.x) * kLossThreads + threadIdx.x;
  if (row < in_float32.rows && !in_float32(blockIdx.y, row)) in_float64(blockIdx.y, row);
}

template <typename InFloat64>
void diff_iou_rotated(const Context& context, const DiffIouRotated& in_float32,
                      const InFloat64& in_float64) {
  const int boxes_per_pair = 1 + bool(in_float32.second_output);
  cuda::launch(context, diff_iou_kernel<InFloat64>,
               {ceil_div(in_float32.rows, kLossThreads), kLossThreads, 0, boxes_per_pair},
               in_float32, in_float64);
}

// Converts corners to float64, relative to `origin`.
template <int Count>
__device__ __forceinline__ void widen(const Corner* corners, int count, Corner origin,
                                      polygons::Point (&points)[Count]) {
  for (int i = 0; i < count; ++i)
    points[i] = polygons::Point{corners[i].x, corners[i].y} - polygons::Point{origin.x, origin.y};
}

// This is convex_iou as in common/polygons/point_sets.h, for tensors that are not float64. A hull
// or a pair that is in doubt is computed in float64 on its own.
inline void convex_iou(const Context& context, const Tensor& pointsets,
                       const Tensor& quadrilaterals, const Tensor& result) {
  const Floats sets(pointsets), corners(quadrilaterals), ious(result);
  const int64_t rows = result.sizes[0], columns = result.sizes[1];
  Tensor all_hulls = Tensor::dense(Dtype::uint8, {rows, sizeof(ConvexHull<9>)});
  Tensor all_bounds = Tensor::dense(Dtype::uint8, {rows + columns, sizeof(float4)});
  context.allocate({&all_hulls, &all_bounds});
  auto* hulls = all_hulls.data<ConvexHull<9>>();
  auto* bounds = all_bounds.data<float4>();  // the least x and y, and the greatest
  cuda::fill_bytes(context, result, 0);
  cuda::for_each_heavy(context, rows + columns, [=] __device__(int64_t i) {
    Corner points[9];
    float4 box{INFINITY, INFINITY, -INFINITY, -INFINITY};
    if (i < rows ? read_corners<9>(sets, i, points) : read_corners<4>(corners, i - rows, points)) {
      for (int k = 0; k < 9; ++k) {
        const Corner p = i < rows || k < 4 ? points[k] : points[0];
        box = {min(box.x, p.x), min(box.y, p.y), max(box.z, p.x), max(box.w, p.y)};
      }
      if (i < rows) {
        ConvexHull<9> hull(points);
        if (!hull.count) {
          polygons::Point wide[9];
          widen(points, 9, points[0], wide);
          const polygons::Hull<9> exact(wide);
          CVOPS_NO_UNROLL for (; hull.count < exact.count; ++hull.count) {
            const int64_t first = 18 * i + 2 * exact.index_of(hull.count);
            hull.at[hull.count] = {sets[first], sets[first + 1]};
          }
        }
        hulls[i] = hull;
        if (hull.count < 3) box.x = INFINITY;
      }
    }
    bounds[i] = box;
  });
  cuda::for_each(context, columns, rows, [=] __device__(int64_t column, int64_t row) {
    const float4 a = bounds[row], b = bounds[rows + column];
    if (!((a.x < b.z) & (b.x < a.z) & (a.y < b.w) & (b.y < a.w))) return;
    const ConvexHull<9>& hull = hulls[row];
    Corner quadrilateral[4];
    read_corners<4>(corners, column, quadrilateral);
    float iou;
    if (!measure(hull.at, hull.count, quadrilateral).overlap(true, iou)) {
      const Corner origin{sets[18 * row], sets[18 * row + 1]};
      polygons::Polygon<9> p;
      widen(hull.at, p.count = hull.count, origin, p.at);
      const auto q = polygons::quadrilateral_at(corners, 8 * column, {origin.x, origin.y});
      iou = polygons::iou_of(polygons::intersection_area(p, q), p.signed_area(), q.signed_area());
    }
    ious.set(row * columns + column, iou);
  });
}

}  // namespace cvops::float32

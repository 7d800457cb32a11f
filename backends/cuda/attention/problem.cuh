// What all CUDA kernels of deformable attention share: the sizes, the level table and the loading
// of sampling points.
#pragma once

#include "common/attention/geometry.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {

using attention::Cell;
using attention::kCorners;
using attention::Level;

// The kernels that compute the gradient of `value` get that gradient in the `value` member.
struct Inputs {
  Tensor value, shapes, starts, locations, weights;
  // If there are references, the weights are logits, and softmax.cuh fills `normalizers`.
  Tensor references, normalizers;
  bool in_pixels = false;  // Only the gather in a fixed order supports locations in pixels.

  // Returns views of `count` consecutive images.
  Inputs images(int64_t first, int64_t count) const {
    Inputs part = *this;
    for (Tensor* each :
         {&part.value, &part.locations, &part.weights, &part.references, &part.normalizers})
      *each = each->narrow(0, first, count);
    return part;
  }
};

template <typename A>
struct Point {
  A x, y, weight;
};

// The softmax statistics of one query and head: the largest logit, and 1 / the sum of exponentials.
template <typename A>
struct alignas(2 * sizeof(A)) Normalizer {
  A max_logit, inverse_sum;

  __device__ __forceinline__ A weight_of(A logit) const {
    return exp(logit - max_logit) * inverse_sum;
  }
};

// The plan's limits keep each count within one image below 2^31.
struct Sizes {
  int64_t batch;
  int pixels, heads, channels, queries, levels, points;
  int points_per_query = levels * points;
  FastDivisor by_points{points};
  // The distance between one head's rows at consecutive pixels or queries.
  unsigned row_stride = heads * channels;
};

struct Problem : Sizes {
  attention::LevelTable table;
  attention::References references;
  const void* normalizers;
  FastDivisor by_heads{heads};

  explicit Problem(const Inputs& in)
      : Sizes{in.value.sizes[0],         int(in.value.sizes[1]),     int(in.value.sizes[2]),
              int(in.value.sizes[3]),    int(in.locations.sizes[1]), int(in.locations.sizes[3]),
              int(in.locations.sizes[4])},
        table(in.shapes, in.starts),
        references(in.references),
        normalizers(in.normalizers.address) {}

  size_t shared_bytes() const { return levels * sizeof(Level); }

  // `query` counts through the whole batch.
  template <typename A>
  __device__ __forceinline__ Normalizer<A> normalizer(int64_t query, int head) const {
    return static_cast<const Normalizer<A>*>(normalizers)[query * heads + head];
  }

  // Turns a stored point into its location and attention weight. For the fused op that applies the
  // reference and the softmax, and otherwise the point is returned unchanged.
  template <typename A>
  __device__ __forceinline__ Point<A> resolve(Point<A> point, int64_t query, int head,
                                              int level_index, Level level) const {
    return references ? resolve(point, query, normalizer<A>(query, head), level_index, level)
                      : point;
  }

  // This overload is for the fused op alone. The references must be aligned for loads of (x, y).
  template <typename A>
  __device__ __forceinline__ Point<A> resolve(Point<A> point, int64_t query,
                                              Normalizer<A> normalizer, int level_index,
                                              Level level) const {
    using Pair = std::conditional_t<sizeof(A) == 4, float2, double2>;
    const auto* row =
        reinterpret_cast<const Pair*>(references.row<A>(query * levels + level_index));
    const Pair centre = __ldg(row);
    const A weight = normalizer.weight_of(point.weight);
    if (references.columns == 2) {
      return {attention::location_from_point(centre.x, point.x, A(level.width)),
              attention::location_from_point(centre.y, point.y, A(level.height)), weight};
    }
    const Pair size = __ldg(row + 1);
    return {attention::location_from_box(centre.x, point.x, size.x, A(points)),
            attention::location_from_box(centre.y, point.y, size.y, A(points)), weight};
  }

  // Returns how many pixels a point moves for each unit of its stored x (axis 0) or y (axis 1).
  template <typename A>
  __device__ __forceinline__ A pixels_per_unit(int axis, int64_t query, int level_index,
                                               int side) const {
    if (references.columns < 4) return references ? 1 : side;
    return side * __ldg(references.row<A>(query * levels + level_index) + 2 + axis) / (2 * points);
  }
};

// The plan refuses more levels, so that the table fits in shared memory beside other data.
constexpr int kMaxLevels = 512;
extern __shared__ Level shared_levels[];

// Fills shared_levels, and returns whether the table is valid. All threads of the block must call
// it. The host never reads the table, as that would synchronise, so each block checks that the
// levels cover every pixel exactly once. If they do not, nothing may be indexed by them.
__device__ inline bool load_levels(const Problem& p) {
  bool valid = p.levels > 0 || p.pixels == 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.levels; i += blockDim.x) {
    const int64_t height = p.table.height(i), width = p.table.width(i), start = p.table.start(i);
    const bool empty = height == 0 || width == 0;
    const Level level{int(height), int(width), int(start)};
    const bool fits = uint64_t(height | width | start) <= INT_MAX &&
                      int64_t(level.height) * level.width + level.start <= p.pixels;
    valid &= empty ? (height | width) >= 0 : fits;
    shared_levels[i] = fits && !empty ? level : Level{};
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < p.levels; i += blockDim.x) {
    const Level level = shared_levels[i];
    unsigned covered = 0;
#pragma unroll 1
    for (int j = 0; j < p.levels; ++j) {
      const Level other = shared_levels[j];
      covered += other.area();
      valid &= i == j || level.end() <= other.start || other.end() <= level.start;
    }
    valid &= covered == p.pixels;
  }
  return __syncthreads_and(valid);
}

// Fills grad_value with NaN, to report an invalid level table. The whole grid must call this.
template <typename T>
__device__ void fill_with_nan(const Problem& p, T* grad_value) {
  const int64_t count = p.batch * p.pixels * p.row_stride, step = int64_t(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step)
    grad_value[i] = T(NAN);
}

// Everything that the gradient of `value` needs to know about a point, aligned for a vector load.
template <typename A>
struct alignas(4 * sizeof(A)) PointRecord {
  A x, y;  // These are in pixels.
  A weight;
  int query;

  __device__ static PointRecord of(const Cell<A>& cell, A weight, int query) {
    return {cell.column + cell.frac_x, cell.row + cell.frac_y, weight, query};
  }
};

// The locations and weights, or their gradients, for features of type T. They are stored in T or in
// its working type. The locations must be aligned for loads of (x, y).
template <typename T>
struct Points {
  // A point's raw bits. Converting them later, in `value`, lets other work hide the load's latency.
  using Loaded = Point<typename MixedPrecisionView<T>::Bits>;
  MixedPrecisionView<T> locations, weights;

  static Points of(const Tensor& locations, const Tensor& weights) {
    return {MixedPrecisionView<T>(locations), MixedPrecisionView<T>(weights)};
  }

  __device__ Points from(int64_t first) const {
    return {locations.from(2 * first), weights.from(first)};
  }

  __device__ Loaded load(uint64_t i) const {
    const auto [x, y] = locations.load_pair(i);
    return {x, y, weights.load(i)};
  }
  __device__ Point<Working<T>> value(Loaded point) const {
    return {locations.value(point.x), locations.second_value({point.x, point.y}),
            locations.value(point.weight)};
  }
  __device__ Point<Working<T>> operator[](unsigned i) const { return value(load(i)); }

  // Does what `load` does, for float32 only, but without evicting the feature rows from L1.
  __device__ Point<float> load_bypassing_l1(unsigned i) const {
    Point<float> point;
    asm("ld.global.nc.L1::no_allocate.v2.f32 {%0, %1}, [%3];"
        "ld.global.nc.L1::no_allocate.f32 %2, [%4];"
        : "=&f"(point.x), "=&f"(point.y), "=&f"(point.weight)
        : "l"(locations.from(2 * uint64_t(i)).address()), "l"(weights.from(i).address()));
    return point;
  }
};

}  // namespace cvops::cuda

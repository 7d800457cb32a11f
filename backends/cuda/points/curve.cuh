// Sorts each cloud along a Hilbert curve, so that any run of its points lies close together. Only
// speed depends on that order, never a result.
#pragma once

#include <algorithm>

#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda::curve {

constexpr int kBitsAnAxis = 10, kBits = 3 * kBitsAnAxis;

// Maps a cloud into the curve's cube: evenly near its middle, and by the logarithm far from there,
// so that neither outliers nor a clump take all the resolution.
struct Lens {
  float middle[3], inverse_radius, cells_an_octave;

  __device__ unsigned cell(float value, int axis) const {
    constexpr float kHalf = 1 << (kBitsAnAxis - 1);
    const float offset = (value - middle[axis]) * inverse_radius;
    const float cells = fminf(__log2f(1 + fabsf(offset)) * cells_an_octave, kHalf - 1);
    return kHalf + copysignf(cells, offset);
  }
};

__device__ inline float median_among(unsigned lanes, float value) {
  int rank = 0;
  for (int lane = 0; lane < kWarp; ++lane) {
    const float other = from_lane(value, lane);
    rank += (lanes >> lane & 1) && (other < value || (other == value && lane < lane_in_warp()));
  }
  return from_lane(value, __ffs(lanes & lanes_where(rank == __popc(lanes) / 2)) - 1);
}

// A warp looks at 32 points of a cloud. Repeats count once, since padding may be most of it.
template <typename A>
__global__ void fit_lenses(const A* rows, int columns, Clouds clouds, Lens* lenses) {
  constexpr float kMostOctaves = 12, kMargin = 4;
  const auto [first, last] = clouds.range(blockIdx.x);
  if (first == last) return;
  const auto sample = Point<A>::read(rows, first + (last - first) * threadIdx.x / kWarp, columns);
  const Point<float> point{{float(sample.at[0]), float(sample.at[1]), float(sample.at[2])}};
  unsigned equals = earlier_lanes();
  for (const float value : point.at) equals &= __match_any_sync(kWholeWarp, value);
  const bool counts = point.is_finite() && !equals;
  const unsigned lanes = lanes_where(counts);
  Lens lens;
  float distance = 0;
  for (int c = 0; c < 3; ++c) {
    lens.middle[c] = median_among(lanes, point.at[c]);
    distance = fmaxf(distance, counts ? fabsf(point.at[c] - lens.middle[c]) : 0);
  }
  const float radius = median_among(lanes, distance);
  lens.inverse_radius = radius > 0 ? 1 / radius : 1;
  const float octaves = __log2f(2 + kMargin * greatest_in_warp(distance) * lens.inverse_radius);
  lens.cells_an_octave = (1 << (kBitsAnAxis - 1)) / fminf(octaves, kMostOctaves);
  if (threadIdx.x == 0) lenses[blockIdx.x] = lens;
}

// From the coarsest bit down, the cell is mirrored and turned into its octant's own frame. The
// interleaved bits are then the Gray code of its place (Skilling, 2004).
__device__ inline unsigned place_on_curve(unsigned (&cell)[3]) {
  unsigned place = 0;
  for (int bit = kBitsAnAxis - 1; bit >= 0; --bit) {
    const unsigned finer = (1u << bit) - 1;
    for (unsigned& axis : cell) {
      const bool is_upper = axis >> bit & 1;
      const unsigned exchanged = is_upper ? 0 : (cell[0] ^ axis) & finer;
      axis ^= exchanged, cell[0] ^= is_upper ? finer : exchanged;
      place = 2 * place + is_upper;
    }
  }
  for (int shift = 1; shift < kBits; shift *= 2) place ^= place >> shift;
  return place;
}

// The rows' numbers in that order. A cloud keeps its range, and equal points their order.
template <typename A>
const int* order_of(const Context& context, const A* rows, int columns, Clouds clouds) {
  Pairs pairs(context, clouds.rows);
  Tensor scratch = Tensor::dense(Dtype::uint8, {clouds.count, sizeof(Lens)});
  context.allocate({&scratch});
  Lens* lenses = scratch.data<Lens>();
  launch(context, fit_lenses<A>, {clouds.count, kWarp}, rows, columns, clouds, lenses);
  const int cloud_bits = bits_for(clouds.count - !clouds.ends);
  const int curve_bits = std::min(kBits, 32 - cloud_bits);
  for_each(context, clouds.rows,
           [=, keys = pairs.keys, numbers = pairs.values] __device__(int64_t row) {
    const auto point = Point<A>::read(rows, row, columns);
    const int64_t cloud = clouds.holding(row);
    unsigned place = (1u << kBits) - 1, cell[3];
    if (point.is_finite() && cloud < clouds.count) {
      for (int c = 0; c < 3; ++c) cell[c] = lenses[cloud].cell(point.at[c], c);
      place = place_on_curve(cell);
    }
    keys[row] = unsigned(cloud) << curve_bits | place >> (kBits - curve_bits);
    numbers[row] = row;
  });
  pairs.sort(context, cloud_bits + curve_bits);
  return pairs.values;
}

// A point in that order. One that is not finite is all NaN.
template <typename A>
struct alignas(16) Entry {
  Point<A> point;
  unsigned number;

  __device__ __forceinline__ static Entry read(const A* rows, int row, int columns) {
    const auto point = Point<A>::read(rows, row, columns);
    return {point.is_finite() ? point : Point<A>{{NAN, NAN, NAN}}, unsigned(row)};
  }
};

// Calls body(first cloud, how many) on parts of (B, N, C) whose rows int32 can number.
template <typename Body>
void for_each_part(const Tensor& points, Body body) {
  const int64_t most = INT_MAX / std::max<int64_t>(points.sizes[1], 1);
  for (int64_t first = 0; first < points.sizes[0]; first += most)
    body(first, std::min(most, points.sizes[0] - first));
}

}  // namespace cvops::cuda::curve

// Computes results of an implicit GEMM again by plain multiply-adds, where its NaN may be its own.
#pragma once

#include "cuda/core/portable.cuh"
#include "cuda/sparse/convolution.cuh"

namespace cvops::cuda {

template <typename T>
__device__ __forceinline__ void recompute_if_nan(const Convolution<T>& p, const Weights& weights,
                                                 int64_t row, int column) {
  using A = Working<T>;
  T* result = p.output + row * p.columns + column;
  if (column >= p.columns || !isnan(A(*result))) return;
  const GatherSource& in = p.gather_source();
  const Epilogue<T>& epilogue = p.epilogue;
  const T* values = static_cast<const T*>(weights.address) + weights.index(0, 0, column);
  const T* features = reinterpret_cast<const T*>(in.features) + p.groups.first_input(column);
  A sum = 0;
  CVOPS_NO_UNROLL for (int tap = 0; tap < p.taps && !isnan(sum); ++tap) {
    const int in_row = in.rulebook[row * p.taps + tap];
    if (in_row < -1 && !p.is_mirrored) return;
    if (unsigned(in_row) >= in.in_rows) continue;
    const T* inputs = features + int64_t(in_row) * p.packs * (kMaxLoadBytes / sizeof(T));
    CVOPS_NO_UNROLL for (int k = 0; k < p.groups.inputs; ++k) {
      sum = fma(A(inputs[k]), A(values[tap * weights.tap_stride + k * weights.depth_stride]), sum);
    }
  }
  if (epilogue.scales) sum = fma(sum, epilogue.scales[column], epilogue.shifts[column]);
  if (epilogue.residual) sum += A(epilogue.residual[row * epilogue.residual_stride + column]);
  *result = T(epilogue.activated(sum));
}

// A tile multiplies other groups' inputs by zero, which gives NaN if one of them is not finite. No
// result of that row is then finite in the whole tile, so this launch need only look at the first.
template <typename T>
void separate_groups(const Context& context, Convolution<T> p, Weights weights, int tile_columns) {
  if (p.groups.count == 1) return;
  const int64_t padded_rows = ceil_div(p.rows, kWarpSize) * kWarpSize;
  for_each(context, padded_rows, ceil_div(p.columns, tile_columns),
           [=] __device__(int64_t row, int tile) {
    const int first = tile * tile_columns;
    const bool is_finite = row >= p.rows || isfinite(Working<T>(p.output[row * p.columns + first]));
    if (!ballot(!is_finite) || p.epilogue.is_stale() || is_finite) return;
    CVOPS_NO_UNROLL for (int c = 0; c < tile_columns; ++c)
        recompute_if_nan(p, weights, row, first + c);
  });
}

}  // namespace cvops::cuda

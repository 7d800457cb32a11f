// A single-threaded GEMM for matrices that fit in cache, for kernels that produce their operands as
// they go.
#pragma once

#include "cpu/core/simd.h"

namespace cvops::cpu {

// The microkernel keeps a tile of the result in registers: 12 of AVX2's 16, or 24 of the 32 that
// AVX-512 and NEON have. The others hold a row of `right` and the elements of `left`.
constexpr int kBlockRows = 6, kBlockVectors = kVectorRegisters / 8;
template <typename A>
constexpr int kPanelWidth = kBlockVectors * kLanes<A>;

// Rounds a count of elements up to a multiple of the vector width.
template <typename A>
constexpr int64_t round_up_to_lanes(int64_t count) {
  return ceil_div(count, kLanes<A>) * kLanes<A>;
}

// Describes result (rows, columns) = left (rows, depth) x right (depth, columns).
template <typename A>
struct GemmArgs {
  int rows, columns, depth;
  // `left` may have any strides.
  const A* left;
  int64_t left_row_stride, left_depth_stride;
  // `right` is packed in panels of kPanelWidth columns. The rows of `right` and `result` are
  // accessed in whole vectors, so they must be padded to a multiple of the vector width.
  const A* right;
  int64_t right_depth_stride, right_panel_stride;
  A* result;
  int64_t result_row_stride;
  bool adds;  // whether to add to the result instead of replacing it
};

#ifdef __aarch64__
// NEON's FMA can take a factor from any lane of a register. So the next two functions load the
// elements of `left` four at a time, along whichever axis is contiguous. They add to `sums` in the
// order of the plain loop, and so round as it does. They avoid `load` for `left`, because GCC would
// take the lanes of its memcpy apart in X registers.

// Adds the products of four steps of the depth, from step `k`, where each of `rows` is contiguous.
// With a full tile only two registers are left, so `right` is read one vector at a time.
template <int Rows, int Vectors>
CVOPS_INLINE void multiply_four_steps(Floats (&sums)[Rows][Vectors],
                                      const float* const (&rows)[Rows], int64_t k,
                                      const float* right, int64_t right_stride) {
  Floats factors[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) factors[i] = vld1q_f32(rows[i] + k);
#pragma GCC unroll 4
  for (int step = 0; step < 4; ++step, right += right_stride) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      const Floats columns = load(right + j * kLanes<float>);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i)
        sums[i][j] = multiply_add(broadcast(factors[i][step]), columns, sums[i][j]);
    }
  }
}

// Adds the products of one step of the depth, where the tile's column of `left` is contiguous. The
// two loads of that column overlap, so that neither reads past it.
template <int Rows, int Vectors>
CVOPS_INLINE void multiply_one_step(Floats (&sums)[Rows][Vectors], const float* left,
                                    const float* right) {
  static_assert(Rows >= 4 && Rows <= 8);
  const Floats upper = vld1q_f32(left), lower = vld1q_f32(left + Rows - 4);
#pragma GCC unroll 4
  for (int j = 0; j < Vectors; ++j) {
    const Floats columns = load(right + j * kLanes<float>);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float factor = i < 4 ? upper[i] : lower[i + 4 - Rows];
      sums[i][j] = multiply_add(broadcast(factor), columns, sums[i][j]);
    }
  }
}
#endif

template <int Rows, int Vectors, typename A>
CVOPS_NOINLINE void gemm_microkernel(const GemmArgs<A>& p, const A* left, const A* right,
                                     A* result) {
  Vector<A> sums[Rows][Vectors] = {};
  const int64_t row_stride = p.left_row_stride;
  int k = 0;
#ifdef __aarch64__
  if constexpr (std::is_same_v<A, float> && Rows >= 4) {
    if (p.left_depth_stride == 1) {
      const float* rows[Rows];
      for (int i = 0; i < Rows; ++i) rows[i] = as_base_address(left + i * row_stride);
      for (; k + 4 <= p.depth; k += 4, right += 4 * p.right_depth_stride)
        multiply_four_steps(sums, rows, k, right, p.right_depth_stride);
      left += k;
    } else if (row_stride == 1) {
      for (; k < p.depth; ++k, left += p.left_depth_stride, right += p.right_depth_stride)
        multiply_one_step(sums, left, right);
    }
  }
#endif
#pragma GCC unroll 2
  for (; k < p.depth; ++k, left += p.left_depth_stride, right += p.right_depth_stride) {
    Vector<A> row[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) row[j] = load(right + j * kLanes<A>);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Vector<A> factor = broadcast(left[i * row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(factor, row[j], sums[i][j]);
    }
  }
  const bool adds = p.adds;
  const int64_t result_stride = p.result_row_stride;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      A* target = result + i * result_stride + j * kLanes<A>;
      store(target, adds ? sums[i][j] + load(target) : sums[i][j]);
    }
  }
}

// Selects the microkernel instance for a tile, which may be smaller at the matrix's edges.
template <int Rows = kBlockRows, int Vectors = kBlockVectors, typename A>
CVOPS_INLINE void gemm_edge_tile(int rows, int vectors, const GemmArgs<A>& p, const A* left,
                                 const A* right, A* result) {
  if constexpr (Rows > 1 && Vectors == kBlockVectors) {
    if (rows < Rows) return gemm_edge_tile<Rows - 1>(rows, vectors, p, left, right, result);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return gemm_edge_tile<Rows, Vectors - 1>(rows, vectors, p, left, right, result);
    }
  }
  gemm_microkernel<Rows, Vectors>(p, left, right, result);
}

// The outer loop is over panels of `right`, so that one panel stays in the L1 cache while all rows
// of `left` are multiplied by it.
template <typename A>
void gemm(const GemmArgs<A>& p) {
  const A* panel = p.right;
  for (int column = 0; column < p.columns; column += kPanelWidth<A>) {
    for (int row = 0; row < p.rows; row += kBlockRows) {
      gemm_edge_tile(p.rows - row, ceil_div(p.columns - column, kLanes<A>), p,
                     p.left + row * p.left_row_stride, panel,
                     p.result + row * p.result_row_stride + column);
    }
    panel += p.right_panel_stride;
  }
}

}  // namespace cvops::cpu

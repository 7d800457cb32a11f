// Transposes small matrices in SIMD registers, with an optional change of dtype.
#pragma once

#include <algorithm>

#include "cpu/core/simd.h"

namespace cvops::cpu {

template <typename V, int N>
CVOPS_INLINE void transpose(V (&rows)[N]) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) {
    // Each of four passes interleaves row i with row i + N / 2 (a perfect shuffle).
    const Uint32s low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
    for (int pass = 0; pass < 4; ++pass) {
      V mixed[N];
      for (int i = 0; i < N / 2; ++i) {
        mixed[2 * i] = _mm512_permutex2var_ps(rows[i], __m512i(low), rows[i + N / 2]);
        mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], __m512i(high), rows[i + N / 2]);
      }
      for (int i = 0; i < N; ++i) rows[i] = mixed[i];
    }
    return;
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) {
    // This transposes four 4 x 4 blocks within the 128-bit halves of the registers, and then
    // exchanges the halves.
    V blocks[N];
    for (int i = 0; i < N; i += 4) {
      const V a = _mm256_unpacklo_ps(rows[i], rows[i + 1]),
              b = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const V c = _mm256_unpackhi_ps(rows[i], rows[i + 1]),
              d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
      blocks[i] = _mm256_shuffle_ps(a, b, 0x44), blocks[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
      blocks[i + 2] = _mm256_shuffle_ps(c, d, 0x44), blocks[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(blocks[i], blocks[i + 4], 0x31);
    }
    return;
  }
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Floats>) {
    // Each of two passes interleaves row i with row i + 2 (a perfect shuffle).
    const V a = vzip1q_f32(rows[0], rows[2]), b = vzip2q_f32(rows[0], rows[2]);
    const V c = vzip1q_f32(rows[1], rows[3]), d = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(a, c), rows[1] = vzip2q_f32(a, c);
    rows[2] = vzip1q_f32(b, d), rows[3] = vzip2q_f32(b, d);
    return;
  }
#endif
  std::decay_t<decltype(rows[0][0])> columns[N][N];
  for (int i = 0; i < N; ++i) {
    for (int j = 0; j < N; ++j) columns[i][j] = rows[j][i];
  }
  std::memcpy(rows, columns, sizeof(columns));
}

// Computes target[column][row] = source[row][column]. No other memory is read or written.
template <typename From, typename To>
CVOPS_NOINLINE void copy_transposed(const From* source, int64_t source_stride, To* target,
                                    int64_t target_stride, int rows, int columns) {
  constexpr int side = kLanes<To>;
  const int tile_rows = std::min(rows, side), tile_columns = std::min(columns, side);
  // The last tile along an axis overlaps the one before it, which is faster than a partial tile.
  for (int next_row = 0; next_row < rows; next_row += side) {
    for (int next_column = 0; next_column < columns; next_column += side) {
      const int row = std::min(next_row, rows - tile_rows),
                column = std::min(next_column, columns - tile_columns);
      const From* from = source + row * source_stride + column;
      To* to = target + column * target_stride + row;
      if (tile_rows == side && tile_columns == side) {
        Vector<To> tile[side];
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) tile[i] = load(from + i * source_stride);
        transpose(tile);
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) store(to + i * target_stride, tile[i]);
      } else {
        Vector<To> tile[side] = {};
        for (int i = 0; i < tile_rows; ++i) tile[i] = load(from + i * source_stride, tile_columns);
        transpose(tile);
        for (int i = 0; i < tile_columns; ++i) store(to + i * target_stride, tile[i], tile_rows);
      }
    }
  }
}

}  // namespace cvops::cpu

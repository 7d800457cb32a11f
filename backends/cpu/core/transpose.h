// Swapping the axes of a small matrix in registers, with any change of dtype.
#pragma once

#include <algorithm>

#include "cpu/core/simd.h"

namespace cvops::cpu {

template <typename V, int N>
CVOPS_INLINE void transpose(V (&rows)[N]) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) {
    // Interleaving each row with the one half the matrix below, four times over.
    const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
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
    // Four 4 x 4 matrices within the halves of registers, and then the halves.
    V quads[N];
    for (int i = 0; i < N; i += 4) {
      const V a = _mm256_unpacklo_ps(rows[i], rows[i + 1]),
              b = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const V c = _mm256_unpackhi_ps(rows[i], rows[i + 1]),
              d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm256_shuffle_ps(a, b, 0x44), quads[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
      quads[i + 2] = _mm256_shuffle_ps(c, d, 0x44), quads[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
    return;
  }
#endif
  std::decay_t<decltype(rows[0][0])> columns[N][N];
  for (int i = 0; i < N; ++i) {
    for (int j = 0; j < N; ++j) columns[i][j] = rows[j][i];
  }
  std::memcpy(rows, columns, sizeof(columns));
}

// target[column][row] = source[row][column]. Nothing else is read or written.
template <typename From, typename To>
CVOPS_NOINLINE void copy_transposed(const From* source, int64_t source_stride, To* target,
                                    int64_t target_stride, int rows, int columns) {
  constexpr int side = kLanes<To>;
  const int down = std::min(rows, side), across = std::min(columns, side);
  // The last square of an axis overlaps the one before, which is faster than a partial one.
  for (int next_row = 0; next_row < rows; next_row += side) {
    for (int next_column = 0; next_column < columns; next_column += side) {
      const int row = std::min(next_row, rows - down),
                column = std::min(next_column, columns - across);
      const From* from = source + row * source_stride + column;
      To* to = target + column * target_stride + row;
      if (down == side && across == side) {
        Vector<To> square[side];
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) square[i] = load(from + i * source_stride);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) store(to + i * target_stride, square[i]);
      } else {
        Vector<To> square[side] = {};
        for (int i = 0; i < down; ++i) square[i] = load(from + i * source_stride, across);
        transpose(square);
        for (int i = 0; i < across; ++i) store(to + i * target_stride, square[i], down);
      }
    }
  }
}

}  // namespace cvops::cpu

// What the kernels of the convolution share. common/sparse/README.md is the map.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

// The rows to gather, each of so many packs, and the table that names them.
struct Gathered {
  const uint4* features;
  const int* table;
  int sources;
};

template <typename T>
struct Convolution {
  // The second is for when *shared_sites is not 0, and is written only then.
  Gathered choices[2];
  const int* shared_sites;
  const T* bias;
  const int* order;
  T* output;
  int64_t rows;
  int packs, taps, columns;
  bool is_mirrored;

  __device__ __forceinline__ const Gathered& gathered() const {
    return choices[shared_sites && __ldg(shared_sites)];
  }

  // -1 past the end.
  __device__ __forceinline__ int row_at(int64_t place) const {
    const unsigned row = place >= rows ? ~0u : order ? order[place] : place;
    return row < rows ? int(row) : -1;
  }
};

// Weights (K, I, O) of any strides.
template <typename T>
struct Weights {
  const T* values;
  int64_t taps, depth, columns, tap_stride, depth_stride, column_stride;

  Weights(const Tensor& weight, bool is_mirrored)
      : values(weight.data<T>() + (is_mirrored ? (weight.sizes[0] - 1) * weight.strides[0] : 0)),
        taps(weight.sizes[0]),
        depth(weight.sizes[1]),
        columns(weight.sizes[2]),
        tap_stride(is_mirrored ? -weight.strides[0] : weight.strides[0]),
        depth_stride(weight.strides[1]),
        column_stride(weight.strides[2]) {}

  __device__ __forceinline__ T at(int tap, int input, int column) const {
    return values[tap * tap_stride + input * depth_stride + column * column_stride];
  }

  // Along the depth, with zeros beyond any side.
  __device__ __forceinline__ uint4 pack(int tap, int number, int column) const {
    constexpr int kWidth = kMaxLoadBytes / sizeof(T);
    alignas(kMaxLoadBytes) T own[kWidth];
    for (int k = 0, input = number * kWidth; k < kWidth; ++k, ++input) {
      const bool exists = tap < taps && column < columns && input < depth;
      own[k] = exists ? at(tap, input, column) : T(0.f);
    }
    return *reinterpret_cast<uint4*>(own);
  }
};

template <typename T, int Count>
__device__ __forceinline__ void store_columns(T* row, int first, int columns,
                                              const Working<T> (&values)[Count]) {
  constexpr int kWidth = Count * sizeof(T) < kMaxLoadBytes ? Count : kMaxLoadBytes / sizeof(T);
  struct alignas(kWidth * sizeof(T)) Several {
    T of[kWidth];
  };
#pragma unroll
  for (int c = 0; c < Count; c += kWidth) {
    Several several;
    for (int i = 0; i < kWidth; ++i) several.of[i] = T(values[c + i]);
    if (columns % kWidth == 0) {
      if (first + c < columns) *reinterpret_cast<Several*>(row + first + c) = several;
      continue;
    }
    for (int i = 0; i < kWidth; ++i) {
      if (first + c + i < columns) row[first + c + i] = several.of[i];
    }
  }
}

}  // namespace cvops::cuda

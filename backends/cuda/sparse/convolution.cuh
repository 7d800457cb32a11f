// The arguments and helpers that the two implicit GEMM kernels share. A pack is 16 bytes of one
// row's channels, and `columns` counts the output channels. common/sparse/README.md gives an
// overview.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

// The GEMM's A operand: `in_rows` rows of features, and the rulebook that indexes them.
struct GatherSource {
  const uint4* features;
  const int* rulebook;
  int in_rows;
};

template <typename T>
struct Convolution {
  // The kernel reads the second source if *duplicate_sites is not 0, and only then is it filled in.
  // The choice is made on the device so that the host need not synchronise.
  GatherSource gather_sources[2];
  const int* duplicate_sites;
  const T* bias;
  const int* order;
  T* output;
  int64_t rows;
  int packs, taps, columns;
  bool is_mirrored;

  __device__ __forceinline__ const GatherSource& gather_source() const {
    return gather_sources[duplicate_sites && __ldg(duplicate_sites)];
  }

  // Returns the output row at this position of `order`, or -1 if there is none.
  __device__ __forceinline__ int row_at(int64_t position) const {
    const unsigned row = position >= rows ? ~0u : order ? order[position] : position;
    return row < rows ? int(row) : -1;
  }
};

// A view of weights (taps, input channels, output channels) with any strides. Mirroring the taps
// only negates a stride.
template <typename T>
struct Weights {
  const T* values;
  int64_t taps, in_channels, columns, tap_stride, depth_stride, column_stride;

  Weights(const Tensor& weight, bool is_mirrored)
      : values(weight.data<T>() + (is_mirrored ? (weight.sizes[0] - 1) * weight.strides[0] : 0)),
        taps(weight.sizes[0]),
        in_channels(weight.sizes[1]),
        columns(weight.sizes[2]),
        tap_stride(is_mirrored ? -weight.strides[0] : weight.strides[0]),
        depth_stride(weight.strides[1]),
        column_stride(weight.strides[2]) {}

  __device__ __forceinline__ T at(int tap, int input, int column) const {
    return values[tap * tap_stride + input * depth_stride + column * column_stride];
  }

  // Returns one pack of input channels for a tap and an output channel. Whatever lies beyond the
  // weights is zero.
  __device__ __forceinline__ uint4 pack(int tap, int pack_index, int column) const {
    constexpr int kWidth = kMaxLoadBytes / sizeof(T);
    alignas(kMaxLoadBytes) T elements[kWidth];
    for (int k = 0, input = pack_index * kWidth; k < kWidth; ++k, ++input) {
      const bool exists = tap < taps && column < columns && input < in_channels;
      elements[k] = exists ? at(tap, input, column) : T(0.f);
    }
    return *reinterpret_cast<uint4*>(elements);
  }
};

// Stores `values` to the channels from `first` on of an output row, as far as it has them. It uses
// vector stores if the row's length keeps them aligned.
template <typename T, int Count>
__device__ __forceinline__ void store_columns(T* row, int first, int columns,
                                              const Working<T> (&values)[Count]) {
  constexpr int kWidth = Count * sizeof(T) < kMaxLoadBytes ? Count : kMaxLoadBytes / sizeof(T);
  struct alignas(kWidth * sizeof(T)) AlignedVector {
    T elements[kWidth];
  };
#pragma unroll
  for (int c = 0; c < Count; c += kWidth) {
    AlignedVector vector;
    for (int i = 0; i < kWidth; ++i) vector.elements[i] = T(values[c + i]);
    if (columns % kWidth == 0) {
      if (first + c < columns) *reinterpret_cast<AlignedVector*>(row + first + c) = vector;
      continue;
    }
    for (int i = 0; i < kWidth; ++i) {
      if (first + c + i < columns) row[first + c + i] = vector.elements[i];
    }
  }
}

}  // namespace cvops::cuda

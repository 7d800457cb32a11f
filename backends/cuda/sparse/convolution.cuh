// The arguments and the epilogue that the two implicit GEMM kernels share. A pack is 16 bytes of
// one row's channels, and `columns` counts the output channels. common/sparse/README.md gives an
// overview.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"
#include "cuda/sparse/weights.cuh"

namespace cvops::cuda {

// The GEMM's A operand: `in_rows` rows of features, and the rulebook that indexes them.
struct GatherSource {
  const uint4* features;
  const int* rulebook;
  int in_rows;
};

// Launches the search for duplicate sites, for the gradient of a submanifold layer's features. It
// returns a flag in device memory. If that is not 0, the gradient must gather from `second_source`.
const int* handle_duplicate_sites(const Context& context, const Tensor& features,
                                  const Tensor& rulebook, const Tensor& owners,
                                  GatherSource& second_source);

// What happens to a sum before it is stored: leaky_relu(sum * scale + shift + residual). Each
// pointer may be null. prepare.cuh fills in the scales, the shifts and the votes.
template <typename T>
struct Epilogue {
  const T* residual = nullptr;  // Its rows are padded to whole, aligned packs.
  int residual_stride = 0;
  Working<T> negative_slope = 1;
  const Working<T>*scales = nullptr, *shifts = nullptr;  // These are padded to whole tiles.
  // A byte for each block that has compared indices, which is set if it saw a difference.
  const uint4* stale_votes = nullptr;
  int vote_packs = 0;

  // Whether the rulebook was built for other indices. The whole warp must call this.
  __device__ __forceinline__ bool is_stale() const {
    const uint4 votes = lane_id() < vote_packs ? __ldg(stale_votes + lane_id()) : uint4{};
    return ballot(votes.x | votes.y | votes.z | votes.w);
  }

  __device__ __forceinline__ Working<T> activated(Working<T> value) const {
    return !(value < 0) ? value : negative_slope == 0 ? 0 : value * negative_slope;
  }
};

template <typename T>
struct Convolution {
  // The kernel reads the second source if *duplicate_sites is not 0, and only then is it filled in.
  // The choice is made on the device so that the host need not synchronise.
  GatherSource gather_sources[2];
  const int* duplicate_sites;
  const int* order;
  T* output;
  int64_t rows;
  int packs, taps, columns;
  Groups groups;
  bool is_mirrored;
  Epilogue<T> epilogue;
  const uint4* weights;  // in the layout of the kernel, from prepare.cuh

  __device__ __forceinline__ const GatherSource& gather_source() const {
    return gather_sources[duplicate_sites && __ldg(duplicate_sites)];
  }

  // The packs of a row that a tile of output channels reads, which are all unless there are groups.
  __device__ __forceinline__ int first_pack_of(int column) const {
    return groups.first_pack(column, kMaxLoadBytes / sizeof(T));
  }
  int band_packs(int tile_columns) const {
    return groups.band_packs(tile_columns, kMaxLoadBytes / sizeof(T));
  }

  // Returns the output row at this position of `order`, or -1 if there is none.
  __device__ __forceinline__ int row_at(int64_t position) const {
    // The load has no branch around it, so that a thread can have several in flight.
    unsigned row = min(position, rows - 1);
    if (order) row = __ldg(order + row);
    return position < rows && row < rows ? int(row) : -1;
  }

  // Applies the epilogue to a lane's sums for one row, and stores those that the row has channels
  // for. They are `Vectors` runs of `Width` channels, which start `Spacing` apart from `first` on.
  template <int Spacing, int Vectors, int Width>
  __device__ __forceinline__ void finish_row(int row, int first,
                                             Working<T> (&sums)[Vectors][Width]) const {
    struct alignas(Width * sizeof(T)) Stored {
      T at[Width];
    };
    struct alignas(kMaxLoadBytes) Factors {
      Working<T> at[Width];
    };
    if (epilogue.scales) {
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        const int column = first + v * Spacing;
        const Factors scales = *reinterpret_cast<const Factors*>(epilogue.scales + column),
                      shifts = *reinterpret_cast<const Factors*>(epilogue.shifts + column);
        for (int i = 0; i < Width; ++i) sums[v][i] = fma(sums[v][i], scales.at[i], shifts.at[i]);
      }
    }
    if (epilogue.residual) {
      const T* residual = epilogue.residual + int64_t(row) * epilogue.residual_stride;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        // The clamp keeps a branch from coming between the loads.
        const int column = min(first + v * Spacing, epilogue.residual_stride - Width);
        const Stored terms = *reinterpret_cast<const Stored*>(residual + column);
        for (int i = 0; i < Width; ++i) sums[v][i] += Working<T>(terms.at[i]);
      }
    }
    if (epilogue.negative_slope != 1) {
#pragma unroll
      for (auto& vector : sums) {
        for (Working<T>& sum : vector) sum = epilogue.activated(sum);
      }
    }
    T* target = output + int64_t(row) * columns + first;
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      const int left = columns - first - v * Spacing;
      Stored vector;
      for (int i = 0; i < Width; ++i) vector.at[i] = T(sums[v][i]);
      if (columns % Width == 0) {
        // A streaming store keeps the results from evicting the features, which are read again.
        using Words = std::conditional_t<sizeof(Stored) == 8, uint2, uint4>;
        if (left > 0)
          __stcs(reinterpret_cast<Words*>(target + v * Spacing), reinterpret_cast<Words&>(vector));
        continue;
      }
      for (int i = 0; i < Width; ++i) {
        if (i < left) target[v * Spacing + i] = vector.at[i];
      }
    }
  }
};

}  // namespace cvops::cuda

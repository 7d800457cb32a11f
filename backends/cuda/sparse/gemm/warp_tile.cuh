// A warp's part of a matrix product whose operands are in shared memory: several tiles of
// tensor_cores.cuh along each side. A step covers four words of depth for each of four lanes, which
// is 32 16-bit values or 16 of float32.
#pragma once

#include "cuda/core/tensor_cores.cuh"
#include "cuda/core/warp.cuh"
#include "cuda/core/warpgroup.cuh"

namespace cvops::cuda {

// How float32 is multiplied. The 16-bit types always use tensor cores.
enum class Float32Product { kFma, kThreeTf32, kOneTf32 };

inline Float32Product choose_float32_product(const Context& context, bool allows_tf32) {
  if (allows_tf32 && compiled_architecture(context) >= 80) return Float32Product::kOneTf32;
  return has_fast_tf32(context) ? Float32Product::kThreeTf32 : Float32Product::kFma;
}

// Whether kernels on warp tiles are compiled for a dtype. Hopper has wgmma for the 16-bit ones.
template <typename T>
constexpr bool kHasWarpTiles =
    std::is_same_v<T, float> || (kHasTensorCores<T> && !CVOPS_HAS_WARPGROUPS);

// The same for the host, about the code that the device has loaded.
template <typename T>
bool has_warp_tiles(const Context& context) {
  if (sizeof(T) > 2) return std::is_same_v<T, float>;
  return !warpgroup::are_available(context) &&
         (std::is_same_v<T, Half> || compiled_architecture(context) >= 80);
}

// Loads four matrices of 8 rows by 16 bytes (ldmatrix), whose rows lanes 8 i to 8 i + 7 point to.
// Lane 4 g + t gets word t of row g of each, or the same of its transpose as 16-bit values.
template <bool IsTransposed = false>
__device__ __forceinline__ void load_matrices(unsigned row, unsigned& first, unsigned& second,
                                              unsigned& third, unsigned& fourth) {
#define CVOPS_LDMATRIX(suffix)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)                       \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (IsTransposed) {
    CVOPS_LDMATRIX(".trans");
  } else {
    CVOPS_LDMATRIX("");
  }
#undef CVOPS_LDMATRIX
}

// Which accumulators a lane holds, as the g and t of tensor_cores.cuh.
struct LanePlace {
  int g, t;
};

template <typename T, int RowTiles, int ColumnTiles>
struct WarpTile {
  static constexpr int kWords = 4;
  struct Fragments {
    unsigned upper[RowTiles][kWords], lower[RowTiles][kWords], columns[ColumnTiles][kWords];
  };

  Float32Product product;
  float sums[RowTiles][ColumnTiles][4] = {};

  __device__ __forceinline__ bool uses_fma() const {
    return !kHasTensorCores<T> || (sizeof(T) == 4 && product == Float32Product::kFma);
  }

  // The caller must then compute its NaN again, as kUses3xTf32 explains.
  __device__ __forceinline__ bool uses_3xtf32() const {
    return kUses3xTf32<T> && product == Float32Product::kThreeTf32;
  }

  // With FMA, a lane shares its rows with one neighbour and its columns with another, which halves
  // the cost of reading shared memory.
  __device__ __forceinline__ LanePlace place() const {
    const int lane = lane_id();
    if (uses_fma()) return {lane / 8 * 2 + lane / 2 % 2, lane / 4 % 2 * 2 + lane % 2};
    return {lane / 4, lane % 4};
  }

  // Adds one step on tensor cores, to the tiles of rows for which `is_used(tile)` holds.
  template <typename IsUsed>
  __device__ __forceinline__ void add(const Fragments& fragments, IsUsed is_used) {
    if constexpr (kUses3xTf32<T>) {
      if (!uses_3xtf32()) return add_tf32(fragments, is_used);
    }
    if constexpr (kHasTensorCores<T>) {
      MmaOperand<T> columns[ColumnTiles][kWords];
      for (int j = 0; j < ColumnTiles; ++j) {
        for (int w = 0; w < kWords; ++w) columns[j][w] = fragments.columns[j][w];
      }
#pragma unroll
      for (int i = 0; i < RowTiles; ++i) {
        if (!is_used(i)) continue;
        MmaOperand<T> upper[kWords], lower[kWords];
        for (int w = 0; w < kWords; ++w)
          upper[w] = fragments.upper[i][w], lower[w] = fragments.lower[i][w];
#pragma unroll
        for (int j = 0; j < ColumnTiles; ++j) mma(sums[i][j], upper, lower, columns[j]);
      }
    }
  }

 private:
  // Tensor cores would truncate their operands, which would bias every product toward zero.
  __device__ __forceinline__ static unsigned rounded_to_tf32(unsigned word) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return word;
  }

  template <typename IsUsed>
  __device__ __forceinline__ void add_tf32(Fragments f, IsUsed is_used) {
    for (auto& words : f.columns) {
      for (unsigned& word : words) word = rounded_to_tf32(word);
    }
#pragma unroll
    for (int i = 0; i < RowTiles; ++i) {
      if (!is_used(i)) continue;
#pragma unroll
      for (int w = 0; w < kWords; w += 2) {
        const unsigned a[] = {rounded_to_tf32(f.upper[i][w]), rounded_to_tf32(f.lower[i][w]),
                              rounded_to_tf32(f.upper[i][w + 1]),
                              rounded_to_tf32(f.lower[i][w + 1])};
#pragma unroll
        for (int j = 0; j < ColumnTiles; ++j) {
          float (&c)[4] = sums[i][j];
          asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
              "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(f.columns[j][w]),
                "r"(f.columns[j][w + 1]));
        }
      }
    }
  }
};

}  // namespace cvops::cuda

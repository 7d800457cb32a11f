// Load balancing for hot tiles: those that far more bins touch than is usual, as happens under
// padding boxes or many copies of one box.
//
// One block would still be working on such a tile long after the others had finished. So it only
// adds the tile to a list. A second launch splits each listed tile among n blocks, much as split-K
// does in a GEMM: each takes every nth group of bins, and the last to finish adds up the partial
// sums in a fixed order. Which tiles are hot, and n, depend only on the boxes, so results still
// repeat bit for bit.
#pragma once

#include "cuda/roi/index.cuh"

namespace cvops::cuda {

// The work of one block: split number `split` out of `splits` of a tile.
struct TileTask {
  int tile, split, splits;
  // The tile's position in the list of hot tiles.
  int list_index;

  // Returns the mask of the bits in each bitmap word that belong to this split.
  __device__ BitmapWord groups() const {
    BitmapWord every_nth = 1;
    for (int width = splits; width < kGroupsPerWord; width *= 2) every_nth |= every_nth << width;
    return every_nth << split;
  }
};

struct HotTiles {
  // A tile is hot if it has more than kMinHotGroups groups of bins, and more than the
  // fraction tiles_per_bitmap / kMaxTiles of the index's coverage. Tiles that share a bitmap count
  // each other's groups, so all tiles' counts add up to at most tiles_per_bitmap times the
  // coverage. There are therefore at most kMaxTiles hot tiles.
  static constexpr int kMinHotGroups = 192, kMaxTiles = 1024;

  // `tiles` lists the `count` hot tiles. `arrivals` is (slices, slots) and counts finished blocks,
  // and `partial_sums` is (slices, slots, the sums of one block).
  int *count = nullptr, *tiles = nullptr, *arrivals = nullptr;
  void* partial_sums = nullptr;
  // A slot is the room for one block's partial sums, so `slots` limits the splits of all hot tiles
  // together. It is 0 if there are too few bins for any tile to be hot.
  int slots, tiles_per_bitmap;

  HotTiles(const roi::Shape& shape, const BinIndex& index)
      : slots(shape.bins() > kMinHotGroups * kBinsPerGroup ? std::min(shape.bins() / 64, 256) : 0),
        tiles_per_bitmap(ceil_div<int64_t>(index.tiles, index.bitmap_count)) {}

  int split_blocks(const BinIndex& index) const {
    return slots ? std::clamp<int64_t>(index.tiles, slots, kMaxTiles) : 0;
  }

  __device__ bool is_hot(const BinIndex& index, int groups) const {
    return groups > kMinHotGroups &&
           double(groups) * kMaxTiles > double(*index.coverage) * tiles_per_bitmap;
  }

  __device__ void list(int tile) const {
    if (blockIdx.y == 0 && threadIdx.x == 0) tiles[atomicAdd(count, 1)] = tile;
  }

  // Returns this block's task in the second launch. The tile is -1 if the block is not needed.
  __device__ TileTask task_of_split_block() const {
    const int listed = *count;
    if (listed == 0) return {-1};
    int splits = 1;
    while (splits < kGroupsPerWord && 2 * splits * listed <= slots) splits *= 2;
    const int list_index = blockIdx.x / splits;
    return {list_index < listed ? tiles[list_index] : -1, int(blockIdx.x % splits), splits,
            list_index};
  }

  // Combines the splits of a tile. Each thread has Count sums, and sum(i) is a reference to one. It
  // returns true in the one block that then holds the whole tile's sums.
  template <typename A, int Threads, int Count, typename Sum>
  __device__ __forceinline__ bool merge(const TileTask& task, const Sum& sum) const {
    if (task.splits == 1) return true;
    const int64_t first_slot = blockIdx.y * slots + task.list_index * task.splits;
    A* thread_sums = static_cast<A*>(partial_sums) + first_slot * Count * Threads + threadIdx.x;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      thread_sums[(task.split * Count + i) * Threads] = sum(i), sum(i) = 0;
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 &&
                          atomicAdd(arrivals + first_slot, 1) == task.splits - 1)) {
      return false;
    }
    __threadfence();
#pragma unroll 1
    for (int split = 0; split < task.splits; ++split, thread_sums += Count * Threads) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sum(i) += __ldcg(thread_sums + i * Threads);
    }
    return true;
  }
};

}  // namespace cvops::cuda

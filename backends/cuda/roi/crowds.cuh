// Tiles that far more bins touch than is usual, as under padding or many copies of one box.
//
// One block would work on such a tile long after the rest had ended. So it only lists the tile, and
// in a second launch several helpers take a part each: every nth octet of bins. The last to finish
// adds up the parts in their order. Which tiles are crowded, and in how many parts, depends on the
// boxes alone, so results still repeat bit for bit.
#pragma once

#include "cuda/roi/index.cuh"

namespace cvops::cuda {

// What a block gathers.
struct Share {
  int tile, part, parts;
  int place;  // of the tile in the list

  // The octets of each word that are this part's.
  __device__ Marks octets() const {
    Marks every_nth = 1;
    for (int width = parts; width < kOctetsAWord; width *= 2) every_nth |= every_nth << width;
    return every_nth << part;
  }
};

struct Crowds {
  // A crowded tile has more octets than this, and more than 1 / kMaxTiles of the coverage.
  static constexpr int kFewOctets = 192, kMaxTiles = 1024;

  // `arrivals` is (slices, slots) and `partial_sums` (slices, slots, a block's sums).
  int *count = nullptr, *tiles = nullptr, *arrivals = nullptr;
  void* partial_sums = nullptr;
  int slots, tiles_a_set;

  Crowds(const roi::Shape& shape, const BinIndex& index)
      : slots(shape.bins() > kFewOctets * kOctet ? std::min(shape.bins() / 64, 256) : 0),
        tiles_a_set(ceil_div<int64_t>(index.tiles, index.sets)) {}

  int helpers(const BinIndex& index) const {
    return slots ? std::clamp<int64_t>(index.tiles, slots, kMaxTiles) : 0;
  }

  __device__ bool is_crowded(const BinIndex& index, int octets) const {
    return octets > kFewOctets &&
           double(octets) * kMaxTiles > double(*index.coverage) * tiles_a_set;
  }

  __device__ void list(int tile) const {
    if (blockIdx.y == 0 && threadIdx.x == 0) tiles[atomicAdd(count, 1)] = tile;
  }

  // The tile is -1 for a helper that is not needed.
  __device__ Share share_of_helper() const {
    const int listed = *count;
    if (listed == 0) return {-1};
    int parts = 1;
    while (parts < kOctetsAWord && 2 * parts * listed <= slots) parts *= 2;
    const int place = blockIdx.x / parts;
    return {place < listed ? tiles[place] : -1, int(blockIdx.x % parts), parts, place};
  }

  // Each thread has Count sums, sum(i). Returns whether they are now the whole tile's.
  template <typename A, int Threads, int Count, typename Sum>
  __device__ __forceinline__ bool merge(const Share& share, const Sum& sum) const {
    if (share.parts == 1) return true;
    const int64_t first_slot = blockIdx.y * slots + share.place * share.parts;
    A* own = static_cast<A*>(partial_sums) + first_slot * Count * Threads + threadIdx.x;
#pragma unroll
    for (int i = 0; i < Count; ++i) own[(share.part * Count + i) * Threads] = sum(i), sum(i) = 0;
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 &&
                          atomicAdd(arrivals + first_slot, 1) == share.parts - 1)) {
      return false;
    }
    __threadfence();
#pragma unroll 1
    for (int part = 0; part < share.parts; ++part, own += Count * Threads) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sum(i) += __ldcg(own + i * Threads);
    }
    return true;
  }
};

}  // namespace cvops::cuda

// The adjoint of bilinear sampling, for samples that crowd on a map. It serves deformable
// attention, DCNv3 and deformable convolution.
//
// Each sample adds a weighted row of gradients to its four corners, and the atomics are the
// bottleneck. So a block first sorts a chunk of samples by cell, in shared memory. Going through
// them in that order, it sums in registers and issues atomics only for the pixels that it leaves
// behind.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/core/rows.cuh"

namespace cvops::cuda::scattering {

// The larger the chunk, the more of its samples share a cell. This one fills 40 of the 48 KiB of
// shared memory.
constexpr int kThreads = 512, kSamplesPerThread = 4, kChunk = kThreads * kSamplesPerThread;
// A cell is the square between four pixel centres. Its bin in the counting sort is given by its
// coordinates modulo these sizes. Cells that share a bin may interleave, which only costs atomics.
constexpr int kBinRows = 64, kBinColumns = 64, kBins = kBinRows * kBinColumns;

// The channels-last sums that the samples are added to. They have fewer than 2^31 elements, as do
// the gradients.
struct Map {
  float* sums;
  int height, width;
  unsigned pixel_stride;
};

// A sample, which adds weight * bilinear weight * (the gradients' row `source`) to each corner.
struct Splat {
  bool exists;      // If true, a corner is on the map. If false, the rest is ignored.
  int row, column;  // These locate the top left corner, and may be -1.
  float frac_y, frac_x, weight;
  int source;
};

// A sorted sample. Of its two upper corners, one has an even index in the map and one an odd. The
// sums are kept by that parity, so that a step to the next cell leaves one column's in place.
//
// If only one of the cell's columns is on the map, it serves as both.
struct alignas(16) Record {
  float upper_weight, lower_weight, even_share;
  int pixel;  // This is the upper corner in the first column, and is negative above the map.
};

// A chunk in shared memory. It holds the bins during the sort, and afterwards `size` samples in
// sorted order.
struct Chunk {
  union {
    alignas(16) int bins[kBins];
    Record records[kChunk];
  };
  unsigned sources[kChunk];  // Each is 2 * source, plus 1 if both columns are on the map.
  int size;
};

// Replaces the bins' counts by their exclusive scan, and sets the chunk's size.
__device__ inline void scan_bins(Chunk& chunk) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage temp_storage;
  constexpr int kBinsPerThread = kBins / kThreads;
  int* bins = chunk.bins + threadIdx.x * kBinsPerThread;
  int counts[kBinsPerThread], total;
  for (int i = 0; i < kBinsPerThread; ++i) counts[i] = bins[i];
  Scan(temp_storage).ExclusiveSum(counts, counts, total);
  for (int i = 0; i < kBinsPerThread; ++i) bins[i] = counts[i];
  if (threadIdx.x == 0) chunk.size = total;
}

// Sorts the Splats locate(0) to locate(kChunk - 1) by cell, with a counting sort. All threads of
// the block must call this.
template <typename Locate>
__device__ __forceinline__ void sort_chunk(Chunk& chunk, const Map& map, Locate locate) {
  for (int i = threadIdx.x; i < kBins; i += kThreads) chunk.bins[i] = 0;
  Record records[kSamplesPerThread];
  unsigned sources[kSamplesPerThread];
  int bins[kSamplesPerThread], slots[kSamplesPerThread];
#pragma unroll
  for (int k = 0; k < kSamplesPerThread; ++k) {
    const Splat s = locate(k * kThreads + threadIdx.x);
    const bool has_left = s.column >= 0, has_right = s.column + 1u < map.width;
    const int pixel = unsigned(s.row) * map.width + max(s.column, 0);
    const float weight = s.weight * (!has_left ? s.frac_x : !has_right ? 1 - s.frac_x : 1);
    const float share = !(has_left && has_right) ? 1 : pixel & 1 ? s.frac_x : 1 - s.frac_x;
    records[k] = {weight * (1 - s.frac_y), weight * s.frac_y, share, pixel};
    sources[k] = 2u * s.source + (has_left && has_right);
    const int bin = (s.row + 1u) % kBinRows * kBinColumns + (s.column + 1u) % kBinColumns;
    bins[k] = s.exists ? bin : -1;
  }
  __syncthreads();
  for (int k = 0; k < kSamplesPerThread; ++k) {
    if (bins[k] >= 0) slots[k] = atomicAdd(&chunk.bins[bins[k]], 1);
  }
  __syncthreads();
  scan_bins(chunk);
  __syncthreads();
  for (int k = 0; k < kSamplesPerThread; ++k) {
    if (bins[k] >= 0) slots[k] += chunk.bins[bins[k]];
  }
  __syncthreads();  // The records are about to overwrite the bins.
  for (int k = 0; k < kSamplesPerThread; ++k) {
    if (bins[k] >= 0) chunk.records[slots[k]] = records[k], chunk.sources[slots[k]] = sources[k];
  }
  __syncthreads();
}

// How a lane group shares Layout::kChannels channels: each of kLanes lanes has kPacks packs of
// kWidth channels, kStep apart. An atomic instruction should fill the sectors that it touches, so
// without vector atomics eight lanes take adjacent channels.
template <typename Layout>
struct AtomicLayout {
#if __CUDA_ARCH__ >= 900
  static constexpr int kLanes = Layout::kLanes, kWidth = Layout::kWidth;
#else
  static constexpr int kLanes = kSectorBytes / sizeof(float), kWidth = 1;
#endif
  static constexpr int kStep = kLanes * kWidth, kPacks = Layout::kChannels / kStep;
};

// One lane's sums for a pixel and the one below it.
template <typename Lanes>
class ColumnSums {
 public:
  // The map points at the lane's first channel, and only `channels` exist from there on.
  __device__ ColumnSums(const Map& map, int channels) : map_(map), channels_(channels) {}

  // Flushes the sums with atomics if they are another pixel's.
  __device__ __forceinline__ void move_to(int pixel) {
    const bool moves = pixel != pixel_;
    for (int row = 0; row < 2; ++row) {
      const unsigned flushed = pixel_ + unsigned(row * map_.width);
      if (moves & (flushed < map_.height * map_.width)) flush(flushed, sums_[row]);
      for (auto& pack : sums_[row]) {
        for (float& sum : pack) sum = moves ? 0 : sum;
      }
    }
    pixel_ = pixel;
  }

  __device__ __forceinline__ void finish() { move_to(kNowhere); }

  template <typename Row>
  __device__ __forceinline__ void add(const Record& record, float share,
                                      const Row (&grad)[Lanes::kPacks]) {
    const float weights[] = {record.upper_weight * share, record.lower_weight * share};
    for (int row = 0; row < 2; ++row) {
      for (int pack = 0; pack < Lanes::kPacks; ++pack) {
        for (int i = 0; i < Lanes::kWidth; ++i) sums_[row][pack][i] += weights[row] * grad[pack][i];
      }
    }
  }

 private:
  // Neither this pixel nor the one below it is on any map.
  static constexpr int kNowhere = INT_MIN;

  __device__ __forceinline__ void flush(unsigned pixel,
                                        const float (&sums)[Lanes::kPacks][Lanes::kWidth]) const {
    float* const target =
        Pack<float, Lanes::kWidth>::at(map_.sums, pixel * (map_.pixel_stride / Lanes::kWidth));
#pragma unroll
    for (int pack = 0; pack < Lanes::kPacks; ++pack) {
      if (pack > 0 && pack * Lanes::kStep >= channels_) break;
      atomic_add(target + pack * Lanes::kStep, sums[pack]);
    }
  }

  Map map_;
  int channels_;
  int pixel_ = kNowhere;
  float sums_[2][Lanes::kPacks][Lanes::kWidth] = {};
};

// Adds a sorted chunk's terms to the map, for the channels from `begin` to `end`. grads_of(channel)
// points at that channel in the gradients' first row, and their rows are `row_stride` apart. Each
// lane group takes an equal range of the records, with its lanes along the channels.
template <typename Layout, typename Grads>
__device__ __forceinline__ void add_chunk(const Chunk& chunk, const Map& map, int begin, int end,
                                          unsigned row_stride, Grads grads_of) {
  using Lanes = AtomicLayout<Layout>;
  using T = std::decay_t<decltype(*grads_of(0))>;
  using Row = Pack<T, Lanes::kWidth>;
  constexpr int kInFlight = 4;  // This many rows are loaded before any is used.
  // The count is odd, so that the groups of a warp read different shared memory banks.
  const int records_per_group = ceil_div(chunk.size, kThreads / Lanes::kLanes) | 1;
  const int first = threadIdx.x / Lanes::kLanes * records_per_group,
            last = min(first + records_per_group, chunk.size) - 1;
#pragma unroll 1
  for (int channel = begin + threadIdx.x % Lanes::kLanes * Lanes::kWidth; channel < end;
       channel += Layout::kChannels) {
    const Map own{map.sums + channel, map.height, map.width, map.pixel_stride};
    const T* grads[Lanes::kPacks];
    for (int pack = 0; pack < Lanes::kPacks; ++pack)
      grads[pack] = grads_of(min(channel + pack * Lanes::kStep, end - Lanes::kWidth));
    ColumnSums<Lanes> even(own, end - channel), odd = even;
#pragma unroll 1
    for (int i = first; i <= last; i += kInFlight) {
      unsigned sources[kInFlight];
      Row rows[kInFlight][Lanes::kPacks];
      for (int k = 0; k < kInFlight; ++k) {
        sources[k] = chunk.sources[min(i + k, last)];
        for (int pack = 0; pack < Lanes::kPacks; ++pack)
          rows[k][pack] =
              Row::load(Row::at(grads[pack], sources[k] / 2 * (row_stride / Lanes::kWidth)));
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + k > last) break;
        const Record record = chunk.records[i + k];
        const int left = record.pixel, right = left + sources[k] % 2;
        even.move_to(left & 1 ? right : left);
        odd.move_to(left & 1 ? left : right);
        even.add(record, record.even_share, rows[k]);
        odd.add(record, 1 - record.even_share, rows[k]);
      }
    }
    even.finish();
    odd.finish();
  }
}

}  // namespace cvops::cuda::scattering

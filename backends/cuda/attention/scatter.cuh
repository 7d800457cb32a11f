// The scatter that gives deformable attention, DCNv3 and DCNv4 the gradient of their features.
//
// Each point adds weight * bilinear weight * grad_output[query] to its four corners. A block takes
// a chunk of one level's points, and merges their atomics as cell_sort.cuh describes.
#pragma once

#include "cuda/attention/cell_sort.cuh"
#include "cuda/attention/problem.cuh"
#include "cuda/core/copy.h"

namespace cvops::cuda::scattering {

// The larger the chunk, the more of its points share a cell. This one fills 40 of the 48 KiB of
// shared memory.
constexpr int kPointsPerThread = 5, kChunk = kThreads * kPointsPerThread;

// A chunk in shared memory. It holds the bins during the sort, and afterwards a record for each
// point, in sorted order. `size` counts those records.
struct Chunk {
  union {
    alignas(16) int bins[kBins];
    PointRecord<float> records[kChunk];
  };
  int size;
};

struct QueryPoint {
  int query;
  Cell<float> cell;
  float weight;
};

// Sorts one chunk's points by cell with a counting sort, and drops those outside the map.
// locate(position, point) returns a QueryPoint for the query at that position in the order of
// processing. All threads of the block must call this.
template <typename Locate>
__device__ __forceinline__ void sort_chunk(Chunk& chunk, const Sizes& p, int chunk_index,
                                           Locate locate) {
  PointRecord<float> records[kPointsPerThread];
  int bins[kPointsPerThread], slots[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const int i = chunk_index * kChunk + k * kThreads + threadIdx.x,
              last = p.queries * p.points - 1;
    const auto [query, cell, weight] = locate(min(i, last) / p.by_points, i % p.by_points);
    records[k] = PointRecord<float>::of(cell, weight, query);
    bins[k] = cell.inside && i <= last ? bin_of(cell.row, cell.column) : -1;
  }
  const int size = sort_by_bin(chunk.bins, bins, slots);
  if (threadIdx.x == 0) chunk.size = size;
  for (int k = 0; k < kPointsPerThread; ++k) {
    if (bins[k] >= 0) chunk.records[slots[k]] = records[k];
  }
  __syncthreads();
}

// Accumulates one lane's channels for the four corners of the current cell, and flushes them with
// atomics when the cell changes.
template <typename Lanes>
class CellSums {
 public:
  static constexpr int kPacks = Lanes::kPacks, kWidth = Lanes::kWidth;

  // `target` points at the lane's first channel of the level's first pixel, and `channels` exist
  // from there on.
  __device__ CellSums(float* target, int channels, unsigned row_stride, Level level)
      : target_(target), channels_(channels), step_(row_stride / kWidth), level_(level) {}

  template <typename T>
  __device__ __forceinline__ void add(PointRecord<float> point,
                                      const Pack<T, kWidth> (&grad)[kPacks]) {
    const float top = floorf(point.y), left = floorf(point.x);
    if (top != top_ || left != left_) move_to(top, left);
    for (int c = 0; c < kCorners; ++c) {
      const float factor =
          point.weight * attention::bilinear_weight(c, point.y - top, point.x - left);
      for (int pack = 0; pack < kPacks; ++pack) {
        for (int i = 0; i < kWidth; ++i) sums_[c][pack][i] += factor * grad[pack][i];
      }
    }
  }

  __device__ __forceinline__ void finish() { move_to(kNoCell, kNoCell); }

 private:
  // A cell at this row and column has no corner on the map, so leaving it flushes nothing.
  static constexpr float kNoCell = -3;

  // After one step to the right, the right corners become the left ones, and are not flushed yet.
  __device__ __forceinline__ void move_to(float top, float left) {
    const bool moves_right = top == top_ && left == left_ + 1;
    for (int c = 0; c < kCorners; ++c) {
      const unsigned row = int(top_) + c / 2, column = int(left_) + c % 2;
      if (row < level_.height && column < level_.width && !(moves_right && c % 2)) {
        Lanes::add(Pack<float, kWidth>::at(target_, (row * level_.width + column) * step_),
                   sums_[c], channels_);
      }
      for (int pack = 0; pack < kPacks; ++pack) {
        for (int i = 0; i < kWidth; ++i)
          sums_[c][pack][i] = moves_right && c % 2 == 0 ? sums_[c | 1][pack][i] : 0;
      }
    }
    top_ = top;
    left_ = left;
  }

  float* target_;
  int channels_;
  unsigned step_;
  Level level_;
  float top_ = kNoCell, left_ = kNoCell;
  typename Lanes::Sums sums_[kCorners] = {};
};

// Adds a sorted chunk's terms to `target`. Each lane group takes an equal range of the records,
// with its lanes along the channels.
template <typename T, typename Layout>
__device__ __forceinline__ void add_chunk(const Chunk& chunk, const Sizes& p, Level level,
                                          const T* grads, float* target) {
  using Lanes = AtomicLayout<Layout>;
  using Row = Pack<T, Lanes::kWidth>;
  constexpr int kInFlight = 2;  // This many rows are loaded before any is used.
  // The count is odd, so that the groups of a warp read different shared memory banks.
  const int records_per_group = ceil_div(chunk.size, kThreads / Lanes::kLanes) | 1;
  const int first = threadIdx.x / Lanes::kLanes * records_per_group,
            end = min(first + records_per_group, chunk.size);
  for (int channel = Lanes::first_channel(); channel < p.channels; channel += Layout::kChannels) {
    CellSums<Lanes> sums(target + channel, p.channels - channel, p.row_stride, level);
    for (int i = first; i < end; i += kInFlight) {
      PointRecord<float> points[kInFlight];
      Row rows[kInFlight][Lanes::kPacks];
      for (int k = 0; k < kInFlight; ++k) {
        points[k] = chunk.records[min(i + k, end - 1)];
        const T* row = Row::at(grads + channel, points[k].query * (p.row_stride / Lanes::kWidth));
        for (int pack = 0; pack < Lanes::kPacks; ++pack) {
          const int offset = pack * Lanes::kStep;
          rows[k][pack] = Row::load_if(pack == 0 || offset < p.channels - channel, row + offset);
        }
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + k < end) sums.add(points[k], rows[k]);
      }
    }
    sums.finish();
  }
}

// Calls add(sums) with a zeroed float32 accumulator for the contiguous tensor `target`. A float32
// target is its own accumulator. For a 16-bit one, the sums are rounded into it afterwards.
template <typename Add>
void with_float32_accumulator(const Context& context, const Tensor& target, Add add) {
  const bool is_16_bit = target.dtype != Dtype::float32;
  Tensor sums =
      Tensor::dense(Dtype::float32, {target.numel()}, is_16_bit ? nullptr : target.address);
  context.allocate({&sums});
  fill_with_zeros(context, sums);
  add(sums);
  if (is_16_bit) convert_to_16_bits(context, sums, target);
}

}  // namespace cvops::cuda::scattering

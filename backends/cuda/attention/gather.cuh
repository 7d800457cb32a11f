// The gradient of deformable attention's `value` as a gather. It runs when there are few points per
// pixel, as in a decoder, or when the order of summation must be fixed.
//
// grad_value[pixel] is the sum of weight * bilinear weight * grad_output[query] over the points
// within one pixel of it. Scattering those terms would take an atomic for each corner and channel,
// into a zeroed float32 copy of `value`. Instead the points are sorted by cell (counting_sort.cuh),
// and each pixel sums the bins around it and is written once.
#pragma once

#include "cuda/attention/counting_sort.cuh"

namespace cvops::cuda::gathering {

using binning::Binning;

// Five small blocks per SM leave each thread the 96 registers that the gather needs.
constexpr int kThreads = 128, kBlocksPerMultiprocessor = 5;

// A tile of 2 x 2 pixels. Gathering them together reads each point 2.25 times instead of 4.
struct PixelTile {
  int top, left;
  bool exists;
};

// The indices of the records that can touch a tile, which are those in the 3 x 3 cells around it.
// Each row of cells is a contiguous range of records, and this presents the three as one sequence.
class NearbyRecords {
 public:
  __device__ NearbyRecords(const int* level_bins, Level level, PixelTile tile) {
    const int left = max(tile.left - 1, 0), right = min(tile.left + 2, level.width);
    int count = 0;
    for (int cell_row = 0; cell_row < 3; ++cell_row) {
      const int row = tile.top - 1 + cell_row;
      const bool exists = tile.exists && row >= 0 && row < level.height;
      const int begin = exists ? __ldg(level_bins + row * level.width + left) : 0;
      const int end = exists ? __ldg(level_bins + row * level.width + right) : 0;
      shifts_[cell_row] = begin - count;
      ends_[cell_row] = count += end - begin;
    }
  }

  __device__ int size() const { return ends_[2]; }
  __device__ int operator[](int i) const {
    return i + (i < ends_[0] ? shifts_[0] : i < ends_[1] ? shifts_[1] : shifts_[2]);
  }

 private:
  int ends_[3], shifts_[3];
};

// Adds the nearby records first, first + step, ... to the sums of the tile's four pixels.
template <typename T, int Width, typename A>
__device__ __forceinline__ void add_nearby_records(A (&sums)[kCorners][Width], PixelTile tile,
                                                   const NearbyRecords& nearby, int first, int step,
                                                   const PointRecord<A>* __restrict__ records,
                                                   const T* grads, unsigned row_stride) {
  using Row = Pack<T, Width>;
  // A row's address depends on a record, so several of each are loaded before any is used.
  constexpr int kInFlight = 3;
  for (int i = first; i < nearby.size(); i += kInFlight * step) {
    PointRecord<A> points[kInFlight];
    Row rows[kInFlight];
    for (int k = 0; k < kInFlight; ++k) {
      points[k] = records[nearby[min(i + k * step, nearby.size() - 1)]];
    }
    for (int k = 0; k < kInFlight; ++k) {
      rows[k] = Row::load(Row::at(grads, points[k].query * (row_stride / Width)));
    }
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = i + k * step < nearby.size();
      for (int pixel = 0; pixel < kCorners; ++pixel) {
        const A vertical = 1 - fabs(points[k].y - A(tile.top + pixel / 2));
        const A horizontal = 1 - fabs(points[k].x - A(tile.left + pixel % 2));
        // Other pixels are skipped, since multiplying by zero would spread a NaN in the gradient.
        const bool touches = exists & (vertical > 0) & (horizontal > 0);
        const A factor = points[k].weight * vertical * horizontal;
        for (int c = 0; c < Width; ++c) {
          sums[pixel][c] = touches ? sums[pixel][c] + factor * rows[k][c] : sums[pixel][c];
        }
      }
    }
  }
}

// Returns how many lane groups share a tile. Coarse levels get as many points as fine ones on far
// fewer pixels, so they get more groups, up to a warp, to leave each group a few dozen records.
template <typename Layout>
__device__ int groups_per_tile(const Binning& p, Level level) {
  constexpr float kRecordsPerGroup = 48;
  // A tile's nine cells hold 9 * queries * points / area records on average.
  const float records = 9.0f * p.queries * p.points, enough = kRecordsPerGroup * level.area();
  int groups = 1;
  while (groups * Layout::kLanes < kWarpSize && records > groups * enough) groups *= 2;
  return groups;
}

// Gathers the tiles of one level that fall to one warp. grad_output and grad_value point at the
// image and head, and `bins` points at the level's first bin.
template <typename T, typename Layout>
__device__ __forceinline__ void gather_tiles(const Binning& p, Level level, int groups, int warp,
                                             const int* bins,
                                             const PointRecord<Working<T>>* records,
                                             const T* grad_output, T* grad_value) {
  using A = Working<T>;
  // The number of lanes that share a tile is a power of two.
  const int lanes_per_tile = groups * Layout::kLanes,
            lane_in_tile = threadIdx.x % kWarpSize & (lanes_per_tile - 1);
  const unsigned tile_index =
      (warp * int64_t(kWarpSize) + threadIdx.x % kWarpSize) >> (__ffs(lanes_per_tile) - 1);
  const unsigned tiles_per_row = ceil_div(level.width, 2);
  const int top = tile_index / tiles_per_row * 2;
  const PixelTile tile{top, int(tile_index % tiles_per_row * 2), top < level.height};
  const NearbyRecords nearby(bins, level, tile);
  for (int base = 0; base < p.channels; base += Layout::kChannels) {
    const int channel = base + Layout::lane() * Layout::kWidth;
    A sums[kCorners][Layout::kWidth] = {};
    if (channel < p.channels) {
      add_nearby_records(sums, tile, nearby, lane_in_tile / Layout::kLanes, groups, records,
                         grad_output + channel, p.row_stride);
    }
    for (int distance = Layout::kLanes; distance < lanes_per_tile; distance *= 2) {
      for (auto& pixel_sums : sums) {
        for (A& sum : pixel_sums) sum += __shfl_xor_sync(kFullMask, sum, distance);
      }
    }
    const bool writes = lane_in_tile < Layout::kLanes && channel < p.channels;
    for (int pixel = 0; pixel < kCorners; ++pixel) {
      const int row = tile.top + pixel / 2, column = tile.left + pixel % 2;
      if (!writes || row >= level.height || column >= level.width) continue;
      const unsigned offset = (level.start + row * level.width + column) * p.row_stride + channel;
      Pack<T, Layout::kWidth>::store(grad_value + offset, sums[pixel]);
    }
  }
}

// Writes all of grad_value from the sorted records. A block serves one image and head. One or more
// lane groups take a tile of 2 x 2 pixels, with lanes along the channels, and combine their sums
// with shuffles.
//
// The level table is on the device, so the host can only estimate the blocks that a head needs, and
// their warps stride over the tiles of all levels. The last levels go first, because they are
// normally the coarsest and have the longest sums.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    gather_points(Binning p, int blocks_per_head, const int* bins,
                  const PointRecord<Working<T>>* records, const T* grad_output, T* grad_value) {
  const unsigned head = blockIdx.x % p.by_all_heads;
  const int64_t image = head / p.by_heads;
  const int thread = blockIdx.x / p.by_all_heads * kThreads + threadIdx.x;
  const int threads = blocks_per_head * kThreads;
  if (!load_levels(p)) return fill_with_nan(p, grad_value);
  grad_output += (image * p.queries * p.heads + head % p.by_heads) * p.channels;
  grad_value += (image * p.pixels * p.heads + head % p.by_heads) * p.channels;
  int warp = thread / kWarpSize, first_bin = (head + 1) * p.bins_per_head;
  for (int i = p.levels - 1; i >= 0; --i) {
    const Level level = shared_levels[i];
    first_bin -= level.area() + 1;
    const int groups = groups_per_tile<Layout>(p, level);
    const unsigned tiles = (level.height + 1u) / 2 * ((level.width + 1u) / 2);
    const int warps = ceil_div(tiles * groups, kWarpSize / Layout::kLanes);
    for (; warp < warps; warp += threads / kWarpSize) {
      gather_tiles<T, Layout>(p, level, groups, warp, bins + first_bin, records, grad_output,
                              grad_value);
    }
    warp -= warps;
  }
}

inline void write_value_gradient(const Context& context, const Inputs& in,
                                 const Tensor& grad_output, const Tensor& bins,
                                 const Tensor& records) {
  const Binning p(in);
  const Tensor& grad_value = in.value;
  dispatch_float_type(grad_value.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<T>(p.channels, {grad_value.address, grad_output.address}, [&](auto layout) {
      using Layout = decltype(layout);
      // Each lane group gets a few tiles or a few dozen points, to amortise a block's start.
      const int64_t groups = p.pixels / 12 + p.queries * p.points_per_query / 48 + 1;
      const int blocks_per_head = ceil_div(groups * Layout::kLanes, kThreads);
      launch(context, gather_points<T, Layout>,
             {p.batch * p.heads * blocks_per_head, kThreads, p.shared_bytes()}, p, blocks_per_head,
             bins.data<int>(), records.data<PointRecord<Working<T>>>(), grad_output.data<T>(),
             grad_value.data<T>());
    });
  });
}

}  // namespace cvops::cuda::gathering

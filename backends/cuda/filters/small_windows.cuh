// The mix, match and spread passes (see common/filters/windows.h) for the windows of CARAFE (5 x 5
// at scale 2) and PWC-Net (9 x 9 at scale 1). Their weights fit in a thread's registers, so these
// kernels read NCHW directly and need no channels-last copies. A block takes an 8 x 16 tile of
// coarse pixels, and streams the channels through shared memory a few at a time.
#pragma once

#include <algorithm>

#include "common/filters/windows.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda::small_windows {

constexpr int kTileRows = 8, kTileColumns = 16, kThreads = kTileRows * kTileColumns;
constexpr int kCellFloats = 4;  // A cell of a tile in shared memory is one float4.

// The `Scale` adjacent fine pixels of a row that belong to one coarse pixel, moved by one
// instruction.
template <typename T, int Scale>
struct PixelPack {
  static constexpr int kBytes = Scale * sizeof(T);
  using Word =
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, unsigned, uint16_t>>;
  Word word;

  __device__ __forceinline__ static PixelPack read_if(bool wanted, const T* maps, int64_t offset) {
    const Word* source = reinterpret_cast<const Word*>(maps) + offset;
    return {wanted ? __ldg(source) : Word{}};
  }
  __device__ __forceinline__ static void write(T* maps, int64_t offset,
                                               const float (&values)[Scale]) {
    PixelPack pack;
    for (int i = 0; i < Scale; ++i) reinterpret_cast<T*>(&pack)[i] = T(values[i]);
    __stcs(reinterpret_cast<Word*>(maps) + offset, pack.word);
  }
  __device__ __forceinline__ float operator[](int i) const {
    return reinterpret_cast<const T*>(this)[i];
  }
};

// Divides the work into tiles, and divides the channels too if there are fewer tiles than
// `blocks_wanted`.
struct Plan : Windows {
  FastDivisor by_channel_blocks, by_across;
  int64_t channel_block, tiles;  // channels per block, and tiles per group

  Plan(const Windows& w, int64_t blocks_wanted)
      : Windows(w), by_across(ceil_div(width, kTileColumns)) {
    // With fewer channels than this, a block spends longer reading the weights than using them.
    constexpr int kMinChannels = 32;
    tiles = int64_t(ceil_div(width, kTileColumns)) * ceil_div(height, kTileRows);
    const int64_t parts = ceil_div(blocks_wanted, tiles * groups);
    channel_block =
        std::max<int64_t>(ceil_div(channels, parts * kCellFloats) * kCellFloats, kMinChannels);
    by_channel_blocks = FastDivisor(channel_blocks());
    if (groups > INT_MAX || channels > INT_MAX) fail("the input needs more than 2^31 blocks");
  }
  int64_t channel_blocks() const { return std::max<int64_t>(ceil_div(channels, channel_block), 1); }
  Grid grid(int threads = kThreads) const {
    return {tiles * channel_blocks(), threads, 0, int(groups)};
  }
};

// The tile and the channels of this thread block.
struct Block {
  const Plan& p;
  int64_t group, first_plane;
  int channels, top, left;
  unsigned area;  // the pixels in a coarse map

  __device__ explicit Block(const Plan& p) : p(p), group(slice_of_block()) {
    const unsigned tile = blockIdx.x / p.by_channel_blocks;
    const int64_t skipped = blockIdx.x % p.by_channel_blocks * p.channel_block;
    first_plane = group * p.channels + skipped,
    channels = min(p.channels - skipped, p.channel_block);
    top = tile / p.by_across * kTileRows, left = tile % p.by_across * kTileColumns;
    area = p.height * p.width;
  }
  __device__ bool has(int y, int x) const {
    return (unsigned(y) < p.height) & (unsigned(x) < p.width);
  }
};

// Loads the block's tile and its halo into shared memory, with zeros outside the map. A cell holds
// one PixelPack for each of kChannels channels. The tile is double-buffered, and the loads for the
// next channels are in flight while the current ones are used.
template <typename T, int Size, int Scale, int Threads = kThreads>
class TileLoader {
 public:
  static constexpr int kChannels = kCellFloats / Scale, kColumns = kTileColumns + Size - 1;

  __device__ __forceinline__ TileLoader(const Block& block, const T* maps)
      : plane_(block.area * Scale),
        next_(maps + block.first_plane * plane_ * Scale),
        left_(block.channels) {
    for (int k = 0; k < kCellsPerThread; ++k) {
      const int cell = k * Threads + threadIdx.x;
      const int y = (block.top - Size / 2) * Scale + cell / kColumns;
      const int x = block.left - Size / 2 + cell % kColumns;
      const bool is_read = cell < kCells && y >= 0 && block.has(y / Scale, x);
      offsets_[k] = is_read ? y * block.p.width + x : -1;
    }
    load_next();
  }

  __device__ __forceinline__ const float4* advance() {
    __shared__ float4 tiles[2][kCellsPerThread * Threads];
    buffer_ ^= 1;
    for (int k = 0; k < kCellsPerThread; ++k) {
      const auto at = [&](int i) { return loaded_[k][i / Scale][i % Scale]; };
      tiles[buffer_][k * Threads + threadIdx.x] = {at(0), at(1), at(2), at(3)};
    }
    load_next();
    __syncthreads();
    return tiles[buffer_];
  }

 private:
  static constexpr int kCells = (kTileRows + Size - 1) * Scale * kColumns;
  static constexpr int kCellsPerThread = ceil_div(kCells, Threads);

  __device__ __forceinline__ void load_next() {
    for (int c = 0; c < kChannels; ++c, --left_, next_ += uint64_t(plane_) * Scale) {
      for (int k = 0; k < kCellsPerThread; ++k)
        loaded_[k][c] =
            PixelPack<T, Scale>::read_if((offsets_[k] >= 0) & (left_ > 0), next_, offsets_[k]);
    }
  }

  unsigned plane_;  // the number of PixelPacks in one map
  const T* next_;
  int left_, buffer_ = 0, offsets_[kCellsPerThread];
  PixelPack<T, Scale> loaded_[kCellsPerThread][kChannels];
};

// Calls body(row, column, values) for each cell of a Rows x Columns window.
template <int Rows, int Columns, int Pitch, typename Body>
__device__ __forceinline__ void for_each_cell(const float4* first, const Body& body) {
#pragma unroll
  for (int i = 0; i < Rows * Columns; ++i) {
    const float4 cell = first[i / Columns * Pitch + i % Columns];
    const float values[] = {cell.x, cell.y, cell.z, cell.w};
    body(i / Columns, i % Columns, values);
  }
}

// A thread's share of the tile: `Pixels` vertically adjacent coarse pixels, whose windows mostly
// overlap, and `Columns` columns of those windows.
template <int Size, int Pixels, int Columns = Size>
struct ThreadTile {
  static_assert(kTileRows % Pixels == 0 && Size % Columns == 0);
  static constexpr int kThreads = kTileRows / Pixels * kTileColumns * (Size / Columns);
  int row, column, first_tap;

  __device__ __forceinline__ ThreadTile()
      : row(threadIdx.x / kTileColumns * Pixels % kTileRows),
        column(threadIdx.x % kTileColumns),
        first_tap(Columns == Size ? 0
                                  : threadIdx.x / (kTileRows / Pixels * kTileColumns) * Columns) {}

  // Calls body(pixel, window row, window column - first_tap, values) for each of the thread's taps.
  template <typename Body>
  __device__ __forceinline__ void for_each_tap(const float4* tile, const Body& body) const {
    constexpr int kPitch = kTileColumns + Size - 1;
    for_each_cell<Size + Pixels - 1, Columns, kPitch>(tile + row * kPitch + column + first_tap,
                                                      [&](int i, int j, const float* values) {
      for (int pixel = 0; pixel < Pixels; ++pixel) {
        if (unsigned(i - pixel) < Size) body(pixel, i - pixel, j, values);
      }
    });
  }
};

// Computes the fine maps. A thread loads the weights of its fine pixels into registers once, and
// then applies them to each of the block's channels. At a scale of 1, spread is the same
// computation with mirrored weights, which `is_mirrored` selects.
template <typename T, int Size, int Scale, int Pixels,
          int Threads = ThreadTile<Size, Pixels>::kThreads>
__global__ __launch_bounds__(Threads, 3) void mix(const __grid_constant__ Plan p, const T* coarse,
                                                  const T* weights, T* fine, bool is_mirrored) {
  using Fine = PixelPack<T, Scale>;
  constexpr int kRadius = Size / 2;
  const Block block(p);
  if (block.group >= p.groups) return;
  const ThreadTile<Size, Pixels> thread_tile;
  TileLoader<T, Size, 1, Threads> loader(block, coarse);
  const int y = block.top + thread_tile.row, x = block.left + thread_tile.column;
  const int64_t plane = block.area * Scale, pixel = y * Scale * int64_t(p.width) + x;
  int64_t first = block.group * Size * Size * plane + pixel, down = Size * plane, across = plane;
  if (Scale == 1 && is_mirrored) {
    first += (Size * Size - 1) * plane - kRadius * (p.width + int64_t(1));
    down = p.width - down, across = 1 - across;
  }
  // In this kernel and the next, `a` indexes the thread's fine rows and `b` its fine columns.
  float taps[Size][Size][Pixels * Scale][Scale];
#pragma unroll
  for (int t = 0; t < Size * Size; ++t) {
    const int i = t / Size, j = t % Size;
    for (int a = 0; a < Pixels * Scale; ++a) {
      const int pixel_row = y + a / Scale;
      const Fine pack = Fine::read_if(
          block.has(pixel_row, x) & block.has(pixel_row + i - kRadius, x + j - kRadius), weights,
          first + i * down + j * across + a * p.width);
      for (int b = 0; b < Scale; ++b) taps[i][j][a][b] = pack[b];
    }
  }
  int64_t offset = block.first_plane * plane + pixel;
  CVOPS_NO_UNROLL for (int left = block.channels; left > 0; left -= kCellFloats) {
    float sums[kCellFloats][Pixels * Scale][Scale] = {};
    thread_tile.for_each_tap(loader.advance(),
                             [&](int pixel_row, int i, int j, const float* values) {
      for (int c = 0; c < kCellFloats; ++c) {
        for (int k = 0; k < Scale * Scale; ++k) {
          const int a = pixel_row * Scale + k / Scale, b = k % Scale;
          sums[c][a][b] += taps[i][j][a][b] * values[c];
        }
      }
    });
    for (int c = 0; c < kCellFloats; ++c, offset += plane) {
      for (int a = 0; a < Pixels * Scale; ++a) {
        if (block.has(y + a / Scale, x) & (c < left))
          Fine::write(fine, offset + a * p.width, sums[c][a]);
      }
    }
  }
}

// Computes the weights. A thread keeps the dot products for its pixels and taps in registers. A
// block takes all the channels, so no sum crosses blocks.
template <typename T, int Size, int Scale, int Pixels, int Columns,
          int Threads = ThreadTile<Size, Pixels, Columns>::kThreads>
__global__ __launch_bounds__(Threads,
                             Threads > kThreads ? 2 : 3) void match(const __grid_constant__ Plan p,
                                                                    const T* fine, const T* coarse,
                                                                    T* weights) {
  using Fine = PixelPack<T, Scale>;
  const Block block(p);
  if (block.group >= p.groups) return;
  const ThreadTile<Size, Pixels, Columns> thread_tile;
  TileLoader<T, Size, 1, Threads> loader(block, coarse);
  const int y = block.top + thread_tile.row, x = block.left + thread_tile.column;
  const int64_t plane = block.area * Scale, pixel = y * Scale * int64_t(p.width) + x;
  int64_t offset = block.first_plane * plane + pixel;
  Fine loaded[kCellFloats][Pixels * Scale];
  const auto load_next = [&](int left) {
    for (int c = 0; c < kCellFloats; ++c, offset += plane) {
      for (int a = 0; a < Pixels * Scale; ++a)
        loaded[c][a] =
            Fine::read_if(block.has(y + a / Scale, x) & (c < left), fine, offset + a * p.width);
    }
  };
  load_next(block.channels);
  float sums[Size][Columns][Pixels * Scale][Scale] = {};
  CVOPS_NO_UNROLL for (int left = block.channels; left > 0; left -= kCellFloats) {
    float factors[kCellFloats][Pixels * Scale][Scale];
    for (int c = 0; c < kCellFloats; ++c) {
      for (int k = 0; k < Pixels * Scale * Scale; ++k)
        factors[c][k / Scale][k % Scale] = loaded[c][k / Scale][k % Scale];
    }
    const float4* tile = loader.advance();
    load_next(left - kCellFloats);
    thread_tile.for_each_tap(tile, [&](int pixel_row, int i, int j, const float* values) {
      for (int c = 0; c < kCellFloats; ++c) {
        for (int k = 0; k < Scale * Scale; ++k) {
          const int a = pixel_row * Scale + k / Scale, b = k % Scale;
          sums[i][j][a][b] += factors[c][a][b] * values[c];
        }
      }
    });
  }
  if (!block.has(y, x)) return;
  offset = (block.group * Size * Size + thread_tile.first_tap) * plane + pixel;
#pragma unroll
  for (int t = 0; t < Size * Columns; ++t) {
    const int i = t / Columns, j = t % Columns;
    for (int a = 0; a < Pixels * Scale; ++a) {
      const int pixel_row = y + a / Scale;
      const bool is_on_map =
          block.has(pixel_row + i - Size / 2, x + thread_tile.first_tap + j - Size / 2);
      for (float& sum : sums[i][j][a]) sum = is_on_map ? sum : 0;
      if (a < Scale || pixel_row < p.height)
        Fine::write(weights, offset + (i * Size + j) * plane + a * p.width, sums[i][j][a]);
    }
  }
}

// Computes the coarse maps at a scale of 2. A thread takes two vertically adjacent coarse pixels,
// whose windows mostly overlap, and either the even or the odd fine rows. A shuffle adds the two
// parities.
template <typename T, int Size>
__global__ __launch_bounds__(kThreads, 3) void spread(const __grid_constant__ Plan p, const T* fine,
                                                      const T* weights, T* coarse) {
  constexpr int kRadius = Size / 2;
  const Block block(p);
  if (block.group >= p.groups) return;
  TileLoader<T, Size, 2> loader(block, fine);
  const int row = threadIdx.x / kWarpSize * 2, column = threadIdx.x % kTileColumns;
  const int parity = threadIdx.x / kTileColumns % 2, y = block.top + row, x = block.left + column;
  const int64_t plane = block.area * 2;
  float taps[2][Size][Size][2];
#pragma unroll
  for (int t = 0; t < 2 * Size * Size; ++t) {
    const int pixel_row = t % 2, i = t / 2 / Size, j = t / 2 % Size;
    const int from_y = y + pixel_row + i - kRadius, from_x = x + j - kRadius;
    const int64_t tap = (block.group + 1) * Size * Size - 1 - t / 2;
    const auto pack = PixelPack<T, 2>::read_if(
        block.has(from_y, from_x), weights, tap * plane + (2 * from_y + parity) * p.width + from_x);
    for (int b = 0; b < 2; ++b) taps[pixel_row][i][j][b] = pack[b];
  }
  int64_t offset = block.first_plane * block.area + (y + parity) * int64_t(p.width) + x;
  CVOPS_NO_UNROLL for (int left = block.channels; left > 0; left -= 2) {
    float sums[2][2][2] = {};
    for_each_cell<Size + 1, Size, 2 * loader.kColumns>(
        loader.advance() + (2 * row + parity) * loader.kColumns + column,
        [&](int i, int j, const float* values) {
      for (int pixel_row = 0; pixel_row < 2; ++pixel_row) {
        for (int k = 0; k < kCellFloats && unsigned(i - pixel_row) < Size; ++k)
          sums[k / 2][pixel_row][k % 2] += taps[pixel_row][i - pixel_row][j][k % 2] * values[k];
      }
    });
    for (int c = 0; c < 2; ++c, offset += block.area) {
      const float upper = sums[c][0][0] + sums[c][0][1], lower = sums[c][1][0] + sums[c][1][1];
      const float other = __shfl_xor_sync(kFullMask, parity ? upper : lower, kTileColumns);
      if (block.has(y + parity, x) & (c < left))
        coarse[offset] = T((parity ? lower : upper) + other);
    }
  }
}

// Runs the passes for which these kernels suit the call, and resets those results' arguments to
// absent. The caller computes whichever results remain.
template <typename T, int Size, int Scale>
void run_passes(const Context& context, const Windows& w, const Tensor& fine, const Tensor& weights,
                const Tensor& coarse, Tensor& mixed, Tensor& matched, Tensor& spread_out) {
  constexpr int kBlocksWanted = 8, kFewChannels = 64;
  // At a scale of 1 a thread takes two pixels. With one, it would use each value from shared memory
  // only once.
  constexpr int kPixels = Scale == 1 ? 2 : 1, kColumns = Scale == 1 ? Size / 3 : Size;
  const auto is_aligned = [](const Tensor& maps) {
    return reinterpret_cast<uintptr_t>(maps.address) % (Scale * sizeof(T)) == 0;
  };
  if (w.size != Size || w.scale != Scale || w.dy != 1 || w.dx != 1) return;
  if (!is_aligned(fine) || !is_aligned(weights) || (Scale == 1 && w.channels > kFewChannels))
    return;
  const Plan p(w, kBlocksWanted * sm_count(context)), all_channels(w, 1);
  const auto mix_into = [&](const Tensor& target, const Tensor& source, bool is_mirrored) {
    launch(context, mix<T, Size, Scale, kPixels>, p.grid(ThreadTile<Size, kPixels>::kThreads), p,
           source.data<const T>(), weights.data<const T>(), target.data<T>(), is_mirrored);
  };
  if (mixed) mix_into(mixed, coarse, false);
  if constexpr (Scale == 1) {
    if (spread_out) mix_into(spread_out, fine, true);
  } else if (spread_out) {
    launch(context, spread<T, Size>, p.grid(), p, fine.data<const T>(), weights.data<const T>(),
           spread_out.data<T>());
  }
  mixed = spread_out = {};
  const bool fills_the_gpu = 2 * all_channels.tiles * w.groups >= sm_count(context);
  if (!matched || !(fills_the_gpu || w.channels <= kFewChannels)) return;
  launch(context, match<T, Size, Scale, kPixels, kColumns>,
         all_channels.grid(ThreadTile<Size, kPixels, kColumns>::kThreads), all_channels,
         fine.data<const T>(), coarse.data<const T>(), matched.data<T>());
  matched = {};
}

}  // namespace cvops::cuda::small_windows

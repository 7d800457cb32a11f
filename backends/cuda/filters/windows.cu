// The mix, match and spread passes (see common/filters/windows.h) for any window, as banded matrix
// products on tensor cores over channels-last copies of the maps. windows.cuh defines patches,
// chunks and the band.
//
// An infinity or NaN times one of the zeros outside the band would reach results that do not depend
// on it. So a warp that gets a non-finite result recomputes its results with scalar code. That code
// also serves dtypes and GPUs without tensor cores.
#include "cuda/core/copy.h"
#include "cuda/core/tensor_cores.cuh"
#include "cuda/filters/small_windows.cuh"
#include "cuda/filters/windows.cuh"

namespace cvops::cuda {
namespace {

using namespace windows;

template <typename T>
constexpr int kWidth = kMaxLoadBytes / sizeof(T);
template <typename T>
using Channels = Pack<T, kWidth<T>>;
constexpr int kChannelBlock = 64;  // channels per warp in mix and spread

template <typename T>
__device__ T scalar_dot(const uint4* first, const uint4* second, int packs) {
  Working<T> sum = 0;
  CVOPS_NO_UNROLL for (int i = 0; i < packs; ++i) {
    const Channels<T> a{__ldg(first + i)}, b{__ldg(second + i)};
    for (int c = 0; c < kWidth<T>; ++c) sum += a[c] * b[c];
  }
  return T(sum);
}

// Computes the weights. A warp takes one patch of fine pixels and one chunk of coarse pixels, and
// multiplies them over all the channels. It stages the 32 x 64 dot products in shared memory, and
// writes out those that lie inside the band.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarpSize, 3) void match(const __grid_constant__ Problem p,
                                                              FastDivisor chunks_across,
                                                              const uint4* fine,
                                                              const uint4* coarse, T* weights) {
  const Patch patch(p);
  const Range rows = patch.window_range(patch.top, kRows),
              columns = patch.window_range(patch.left, kPatchColumns);
  const int top = rows.first + patch.part / chunks_across * kRows;
  const int left = columns.first + patch.part % chunks_across * kChunkColumns;
  if (!patch.exists() || top >= rows.end || left >= columns.end) return;
  const int lane = lane_id(), g = lane / 4, t = lane % 4;
  fine += patch.group * p.area(true) * p.packs, coarse += patch.group * p.area(false) * p.packs;
  __shared__ BandTile<std::conditional_t<kHasTensorCores<T>, T, char>> tiles[kWarps];
  auto& tile = tiles[threadIdx.x / kWarpSize];
  bool is_finite = false;
  if constexpr (kHasTensorCores<T>) {
    // A segment is eight adjacent pixels of the chunk. This has a bit for each segment that some
    // window covers and that is inside the map.
    unsigned segment_mask = 0;
    for (int segment = 0; segment < 2 * kRows; ++segment) {
      const int row = top + segment / 2, column = left + segment % 2 * 8;
      segment_mask |= (row < rows.end && patch.y.has(row, false) && column > -8 &&
                       column < min(columns.end, patch.x.coarse))
                      << segment;
    }
    float sums[2 * kRows][2][4] = {};
    CVOPS_NO_UNROLL for (int index = t; segment_mask && index - t < p.packs; index += 4) {
      uint4 patch_data[kRows], chunk_data[2 * kRows];
      for (int i = 0; i < kRows; ++i)
        patch_data[i] = patch.pack(fine, patch.top + i, patch.left + g, true, index);
      for (int segment = 0; segment < 2 * kRows; ++segment)
        chunk_data[segment] = patch.pack(coarse, top + segment / 2, left + segment % 2 * 8 + g,
                                         false, index, segment_mask >> segment & 1);
      MmaOperand<T> factors[kRows][4];
      for (int i = 0; i < kRows; ++i)
        factors[i][0] = patch_data[i].x, factors[i][1] = patch_data[i].y,
        factors[i][2] = patch_data[i].z, factors[i][3] = patch_data[i].w;
#pragma unroll
      for (int segment = 0; segment < 2 * kRows; ++segment) {
        if (sizeof(T) == 4 && !(segment_mask >> segment & 1)) continue;
        const MmaOperand<T> column[] = {chunk_data[segment].x, chunk_data[segment].y,
                                        chunk_data[segment].z, chunk_data[segment].w};
        for (int m = 0; m < 2; ++m)
          mma(sums[segment][m], factors[2 * m], factors[2 * m + 1], column);
      }
    }
    float checksum = 0;
    for (int segment = 0; segment < 2 * kRows; ++segment) {
      for (int i = 0; i < kRows; ++i) {
        const float* pair = sums[segment][i / 2] + i % 2 * 2;
        struct alignas(2 * sizeof(T)) Two {
          T first, second;
        };
        reinterpret_cast<Two&>(tile.values[8 * i + g][8 * segment + 2 * t]) = {T(pair[0]),
                                                                               T(pair[1])};
        checksum += pair[0] + pair[1];
      }
    }
    is_finite = !ballot(!isfinite(checksum));
    __syncwarp();
  }
  const int row = patch.top + lane / kPatchColumns, column = patch.left + lane % kPatchColumns;
  const TapRange taps(patch, row, column, {patch.left, patch.left + kPatchColumns}, top,
                      {left, left + kChunkColumns});
  if constexpr (kHasTensorCores<T>) {
    for (int q = taps.window_columns.first; is_finite && q < taps.window_columns.end; ++q) {
      const T* patch_data = tile.values[lane] + (q + taps.shift) % unsigned(kChunkColumns);
      T* weight = Pack<T, 1>::at(weights + taps.index(0, q), 0);
      for (int i = 0; i < kRows; ++i, weight += taps.row_stride)
        store_if(taps.rows_at(q) >> i & 1, weight, patch_data[i * kChunkColumns]);
    }
  }
  CVOPS_NO_UNROLL for (int q = taps.window_columns.first; !is_finite && q < taps.window_columns.end;
                       ++q) {
    CVOPS_NO_UNROLL for (int i = 0; i < kRows; ++i) {
      if (!(taps.rows_at(q) >> i & 1)) continue;
      const int y = top + i, x = left + q + taps.shift;
      weights[taps.index(i, q)] =
          scalar_dot<T>(fine + int64_t(patch.pixel(row, column, true)) * p.packs,
                        coarse + int64_t(patch.pixel(y, x, false)) * p.packs,
                        patch.has(y, x, false) ? p.packs : 0);
    }
  }
}

// Mix or spread without tensor cores. Each lane computes one pixel of the patch. `source` points at
// the group's channels-last data, and `target` at the first plane of the warp's channel block.
template <typename T>
__device__ __noinline__ void scalar_gather(const Problem& p, const uint4* source, const T* weights,
                                           T* target) {
  const Patch patch(p);
  const int row = patch.top + lane_id() / kPatchColumns,
            column = patch.left + lane_id() % kPatchColumns;
  if (!patch.has(row, column, p.patch_is_fine)) return;
  const Range rows = patch.clipped_window_range(row, 1, patch.y),
              columns = patch.clipped_window_range(column, 1, patch.x);
  const int channels =
      min(p.channels - int64_t(patch.part) * kChannelBlock, int64_t(kChannelBlock));
  weights += patch.group * p.size * p.size * p.area(true);
  target += patch.pixel(row, column, p.patch_is_fine);
  CVOPS_NO_UNROLL for (int first = 0; first < channels; first += kWidth<T>) {
    Working<T> sums[kWidth<T>] = {};
    CVOPS_NO_UNROLL for (int y = rows.first; y < rows.end; ++y) {
      CVOPS_NO_UNROLL for (int x = columns.first; x < columns.end; ++x) {
        const int down = p.patch_is_fine ? y - patch.coarse(row) : row - patch.coarse(y);
        const int across = p.patch_is_fine ? x - patch.coarse(column) : column - patch.coarse(x);
        const unsigned pixel =
            p.patch_is_fine ? patch.pixel(row, column, true) : patch.pixel(y, x, true);
        const Working<T> weight =
            weights[((down + p.radius) * p.size + across + p.radius) * p.area(true) + pixel];
        const Channels<T> values{patch.pack(source, y, x, !p.patch_is_fine,
                                            (patch.part * kChannelBlock + first) / kWidth<T>)};
        for (int c = 0; c < kWidth<T>; ++c) sums[c] += weight * values[c];
      }
    }
    for (int c = 0; c < kWidth<T>; ++c) {
      if (first + c < channels) target[(first + c) * p.area(p.patch_is_fine)] = T(sums[c]);
    }
  }
}

// Fills the tile with the weights that link the patch to the chunk at (top, left). The block's
// warps divide the window's columns among them. Each lane takes a fine pixel: one of the patch's 32
// for mix, or two of the chunk's 64 for spread.
template <typename T>
__device__ __forceinline__ void load_band(BandTile<T>& tile, const Patch& patch, int top, int left,
                                          const T* weights) {
  constexpr int kInFlight = 6;
  const int lane = lane_id(), warps = blockDim.x / kWarpSize;
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof(tile) / kMaxLoadBytes; i += blockDim.x)
    reinterpret_cast<uint4*>(&tile)[i] = {};
  __syncthreads();
  const bool patch_is_fine = patch.p.patch_is_fine;
  const Range patch_range{patch.left, patch.left + kPatchColumns},
      chunk_range{left, left + kChunkColumns};
  const int step = patch_is_fine ? 1 : tile.kPitch,
            row_step = patch_is_fine ? kChunkColumns : kPatchColumns * step;
  CVOPS_NO_UNROLL for (int pixel = lane; pixel < (patch_is_fine ? kWarpSize : 2 * kWarpSize);
                       pixel += kWarpSize) {
    const TapRange taps(
        patch, patch_is_fine ? patch.top + pixel / kPatchColumns : top + pixel / kChunkColumns,
        patch_is_fine ? patch.left + pixel % kPatchColumns : left + pixel % kChunkColumns,
        patch_is_fine ? patch_range : chunk_range, patch_is_fine ? top : patch.top,
        patch_is_fine ? chunk_range : patch_range);
    T* start = (patch_is_fine ? tile.values[lane] : tile.values[0] + pixel) + taps.shift * step;
    CVOPS_NO_UNROLL for (int first = taps.window_columns.first + threadIdx.x / kWarpSize;
                         first < taps.window_columns.end; first += kInFlight * warps) {
      T values[kInFlight][kRows];
      const auto for_each_column = [&](const auto& body) {
#pragma unroll
        for (int k = 0, q = first; k < kInFlight; ++k, q += warps) {
          if (k % 2 == 0 && q >= taps.window_columns.end) break;
          body(values[k], q, taps.rows_at(q));
        }
      };
      for_each_column([&](T* column, int q, unsigned rows) {
        const T* weight = Pack<T, 1>::at(weights + taps.index(0, q), 0);
        for (int i = 0; i < kRows; ++i, weight += taps.row_stride)
          column[i] = load_if(rows >> i & 1, weight);
      });
      for_each_column([&](const T* column, int q, unsigned rows) {
        for (int i = 0; i < kRows; ++i) {
          if (rows >> i & 1) start[i * row_step + q * step] = column[i];
        }
      });
    }
  }
  __syncthreads();
}

// Multiplies the band by one row of the chunk, and adds the product to `sums`. Lane 4 g + t
// supplies columns 2 t and 2 t + 1 of every eight, and pack g of every eight packs of their
// channels.
template <typename T, int Packs>
__device__ __forceinline__ void add_row(float (&sums)[8][2][4], const BandTile<T>& tile, int row,
                                        const uint4 (&packs)[4][Packs], int columns, int channels) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  const auto word = [](const uint4& pack, int i) {
    return reinterpret_cast<const unsigned*>(&pack)[i];
  };
  // One mma covers eight columns in float32, and all sixteen in a 16-bit type.
#pragma unroll
  for (int half = 0; half < Packs; ++half) {
    if (8 * half >= columns) break;
    MmaOperand<T> band[kRows][2];
    for (int i = 0; i < kRows; ++i) {
      const auto* words = reinterpret_cast<const unsigned*>(
          &tile.values[8 * i + g][row * kChunkColumns + 8 * half + 2 * t]);
      const uint2 two =
          Packs == 2 ? *reinterpret_cast<const uint2*>(words) : uint2{words[0], words[4]};
      band[i][0] = two.x, band[i][1] = two.y;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (n == 4 && Packs == 2 && channels <= kChannelBlock / 2) break;
      MmaOperand<T> column[2];
      for (int k = 0; k < 2; ++k) {
        column[k] = Packs == 2
                        ? word(packs[2 * half + k][n / 4 % Packs], n % 4)
                        : __byte_perm(word(packs[2 * k][0], n / 2),
                                      word(packs[2 * k + 1][0], n / 2), n % 2 ? 0x7632 : 0x5410);
      }
      for (int m = 0; m < 2; ++m) mma(sums[n][m], band[2 * m], band[2 * m + 1], column);
    }
  }
}

// Computes mix or spread. A block takes one patch of the result and loops over the chunks that are
// linked to it. Its warps share the band's tile, and each multiplies it by its own block of 64
// channels. A warp whose channels lie past the last one still helps to load the tile.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarpSize, 3) void gather(const __grid_constant__ Problem p,
                                                               const uint4* source,
                                                               const T* weights, T* target) {
  const Patch patch(p);
  if (!patch.exists()) return;
  const int64_t area = p.area(p.patch_is_fine), skipped = int64_t(patch.part) * kChannelBlock;
  source += patch.group * p.area(!p.patch_is_fine) * p.packs;
  target += (patch.group * p.channels + skipped) * area;
  if constexpr (kHasTensorCores<T>) {
    constexpr int kPacks = 8 / kWidth<T>, kRowsPerStep = sizeof(T) == 2 ? kRows : 1;
    const int g = lane_id() / 4, t = lane_id() % 4,
              channels = min(p.channels - skipped, int64_t(kChannelBlock));
    const Range rows = patch.clipped_window_range(patch.top, kRows, patch.y);
    const Range columns = patch.clipped_window_range(patch.left, kPatchColumns, patch.x);
    const auto prefetch_chunk = [&](int top, int left) {
      for (int i = lane_id(); i < kRows * kChunkColumns * kPacks; i += kWarpSize) {
        const int row = top + i / kPacks / kChunkColumns,
                  column = left + i / kPacks % kChunkColumns;
        const int index = skipped / kWidth<T> + i % kPacks * 8;
        if ((row < rows.end) & (column < columns.end) & (index < p.packs))
          prefetch(source +
                   uint64_t(patch.pixel(row, column, !p.patch_is_fine)) * unsigned(p.packs) +
                   index);
      }
    };
    __shared__ BandTile<T> tile;
    float sums[8][2][4] = {};
    CVOPS_NO_UNROLL for (int top = rows.first; top < rows.end; top += kRows) {
      CVOPS_NO_UNROLL for (int left = columns.first; left < columns.end; left += kChunkColumns) {
        prefetch_chunk(top, left);
        load_band(tile, patch, top, left, weights);
        CVOPS_NO_UNROLL for (int first = 0; first < kRows && top + first < rows.end;
                             first += kRowsPerStep) {
          uint4 packs[kRowsPerStep][4][kPacks];
          for (int i = 0; i < kRowsPerStep; ++i) {
            for (int k = 0; k < 4 * kPacks; ++k) {
              const int row = top + first + i, column = left + k % 4 / 2 * 8 + 2 * t + k % 2;
              packs[i][k % 4][k / 4] = patch.pack(source, row, column, !p.patch_is_fine,
                                                  skipped / kWidth<T> + k / 4 * 8 + g,
                                                  (row < rows.end) & (column < columns.end));
            }
          }
          for (int i = 0; i < kRowsPerStep; ++i)
            add_row(sums, tile, first + i, packs[i], columns.end - left, channels);
        }
      }
    }
    int wanted[kRows];  // this lane's channels below this bound are stored
    unsigned pixels[kRows];
    for (int i = 0; i < kRows; ++i) {
      wanted[i] = patch.has(patch.top + i, patch.left + g, p.patch_is_fine)
                      ? channels - 2 * t * kWidth<T>
                      : 0;
      pixels[i] = patch.pixel(patch.top + i, patch.left + g, p.patch_is_fine);
    }
    float checksum = 0;
    T* plane = target + 2 * t * kWidth<T> * area;
#pragma unroll
    for (int k = 0; k < 16; ++k, plane += area) {
      constexpr int kAdjacent = 2 * kWidth<T>;  // adjacent channels that a lane holds
      const int n = k / kAdjacent * kWidth<T> + k % kWidth<T>,
                channel = k / kAdjacent * 4 * kAdjacent + k % kAdjacent;
      if (k == kAdjacent) plane += 3 * kAdjacent * area;
      for (int i = 0; i < kRows; ++i) {
        const float sum = sums[n][i / 2][i % 2 * 2 + k / kWidth<T> % 2];
        store_if(channel < wanted[i], Pack<T, 1>::at(plane, pixels[i]), T(sum));
        checksum += sum;
      }
    }
    if (!ballot(!isfinite(checksum))) return;
    // store_if declares no memory clobber, so this keeps its stores before those of scalar_gather.
    asm volatile("" ::: "memory");
    __syncwarp();
  }
  scalar_gather(p, source, weights, target);
}

// Copies the maps to scratch memory as (groups, pixels, channels), with the channels padded with
// zeros to whole packs.
const uint4* channels_last_copy(const Context& context, const Tensor& maps, const Windows& w,
                                int packs) {
  const int64_t pixels = maps.sizes[2] * maps.sizes[3],
                pitch = int64_t(packs) * kMaxLoadBytes / size_of(maps.dtype);
  Tensor rows = Tensor::dense(maps.dtype, {w.groups, pixels, pitch});
  context.allocate({&rows});
  if (pitch > w.channels) fill_with_zeros(context, rows);
  transpose(context, Tensor::dense(maps.dtype, {w.groups, w.channels, pixels}, maps.address), rows);
  return rows.data<uint4>();
}

template <typename T>
void run_passes(const Context& context, const Windows& w, const Tensor& fine, const Tensor& weights,
                const Tensor& coarse, const Tensor& mixed, const Tensor& matched,
                const Tensor& spread) {
  const int packs = ceil_div(w.channels, kWidth<T>),
            channel_blocks = ceil_div(w.channels, kChannelBlock);
  const uint4* coarse_rows =
      mixed || matched ? channels_last_copy(context, coarse, w, packs) : nullptr;
  const auto gather_into = [&](const Tensor& target, bool is_fine, const uint4* source) {
    const int warps = std::clamp(channel_blocks, 1, kWarps);
    const Problem p(w, is_fine, packs, ceil_div(channel_blocks, warps) * warps);
    launch(context, gather<T>, p.grid(warps), p, source, weights.data<const T>(), target.data<T>());
  };
  if (mixed) gather_into(mixed, true, coarse_rows);
  const uint4* fine_rows =
      matched || spread ? channels_last_copy(context, fine, w, packs) : nullptr;
  if (spread) gather_into(spread, false, fine_rows);
  if (!matched) return;
  const auto chunks = [&](int patch_size, int chunk) {
    return ceil_div(ceil_div(patch_size - 1, w.scale) + w.size, chunk);
  };
  const int across = chunks(kPatchColumns, kChunkColumns);
  const Problem p(w, true, packs, across * chunks(kRows, kRows));
  launch(context, match<T>, p.grid(kWarps), p, FastDivisor(across), fine_rows, coarse_rows,
         matched.data<T>());
}

// `fine` and `mixed` are (N, C, H * scale, W * scale). `weights` and `matched` are (N, groups *
// size * size, H * scale, W * scale). `coarse` and `spread` are (N, C, H, W). All are contiguous,
// and `like` only gives their dtype and device. Each of the last three that is present is computed.
// An input that none of them reads may be absent.
CVOPS_KERNEL(window_sums, const Context& context, Arg<kFloat> like, OptionalArg<kSame, 4> fine,
             OptionalArg<kSame, 4> weights, OptionalArg<kSame, 4> coarse,
             OptionalArg<kSame, 4> mixed, OptionalArg<kSame, 4> matched,
             OptionalArg<kSame, 4> spread, WindowsOptions options) {
  if (!(mixed || matched || spread)) return;
  const Windows w(fine ? fine : mixed, weights ? weights : matched, options);
  if (w.groups == 0 || w.height == 0 || w.width == 0) return;
  dispatch_float_type(like.dtype, [&](auto stored) {
    using T = decltype(stored);
    Tensor left[] = {mixed, matched, spread};
    const auto run = [&](auto passes) {
      passes(context, w, fine, weights, coarse, left[0], left[1], left[2]);
    };
    if constexpr (sizeof(T) <= 4) {
      run(small_windows::run_passes<T, 5, 2>);  // CARAFE's window
      run(small_windows::run_passes<T, 9, 1>);  // PWC-Net's window
    }
    run(run_passes<T>);
  });
}

}  // namespace
}  // namespace cvops::cuda

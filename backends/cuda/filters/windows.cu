// Tensor cores do the work. A band's zeros would spread what is not finite, so results that are not
// are worked out again by the plain sums, which also serve where there are no tensor cores.
#include "cuda/core/copy.h"
#include "cuda/core/tensor_cores.cuh"
#include "cuda/filters/usual_windows.cuh"
#include "cuda/filters/windows.cuh"

namespace cvops::cuda {
namespace {

using namespace windows;

template <typename T>
constexpr int kWidth = kMaxLoadBytes / sizeof(T);
template <typename T>
using Channels = Pack<T, kWidth<T>>;
constexpr int kSlab = 64;  // of channels, that a warp mixes or spreads

template <typename T>
__device__ T plain_dot(const uint4* first, const uint4* second, int packs) {
  Working<T> sum = 0;
  CVOPS_ROLLED for (int i = 0; i < packs; ++i) {
    const Channels<T> a{__ldg(first + i)}, b{__ldg(second + i)};
    for (int c = 0; c < kWidth<T>; ++c) sum += a[c] * b[c];
  }
  return T(sum);
}

// A warp has one chunk, and goes through the channels.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarpSize, 3) void match(const __grid_constant__ Problem p,
                                                              FastDivisor chunks_across,
                                                              const uint4* fine,
                                                              const uint4* coarse, T* weights) {
  const Patch patch(p);
  const Span rows = patch.reach(patch.top, kRows), columns = patch.reach(patch.left, kPatchColumns);
  const int top = rows.first + patch.part / chunks_across * kRows;
  const int left = columns.first + patch.part % chunks_across * kChunkColumns;
  if (!patch.exists() || top >= rows.end || left >= columns.end) return;
  const int lane = lane_id(), g = lane / 4, t = lane % 4;
  fine += patch.group * p.area(true) * p.packs, coarse += patch.group * p.area(false) * p.packs;
  __shared__ Tile<std::conditional_t<kHasTensorCores<T>, T, char>> tiles[kWarps];
  auto& tile = tiles[threadIdx.x / kWarpSize];
  bool is_exact = false;
  if constexpr (kHasTensorCores<T>) {
    unsigned runs = 0;  // of eight columns, that are in reach and on the map
    for (int run = 0; run < 2 * kRows; ++run) {
      const int row = top + run / 2, column = left + run % 2 * 8;
      runs |= (row < rows.end && patch.y.has(row, false) && column > -8 &&
               column < min(columns.end, patch.x.coarse))
              << run;
    }
    float sums[2 * kRows][2][4] = {};
    CVOPS_ROLLED for (int place = t; runs && place - t < p.packs; place += 4) {
      uint4 own[kRows], other[2 * kRows];
      for (int i = 0; i < kRows; ++i)
        own[i] = patch.pack(fine, patch.top + i, patch.left + g, true, place);
      for (int run = 0; run < 2 * kRows; ++run)
        other[run] = patch.pack(coarse, top + run / 2, left + run % 2 * 8 + g, false, place,
                                runs >> run & 1);
      MmaOperand<T> factors[kRows][4];
      for (int i = 0; i < kRows; ++i)
        factors[i][0] = own[i].x, factors[i][1] = own[i].y, factors[i][2] = own[i].z,
        factors[i][3] = own[i].w;
#pragma unroll
      for (int run = 0; run < 2 * kRows; ++run) {
        if (sizeof(T) == 4 && !(runs >> run & 1)) continue;
        const MmaOperand<T> column[] = {other[run].x, other[run].y, other[run].z, other[run].w};
        for (int m = 0; m < 2; ++m) mma(sums[run][m], factors[2 * m], factors[2 * m + 1], column);
      }
    }
    float spoilt = 0;
    for (int run = 0; run < 2 * kRows; ++run) {
      for (int i = 0; i < kRows; ++i) {
        const float* pair = sums[run][i / 2] + i % 2 * 2;
        struct alignas(2 * sizeof(T)) Two {
          T first, second;
        };
        reinterpret_cast<Two&>(tile.of[8 * i + g][8 * run + 2 * t]) = {T(pair[0]), T(pair[1])};
        spoilt += pair[0] + pair[1];
      }
    }
    is_exact = !ballot(!isfinite(spoilt));
    __syncwarp();
  }
  const int row = patch.top + lane / kPatchColumns, column = patch.left + lane % kPatchColumns;
  const Links links(patch, row, column, {patch.left, patch.left + kPatchColumns}, top,
                    {left, left + kChunkColumns});
  if constexpr (kHasTensorCores<T>) {
    for (int q = links.qs.first; is_exact && q < links.qs.end; ++q) {
      const T* own = tile.of[lane] + (q + links.shift) % unsigned(kChunkColumns);
      T* weight = Pack<T, 1>::at(weights + links.place(0, q), 0);
      for (int i = 0; i < kRows; ++i, weight += links.a_row)
        store_if(links.rows_at(q) >> i & 1, weight, own[i * kChunkColumns]);
    }
  }
  CVOPS_ROLLED for (int q = links.qs.first; !is_exact && q < links.qs.end; ++q) {
    CVOPS_ROLLED for (int i = 0; i < kRows; ++i) {
      if (!(links.rows_at(q) >> i & 1)) continue;
      const int y = top + i, x = left + q + links.shift;
      weights[links.place(i, q)] =
          plain_dot<T>(fine + int64_t(patch.pixel(row, column, true)) * p.packs,
                       coarse + int64_t(patch.pixel(y, x, false)) * p.packs,
                       patch.has(y, x, false) ? p.packs : 0);
    }
  }
}

// A lane has a pixel. `source` is at the group's rows, and `target` at the slab's first plane.
template <typename T>
__device__ __noinline__ void plain_gather(const Problem& p, const uint4* source, const T* weights,
                                          T* target) {
  const Patch patch(p);
  const int row = patch.top + lane_id() / kPatchColumns,
            column = patch.left + lane_id() % kPatchColumns;
  if (!patch.has(row, column, p.owns_fine)) return;
  const Span rows = patch.reach_on_map(row, 1, patch.y),
             columns = patch.reach_on_map(column, 1, patch.x);
  const int channels = min(p.channels - int64_t(patch.part) * kSlab, int64_t(kSlab));
  weights += patch.group * p.size * p.size * p.area(true);
  target += patch.pixel(row, column, p.owns_fine);
  CVOPS_ROLLED for (int first = 0; first < channels; first += kWidth<T>) {
    Working<T> sums[kWidth<T>] = {};
    CVOPS_ROLLED for (int y = rows.first; y < rows.end; ++y) {
      CVOPS_ROLLED for (int x = columns.first; x < columns.end; ++x) {
        const int down = p.owns_fine ? y - patch.coarse(row) : row - patch.coarse(y);
        const int across = p.owns_fine ? x - patch.coarse(column) : column - patch.coarse(x);
        const unsigned pixel =
            p.owns_fine ? patch.pixel(row, column, true) : patch.pixel(y, x, true);
        const Working<T> weight =
            weights[((down + p.radius) * p.size + across + p.radius) * p.area(true) + pixel];
        const Channels<T> values{
            patch.pack(source, y, x, !p.owns_fine, (patch.part * kSlab + first) / kWidth<T>)};
        for (int c = 0; c < kWidth<T>; ++c) sums[c] += weight * values[c];
      }
    }
    for (int c = 0; c < kWidth<T>; ++c) {
      if (first + c < channels) target[(first + c) * p.area(p.owns_fine)] = T(sums[c]);
    }
  }
}

// The block's warps take turns at the window's columns. Their lanes are the patch's pixels, or in
// two goes the chunk's.
template <typename T>
__device__ __forceinline__ void lay_out_band(Tile<T>& tile, const Patch& patch, int top, int left,
                                             const T* weights) {
  constexpr int kInFlight = 6;
  const int lane = lane_id(), warps = blockDim.x / kWarpSize;
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof(tile) / kMaxLoadBytes; i += blockDim.x)
    reinterpret_cast<uint4*>(&tile)[i] = {};
  __syncthreads();
  const bool owns_fine = patch.p.owns_fine;
  const Span own{patch.left, patch.left + kPatchColumns}, other{left, left + kChunkColumns};
  const int step = owns_fine ? 1 : tile.kPitch,
            row_step = owns_fine ? kChunkColumns : kPatchColumns * step;
  CVOPS_ROLLED for (int pixel = lane; pixel < (owns_fine ? kWarpSize : 2 * kWarpSize);
                    pixel += kWarpSize) {
    const Links links(
        patch, owns_fine ? patch.top + pixel / kPatchColumns : top + pixel / kChunkColumns,
        owns_fine ? patch.left + pixel % kPatchColumns : left + pixel % kChunkColumns,
        owns_fine ? own : other, owns_fine ? top : patch.top, owns_fine ? other : own);
    T* start = (owns_fine ? tile.of[lane] : tile.of[0] + pixel) + links.shift * step;
    CVOPS_ROLLED for (int first = links.qs.first + threadIdx.x / kWarpSize; first < links.qs.end;
                      first += kInFlight * warps) {
      T values[kInFlight][kRows];
      const auto for_each_column = [&](const auto& body) {
#pragma unroll
        for (int k = 0, q = first; k < kInFlight; ++k, q += warps) {
          if (k % 2 == 0 && q >= links.qs.end) break;
          body(values[k], q, links.rows_at(q));
        }
      };
      for_each_column([&](T* column, int q, unsigned rows) {
        const T* weight = Pack<T, 1>::at(weights + links.place(0, q), 0);
        for (int i = 0; i < kRows; ++i, weight += links.a_row)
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

// Adds one row of the chunk. Lane 4 g + t brings its columns 2 t and 2 t + 1 of each eight, and
// pack g of each eight packs of their channels.
template <typename T, int Packs>
__device__ __forceinline__ void add_row(float (&sums)[8][2][4], const Tile<T>& tile, int row,
                                        const uint4 (&packs)[4][Packs], int columns, int channels) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  const auto word = [](const uint4& pack, int i) {
    return reinterpret_cast<const unsigned*>(&pack)[i];
  };
  // float32 takes eight columns at a time, and 16 bits take all.
#pragma unroll
  for (int half = 0; half < Packs; ++half) {
    if (8 * half >= columns) break;
    MmaOperand<T> band[kRows][2];
    for (int i = 0; i < kRows; ++i) {
      const auto* words = reinterpret_cast<const unsigned*>(
          &tile.of[8 * i + g][row * kChunkColumns + 8 * half + 2 * t]);
      const uint2 two =
          Packs == 2 ? *reinterpret_cast<const uint2*>(words) : uint2{words[0], words[4]};
      band[i][0] = two.x, band[i][1] = two.y;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (n == 4 && Packs == 2 && channels <= kSlab / 2) break;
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

// Mixes, or spreads. A block has a patch, and goes through the chunks. Each warp has a slab of the
// channels, which may lie past the last.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarpSize, 3) void gather(const __grid_constant__ Problem p,
                                                               const uint4* source,
                                                               const T* weights, T* target) {
  const Patch patch(p);
  if (!patch.exists()) return;
  const int64_t area = p.area(p.owns_fine), skipped = int64_t(patch.part) * kSlab;
  source += patch.group * p.area(!p.owns_fine) * p.packs;
  target += (patch.group * p.channels + skipped) * area;
  if constexpr (kHasTensorCores<T>) {
    constexpr int kPacks = 8 / kWidth<T>, kRowsAtOnce = sizeof(T) == 2 ? kRows : 1;
    const int g = lane_id() / 4, t = lane_id() % 4,
              channels = min(p.channels - skipped, int64_t(kSlab));
    const Span rows = patch.reach_on_map(patch.top, kRows, patch.y);
    const Span columns = patch.reach_on_map(patch.left, kPatchColumns, patch.x);
    const auto ask_for_chunk = [&](int top, int left) {
      for (int i = lane_id(); i < kRows * kChunkColumns * kPacks; i += kWarpSize) {
        const int row = top + i / kPacks / kChunkColumns,
                  column = left + i / kPacks % kChunkColumns;
        const int place = skipped / kWidth<T> + i % kPacks * 8;
        if ((row < rows.end) & (column < columns.end) & (place < p.packs))
          prefetch(source + uint64_t(patch.pixel(row, column, !p.owns_fine)) * unsigned(p.packs) +
                   place);
      }
    };
    __shared__ Tile<T> tile;
    float sums[8][2][4] = {};
    CVOPS_ROLLED for (int top = rows.first; top < rows.end; top += kRows) {
      CVOPS_ROLLED for (int left = columns.first; left < columns.end; left += kChunkColumns) {
        ask_for_chunk(top, left);
        lay_out_band(tile, patch, top, left, weights);
        CVOPS_ROLLED for (int first = 0; first < kRows && top + first < rows.end;
                          first += kRowsAtOnce) {
          uint4 packs[kRowsAtOnce][4][kPacks];
          for (int i = 0; i < kRowsAtOnce; ++i) {
            for (int k = 0; k < 4 * kPacks; ++k) {
              const int row = top + first + i, column = left + k % 4 / 2 * 8 + 2 * t + k % 2;
              packs[i][k % 4][k / 4] =
                  patch.pack(source, row, column, !p.owns_fine, skipped / kWidth<T> + k / 4 * 8 + g,
                             (row < rows.end) & (column < columns.end));
            }
          }
          for (int i = 0; i < kRowsAtOnce; ++i)
            add_row(sums, tile, first + i, packs[i], columns.end - left, channels);
        }
      }
    }
    int wanted[kRows];  // of this lane's channels
    unsigned pixels[kRows];
    for (int i = 0; i < kRows; ++i) {
      wanted[i] =
          patch.has(patch.top + i, patch.left + g, p.owns_fine) ? channels - 2 * t * kWidth<T> : 0;
      pixels[i] = patch.pixel(patch.top + i, patch.left + g, p.owns_fine);
    }
    float spoilt = 0;
    T* plane = target + 2 * t * kWidth<T> * area;
#pragma unroll
    for (int k = 0; k < 16; ++k, plane += area) {
      constexpr int kRun = 2 * kWidth<T>;  // of neighbouring channels
      const int n = k / kRun * kWidth<T> + k % kWidth<T>, channel = k / kRun * 4 * kRun + k % kRun;
      if (k == kRun) plane += 3 * kRun * area;
      for (int i = 0; i < kRows; ++i) {
        const float sum = sums[n][i / 2][i % 2 * 2 + k / kWidth<T> % 2];
        store_if(channel < wanted[i], Pack<T, 1>::at(plane, pixels[i]), T(sum));
        spoilt += sum;
      }
    }
    if (!ballot(!isfinite(spoilt))) return;
    asm volatile("" ::: "memory");  // which store_if does not say
    __syncwarp();
  }
  plain_gather(p, source, weights, target);
}

// As (groups, pixels, channels), padded with zeros to whole packs.
const uint4* as_rows(const Context& context, const Tensor& maps, const Windows& w, int packs) {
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
  const int packs = ceil_div(w.channels, kWidth<T>), slabs = ceil_div(w.channels, kSlab);
  const uint4* coarse_rows = mixed || matched ? as_rows(context, coarse, w, packs) : nullptr;
  const auto gather_into = [&](const Tensor& target, bool is_fine, const uint4* source) {
    const int warps = std::clamp(slabs, 1, kWarps);
    const Problem p(w, is_fine, packs, ceil_div(slabs, warps) * warps);
    launch(context, gather<T>, p.grid(warps), p, source, weights.data<const T>(), target.data<T>());
  };
  if (mixed) gather_into(mixed, true, coarse_rows);
  const uint4* fine_rows = matched || spread ? as_rows(context, fine, w, packs) : nullptr;
  if (spread) gather_into(spread, false, fine_rows);
  if (!matched) return;
  const auto chunks = [&](int own, int chunk) {
    return ceil_div(ceil_div(own - 1, w.scale) + w.size, chunk);
  };
  const int across = chunks(kPatchColumns, kChunkColumns);
  const Problem p(w, true, packs, across * chunks(kRows, kRows));
  launch(context, match<T>, p.grid(kWarps), p, FastDivisor(across), fine_rows, coarse_rows,
         matched.data<T>());
}

// All dense, and of the first's dtype. Each of the last three that is given is the derivative by
// one of the three before, of which one that nothing reads may be absent.
CVOPS_KERNEL(window_sums, const Context& context, Arg<kFloat> like, OptionalArg<kSame, 4> fine,
             OptionalArg<kSame, 4> weights, OptionalArg<kSame, 4> coarse,
             OptionalArg<kSame, 4> mixed, OptionalArg<kSame, 4> matched,
             OptionalArg<kSame, 4> spread, WindowsOptions options) {
  if (!(mixed || matched || spread)) return;
  const Windows w(fine ? fine : mixed, weights ? weights : matched, options);
  if (w.groups == 0 || w.height == 0 || w.width == 0) return;
  with_float_type(like.dtype, [&](auto stored) {
    using T = decltype(stored);
    Tensor left[] = {mixed, matched, spread};
    const auto run = [&](auto passes) {
      passes(context, w, fine, weights, coarse, left[0], left[1], left[2]);
    };
    if constexpr (sizeof(T) <= 4) {
      run(usual_windows::run_passes<T, 5, 2>);  // CARAFE's
      run(usual_windows::run_passes<T, 9, 1>);  // PWC-Net's
    }
    run(run_passes<T>);
  });
}

}  // namespace
}  // namespace cvops::cuda

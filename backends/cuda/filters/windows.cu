// Lanes run along the rows. A thread has a few rows, one dilation apart, so that each value that it
// loads from a column of the other map serves several taps.
#include "common/filters/windows.h"
#include "cuda/core/each.cuh"

namespace cvops::cuda {
namespace {

constexpr int kTaps = 5, kOutputRows = 4;

// Fine rows come Sub at a time, of which those of one coarse row share their window.
template <int Sub>
struct Tiling {
  static constexpr int kRows = kOutputRows / Sub, kWindow = kRows + kTaps - 1;
  Windows w;
  int columns, subs, tiles;
  Divisor by_columns, by_subs, by_dy, by_scale;

  Tiling(const Windows& w, bool is_fine)
      : w(w),
        columns(w.width * (is_fine ? w.scale : 1)),
        subs(is_fine ? w.scale / Sub : 1),
        tiles(w.height / (kRows * w.dy) * w.dy + std::min(w.height % (kRows * w.dy), w.dy)),
        by_columns(columns),
        by_subs(subs),
        by_dy(w.dy),
        by_scale(is_fine ? w.scale : 1) {}

  int64_t threads() const { return int64_t(tiles) * subs * columns; }

  struct Place {
    int column, sub, x, y;  // the last two in the coarse map
  };
  __device__ __forceinline__ Place place_of(unsigned thread) const {
    const unsigned line = thread / by_columns, tile = line / by_subs, column = thread % by_columns;
    return {int(column), int(line % by_subs) * Sub, int(column / by_scale),
            int(tile / by_dy * kRows * w.dy + tile % by_dy)};
  }

  // In a fine map, or -1.
  __device__ __forceinline__ int offset_of(const Place& own, int i) const {
    const int y = own.y + i / Sub * w.dy;
    return y < w.height ? (y * w.scale + own.sub + i % Sub) * columns + own.column : -1;
  }
};

template <typename T>
__device__ __forceinline__ Working<T> value_at(const T* plane, int offset) {
  return offset >= 0 ? Working<T>(__ldg(plane + offset)) : 0;
}

// Mixes, or spreads. To spread is to mix each phase of the fine maps with the taps mirrored.
template <int Sub, bool IsSpread, typename T>
void gather(const Context& context, const Windows& w, const T* source, const T* weights,
            T* target) {
  using A = Working<T>;
  using Tiles = Tiling<Sub>;
  constexpr int kChannels = sizeof(T) == 8 ? 2 : 16;
  const Tiles tiling(w, !IsSpread);
  const int64_t blocks = ceil_div(w.channels, kChannels), coarse = w.height * w.width,
                fine = coarse * w.scale * w.scale;
  for_each(context, w.groups * blocks, tiling.threads(), [=] __device__(int64_t task, int thread) {
    const auto own = tiling.place_of(thread);
    const int64_t group = task / blocks, skipped = task % blocks * kChannels,
                  channel = group * w.channels + skipped;
    const int channels = min(w.channels - skipped, int64_t(kChannels)),
              spacing = IsSpread ? w.scale : 1;
    A sums[kChannels][kOutputRows] = {};
    CVOPS_ROLLED for (int q = 0; q < w.size; ++q) {
      const int x = own.x + (q - w.radius) * w.dx;
      if (x < 0 || x >= w.width) continue;
      CVOPS_ROLLED for (int first = 0; first < w.size; first += kTaps) {
        const int top = own.y + (first - w.radius) * w.dy;
        if (top >= w.height || top + (Tiles::kWindow - 1) * w.dy < 0) continue;
        CVOPS_ROLLED for (int phase = 0; phase < spacing * spacing; ++phase) {
          int offsets[Tiles::kWindow];
          for (int i = 0, y = top; i < Tiles::kWindow; ++i, y += w.dy) {
            const int line = IsSpread ? y * spacing + phase / spacing : y;
            offsets[i] = y >= 0 && y < w.height
                             ? (line * w.width + x) * spacing + (IsSpread ? phase % spacing : 0)
                             : -1;
          }
          A factors[kTaps][kOutputRows];
          for (int p = 0; p < kTaps; ++p) {
            const int tap = min(first + p, w.size - 1) * w.size + q;
            const T* plane =
                weights +
                (group * w.size * w.size + (IsSpread ? w.size * w.size - 1 - tap : tap)) * fine;
            for (int i = 0; i < kOutputRows; ++i)
              factors[p][i] =
                  value_at(plane, IsSpread ? offsets[i / Sub + p] : tiling.offset_of(own, i));
          }
          const T* plane = source + channel * (IsSpread ? fine : coarse);
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            A values[Tiles::kWindow];
            for (int i = 0; i < Tiles::kWindow; ++i) values[i] = value_at(plane, offsets[i]);
            for (int p = 0; p < kTaps; ++p) {
              for (int i = 0; i < kOutputRows; ++i) {
                if (first + p < w.size) sums[c][i] += factors[p][i] * values[i / Sub + p];
              }
            }
            plane += c + 1 < channels ? (IsSpread ? fine : coarse) : 0;
          }
        }
      }
    }
    for (int i = 0; i < kOutputRows; ++i) {
      const int y = own.y + i * w.dy;
      const int offset = !IsSpread      ? tiling.offset_of(own, i)
                         : y < w.height ? y * w.width + own.x
                                        : -1;
      for (int c = 0; c < kChannels; ++c) {
        if (offset >= 0 && c < channels)
          __stcs(target + (channel + c) * (IsSpread ? coarse : fine) + offset, T(sums[c][i]));
      }
    }
  });
}

// A thread has a block of taps, and goes through the channels.
template <int Sub, int Across, typename T>
void match(const Context& context, const Windows& w, const T* fine_maps, const T* coarse_maps,
           T* weights) {
  using A = Working<T>;
  using Tiles = Tiling<Sub>;
  const Tiles tiling(w, true);
  const int across = ceil_div(w.size, Across), blocks = across * ceil_div(w.size, kTaps);
  const int64_t coarse = w.height * w.width, fine = coarse * w.scale * w.scale;
  for_each(context, w.groups * blocks, tiling.threads(), [=] __device__(int64_t task, int thread) {
    const auto own = tiling.place_of(thread);
    const int64_t group = task / blocks;
    const int top = int(task % blocks) / across * kTaps,
              left = int(task % blocks) % across * Across;
    int offsets[Across][Tiles::kWindow], own_offsets[kOutputRows], any = -1;
    for (int q = 0; q < Across; ++q) {
      for (int i = 0; i < Tiles::kWindow; ++i) {
        const int x = own.x + (left + q - w.radius) * w.dx, y = own.y + (top + i - w.radius) * w.dy;
        const bool is_inside = left + q < w.size && x >= 0 && x < w.width && y >= 0 && y < w.height;
        any &= offsets[q][i] = is_inside ? y * w.width + x : -1;
      }
    }
    for (int i = 0; i < kOutputRows; ++i) own_offsets[i] = tiling.offset_of(own, i);
    A sums[Across][kTaps][kOutputRows] = {};
    const T *first = fine_maps + group * w.channels * fine,
            *second = coarse_maps + group * w.channels * coarse;
    // What lies outside is read at the map's start, and dropped at the end.
#pragma unroll 2
    for (int64_t c = any < 0 ? w.channels : 0; c < w.channels;
         ++c, first += fine, second += coarse) {
      A values[kOutputRows];
      for (int i = 0; i < kOutputRows; ++i)
        values[i] = A(__ldg(first + unsigned(max(own_offsets[i], 0))));
      for (int q = 0; q < Across; ++q) {
        for (int row = 0; row < Tiles::kWindow; ++row) {
          const A other = A(__ldg(second + unsigned(max(offsets[q][row], 0))));
          for (int i = 0; i < kOutputRows; ++i) {
            if (row - i / Sub >= 0 && row - i / Sub < kTaps)
              sums[q][row - i / Sub][i] += values[i] * other;
          }
        }
      }
    }
#pragma unroll
    for (int q = 0; q < Across; ++q) {
#pragma unroll
      for (int p = 0; p < kTaps; ++p) {
        T* plane = weights + ((group * w.size + top + p) * w.size + left + q) * fine;
        for (int i = 0; i < kOutputRows; ++i) {
          if (top + p < w.size && left + q < w.size && own_offsets[i] >= 0)
            __stcs(plane + own_offsets[i], T(offsets[q][i / Sub + p] >= 0 ? sums[q][p][i] : 0));
        }
      }
    }
  });
}

// All dense, and of one dtype. The pass says which of the three is the result.
void windows(const Context& context, const Tensor& fine, const Tensor& weights,
             const Tensor& coarse, const Options& options) {
  const Windows w(fine, weights, options);
  const WindowPass pass = window_pass_in(options);
  with_float_type(fine.dtype, [&](auto stored) {
    using T = decltype(stored);
    T *own = fine.data<T>(), *window = weights.data<T>(), *other = coarse.data<T>();
    if (pass == WindowPass::spread) return gather<1, true, T>(context, w, own, window, other);
    if constexpr (sizeof(T) < 8) {
      if (w.scale % 2 == 0 && pass == WindowPass::mix)
        return gather<2, false, T>(context, w, other, window, own);
      if (w.scale % 2 == 0) return match<2, 3, T>(context, w, own, other, window);
    }
    if (pass == WindowPass::mix) return gather<1, false, T>(context, w, other, window, own);
    match<1, sizeof(T) < 8 ? 3 : 1, T>(context, w, own, other, window);
  });
}
CVOPS_KERNEL(windows);

}  // namespace
}  // namespace cvops::cuda

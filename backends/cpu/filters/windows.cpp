// The mix, match and spread passes (see common/filters/windows.h) on the CPU. Threads take rows of
// the result, and SIMD lanes run along a row. The plan repeats each coarse pixel `scale` times
// along x, so that both maps have the same width and every load is contiguous. Each pass gathers,
// so no two threads write to the same element.
#include "common/filters/windows.h"

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

constexpr int kChannelBlock = 8;  // channels that share each loaded weight

// Computes one row of up to kChannelBlock channels: a fine row for mix, or a coarse row if
// IsSpread.
template <bool IsSpread, typename A>
void gather_row(const Windows& w, const A* source, const A* weights, A* target, int row,
                int channels) {
  const int64_t width = int64_t(w.width) * w.scale, coarse = w.height * width,
                fine = coarse * w.scale;
  int64_t planes[kChannelBlock];
  for (int c = 0; c < kChannelBlock; ++c)
    planes[c] = std::min(c, channels - 1) * (IsSpread ? fine : coarse);
  for_each_vector<A>(width, [&](auto part, int64_t x) {
    Vector<A> sums[kChannelBlock] = {};
    for (int p = 0; p < w.size; ++p) {
      const int y = IsSpread ? row - (p - w.radius) * w.dy : row / w.scale + (p - w.radius) * w.dy;
      if (y < 0 || y >= w.height) continue;
      for (int64_t source_row = IsSpread ? y * w.scale : y,
                   end = source_row + (IsSpread ? w.scale : 1);
           source_row < end; ++source_row) {
        for (int q = 0; q < w.size; ++q) {
          const int64_t from = x + int64_t(IsSpread ? w.radius - q : q - w.radius) * w.dx * w.scale;
          const LaneRange<A> lanes(-from, width - std::max(x, from));
          if (lanes.is_empty()) continue;
          const int64_t offset = source_row * width + from;
          const Vector<A> weight =
              lanes.read(weights + (p * w.size + q) * fine + (IsSpread ? offset : row * width + x));
#pragma GCC unroll 8
          for (int c = 0; c < kChannelBlock; ++c)
            sums[c] = multiply_add(weight, lanes.read(source + planes[c] + offset), sums[c]);
        }
      }
    }
#pragma GCC unroll 8
    for (int c = 0; c < kChannelBlock; ++c) {
      if (c < channels)
        part.write(target + c * (IsSpread ? coarse : fine) + row * width + x, 0, sums[c]);
    }
  });
}

// Computes one fine row of the weights, for every tap. It takes 32 channels at a time, so that
// their rows stay in the L1 cache.
template <typename A>
void match_row(const Windows& w, const A* fine_maps, const A* coarse_maps, A* weights, int row) {
  constexpr int kChannels = 32, kTaps = 5;
  const int64_t width = int64_t(w.width) * w.scale, coarse = w.height * width,
                fine = coarse * w.scale;
  for (int tap = 0; tap < w.size * w.size; ++tap)
    std::fill_n(weights + tap * fine + row * width, width, 0);
  for (int64_t first = 0; first < w.channels; first += kChannels) {
    const int channels = std::min<int64_t>(kChannels, w.channels - first);
    for (int p = 0; p < w.size; ++p) {
      const int y = row / w.scale + (p - w.radius) * w.dy;
      if (y < 0 || y >= w.height) continue;
      for_each_vector<A>(width, [&](auto part, int64_t x) {
        for (int q = 0; q < w.size; q += kTaps) {
          const int64_t step = int64_t(w.dx) * w.scale, from = x + (q - w.radius) * step;
          const auto range = [&](int i) {
            return LaneRange<A>(-from - i * step, q + i < w.size ? width - from - i * step : 0);
          };
          const LaneRange<A> lanes[kTaps] = {range(0), range(1), range(2), range(3), range(4)};
          const A *fine_data = fine_maps + first * fine + row * width + x,
                  *coarse_data = coarse_maps + first * coarse + y * width + from;
          Vector<A> sums[kTaps] = {};
          for (int c = 0; c < channels; ++c, fine_data += fine, coarse_data += coarse) {
            const Vector<A> value = part.read(fine_data, 0);
#pragma GCC unroll 5
            for (int i = 0; i < kTaps; ++i)
              sums[i] = multiply_add(value, lanes[i].read(coarse_data + i * step), sums[i]);
          }
#pragma GCC unroll 5
          for (int i = 0; i < kTaps; ++i) {
            if (lanes[i].is_empty()) continue;
            A *target = weights + (p * w.size + q + i) * fine + row * width + x, values[kLanes<A>];
            store(values, sums[i]);
            part.write(target, 0, part.read(target, 0) + lanes[i].read(values));
          }
        }
      });
    }
  }
}

// `fine` is (N, C, H * scale, W * scale), `weights` is (N, groups * size * size, H * scale, W *
// scale), and `coarse` is (N, C, H, W * scale). All are contiguous. `work` says which of the three
// is written.
CVOPS_KERNEL(windows, const Context& context, Arg<kFloat32Or64, 4> fine, Arg<kSame, 4> weights,
             Arg<kSame, 4> coarse, WindowPass work, WindowsOptions options) {
  const Windows w(fine, weights, options);
  const int64_t plane = fine.sizes[2] * fine.sizes[3], taps = w.size * w.size;
  const int64_t blocks = work == WindowPass::match ? 1 : ceil_div(w.channels, kChannelBlock);
  const int rows = work == WindowPass::spread ? coarse.sizes[2] : fine.sizes[2];
  dispatch_working_type(fine.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, w.groups * blocks, rows, fine.numel() * taps, [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t task, int64_t first, int64_t last) {
        const int64_t group = task / blocks, skipped = task % blocks * kChannelBlock,
                      channel = group * w.channels + skipped;
        A *fine_data = fine.data<A>() + channel * plane,
          *coarse_data = coarse.data<A>() + channel * (plane / w.scale);
        A* window = weights.data<A>() + group * taps * plane;
        const int channels = std::min<int64_t>(kChannelBlock, w.channels - skipped);
        for (int row = first; row < last; ++row) {
          if (work == WindowPass::mix)
            gather_row<false>(w, coarse_data, window, fine_data, row, channels);
          if (work == WindowPass::spread)
            gather_row<true>(w, fine_data, window, coarse_data, row, channels);
          if (work == WindowPass::match) match_row(w, fine_data, coarse_data, window, row);
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

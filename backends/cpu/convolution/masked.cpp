// The copies of masked convolution between maps (N, C, H, W) and rows of channels, on the CPU. A
// task takes a range of one image's pixels, and transposes square tiles of them in SIMD registers.
// Only pixels that have a row are stored to or loaded from the rows.
#include "cpu/core/memory.h"
#include "cpu/core/portable.h"
#include "cpu/core/transpose.h"

// These kernels are written once for both backends, on what the portable header supplies.
#include "common/convolution/masked.h"

namespace cvops::cpu {
namespace {

// A tile of up to kLanes pixels by kLanes channels.
template <typename A>
struct TransposeTile {
  A *planes, *rows;  // Both point at the tile's first channel.
  const int* slots;
  int pixels, channels;
  unsigned used;  // This has a bit for each pixel that has a row.
};

template <typename A, typename Body>
void for_each_tile(const Context& context, const Tensor& maps, const Tensor& slots,
                   const Tensor& rows, const Body& body) {
  constexpr int64_t kSide = kLanes<A>, kTilesPerTask = 64;
  const int64_t channels = maps.sizes[1], pixels = maps.sizes[2] * maps.sizes[3];
  parallel_region(context, maps.sizes[0], ceil_div(pixels, kTilesPerTask * kSide), 4 * maps.numel(),
                  [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t image, int64_t task, int64_t last) {
      for (; task < last; ++task) {
        const int64_t first = task * kTilesPerTask * kSide;
        const int count = std::min(kTilesPerTask * kSide, pixels - first);
        const int* task_slots = slots.data<int>() + image * pixels + first;
        unsigned used[kTilesPerTask] = {};
        for (int i = 0; i < count; ++i)
          used[i / kSide] |= unsigned(task_slots[i] >= 0) << i % kSide;
        for (int64_t c = 0; c < channels; c += kSide) {
          A* planes = maps.data<A>() + (image * channels + c) * pixels + first;
          for (int i = 0; i < count; i += kSide)
            body(TransposeTile<A>{planes + i, rows.data<A>() + c, task_slots + i,
                                  std::min<int>(kSide, count - i),
                                  int(std::min(kSide, channels - c)), used[i / kSide]},
                 pixels, channels);
        }
      }
    });
  });
}

// Copies maps (N, C, H, W) to rows (R, C). slots (N * H * W) holds each pixel's row, or -1 to skip
// it. All are contiguous.
CVOPS_KERNEL(rows_of_pixels, const Context& context, Arg<kFloat32Or64, 4> maps,
             Arg<kInt32, 1> slots, Arg<kSame, 2> rows) {
  dispatch_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    for_each_tile<A>(context, maps, slots, rows,
                     [](const TransposeTile<A>& s, int64_t plane, int64_t pitch) {
      if (!s.used) return;
      Vector<A> values[kLanes<A>];
      for (int c = 0; c < kLanes<A>; ++c) {
        values[c] = c < s.channels ? load(s.planes + c * plane, s.pixels) : Vector<A>{};
        prefetch(s.planes + (kLanes<A> + c) * plane, 1);  // The hardware cannot predict these gaps.
      }
      transpose(values);
      for_each_bit(s.used,
                   [&](int i) { store(s.rows + s.slots[i] * pitch, values[i], s.channels); });
    });
  });
}

// Copies rows (R, C) to maps (N, C, H, W), with slots as above. A pixel without a row gets zeros.
CVOPS_KERNEL(pixels_of_rows, const Context& context, Arg<kFloat32Or64, 2> rows,
             Arg<kInt32, 1> slots, Arg<kSame, 4> maps) {
  prefault_output(context, maps);
  dispatch_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    for_each_tile<A>(context, maps, slots, rows,
                     [](const TransposeTile<A>& s, int64_t plane, int64_t pitch) {
      Vector<A> values[kLanes<A>];
      for (int i = 0; i < kLanes<A>; ++i)
        values[i] = s.used >> i & 1 ? load(s.rows + s.slots[i] * pitch, s.channels) : Vector<A>{};
      if (s.used) transpose(values);
      for (int c = 0; c < s.channels; ++c) store(s.planes + c * plane, values[c], s.pixels);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

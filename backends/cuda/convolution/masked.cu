// The copies of masked convolution between maps (N, C, H, W) and rows of channels, on CUDA. `slots`
// holds each pixel's row, or -1.
#include "cuda/core/portable.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

// These kernels are written once for both backends, on what the portable header supplies.
#include "common/convolution/masked.h"

namespace cvops::cuda {
namespace {

constexpr int kWarps = 4, kPacks = 4, kTilePacks = kWarps * kPacks;

struct Maps {
  int64_t images, channels, pixels;

  explicit Maps(const Tensor& maps)
      : images(maps.sizes[0]), channels(maps.sizes[1]), pixels(maps.sizes[2] * maps.sizes[3]) {}
};

// Transposes a tile of 32 pixels by kTilePacks 16-byte packs of channels per block. Each lane reads
// one pixel, and each warp kPacks packs of its channels. The tile passes through shared memory so
// that the stores are coalesced too, since scattered 16-byte stores take three times as long.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarpSize) void maps_to_rows(Maps m, FastDivisor tiles_per_row,
                                                                  const T* maps, const int* slots,
                                                                  uint4* rows) {
  constexpr int kWidth = kMaxLoadBytes / sizeof(T);
  const int lane = lane_id(), warp = threadIdx.x / kWarpSize;
  const int64_t image = slice_of_block(), pixel = blockIdx.x / tiles_per_row * kWarpSize + lane;
  const int slot = image < m.images && pixel < m.pixels ? slots[image * m.pixels + pixel] : -1;
  if (!ballot(slot >= 0)) return;

  const int64_t first_pack = int64_t(blockIdx.x % tiles_per_row) * kTilePacks;
  const int64_t channel = (first_pack + warp * kPacks) * kWidth;
  const int remaining = slot < 0 ? 0 : min(m.channels - channel, int64_t(INT_MAX));
  const T* source = maps + (image * m.channels + channel) * m.pixels + pixel;
  alignas(kMaxLoadBytes) T values[kPacks * kWidth];
  for (int c = 0; c < kPacks * kWidth; ++c, source += m.pixels)
    values[c] = c < remaining ? __ldg(source) : T(0.f);
  __shared__ uint4 tile[kWarpSize][kTilePacks + 1];
  for (int i = 0; i < kPacks; ++i)
    tile[lane][warp * kPacks + i] = reinterpret_cast<uint4*>(values)[i];
  __syncthreads();

  const int64_t packs = ceil_div(m.channels, kWidth);
  for (int i = 0; i < kPacks; ++i) {
    const int index = i * kWarps * kWarpSize + threadIdx.x, pack = index % kTilePacks;
    const int row = shuffle(slot, index / kTilePacks);
    if (row >= 0 && first_pack + pack < packs)
      rows[row * packs + first_pack + pack] = tile[index / kTilePacks][pack];
  }
}

// Copies maps (N, C, H, W) to rows (R, C rounded up to 16 bytes), which it pads with zeros. slots
// is (N * H * W). All are contiguous.
CVOPS_KERNEL(rows_of_pixels, const Context& context, Arg<kFloat, 4> maps, Arg<kInt32, 1> slots,
             Arg<kSame, 2> rows) {
  if (maps.numel() == 0) return;
  const Maps m(maps);
  const int64_t tiles_per_row =
      ceil_div(m.channels * size_of(maps.dtype), kTilePacks * kMaxLoadBytes);
  const Grid grid{ceil_div(m.pixels, kWarpSize) * tiles_per_row, kWarps * kWarpSize, 0,
                  int(m.images)};
  dispatch_float_type(maps.dtype, [&](auto stored) {
    using T = decltype(stored);
    launch(context, maps_to_rows<T>, grid, m, FastDivisor(tiles_per_row), maps.data<const T>(),
           slots.data<const int>(), rows.data<uint4>());
  });
}

// A thread copies 16 channels of one pixel. Neighbouring threads have neighbouring pixels, so that
// the stores are coalesced.
template <typename T>
void rows_to_maps(const Context& context, Maps m, const T* rows, const int* slots, T* maps) {
  constexpr int kChannels = 16;
  const int64_t parts = ceil_div(m.channels, kChannels);
  for_each(context, m.images * parts, m.pixels, [=] __device__(int64_t part, int64_t pixel) {
    const int64_t image = part < parts ? 0 : part / parts;
    const int64_t first = (part - image * parts) * kChannels, remaining = m.channels - first;
    const int slot = slots[image * m.pixels + pixel];
    T values[kChannels];
    for (int c = 0; c < kChannels; ++c)
      values[c] = slot >= 0 && c < remaining ? rows[slot * m.channels + first + c] : T(0.f);
    T* target = maps + (image * m.channels + first) * m.pixels + pixel;
    for (int c = 0; c < kChannels; ++c) {
      if (c < remaining) target[c * m.pixels] = values[c];
    }
  });
}

// Copies rows (R, C) to maps (N, C, H, W), with slots as above. A pixel without a row gets zeros.
CVOPS_KERNEL(pixels_of_rows, const Context& context, Arg<kFloat, 2> rows, Arg<kInt32, 1> slots,
             Arg<kSame, 4> maps) {
  dispatch_float_type(maps.dtype, [&](auto stored) {
    using T = decltype(stored);
    rows_to_maps(context, Maps(maps), rows.data<const T>(), slots.data<const int>(),
                 maps.data<T>());
  });
}

}  // namespace
}  // namespace cvops::cuda

// psa_mask on CUDA. A block takes one pair of rows y and y', and moves a 64 x 64 tile of (x, x')
// through shared memory. The input is contiguous along the tile's diagonals, and the result along
// its rows or columns, so the accesses to both coalesce. That is because x' - x, which is constant
// on a diagonal, selects the input's channel. The code calls x' and y' `other_x` and `other_y`.
#include "common/rearrange/psa_mask.h"
#include "cuda/core/copy.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

using psa::Layout;

constexpr int kTileSize = 64, kThreads = 128, kLinesPerStep = kThreads / kTileSize;
// The number of loads that a thread has in flight.
constexpr int kBatch = 16;

// This block's tile. It is accessed in lines, which are diagonals for the input and rows for the
// result. The tile is stored as (x, x') to distribute and as (x', x) to collect, so that this holds
// for both. A thread has the same `position` on every line, whereas `positions` is the map's H * W.
struct Tile {
  int x_count, other_x_count, position = threadIdx.x % kTileSize;
  int64_t positions, window_offset, result_offset;
  // `column` is the window column on the tile's main diagonal. `columns` is the window's width, or
  // 0 if the window does not reach from y to y'.
  int column, columns;
  bool distributes;

  __device__ Tile(const Layout& layout, unsigned tiles_per_row) : positions(layout.positions()) {
    unsigned rest = blockIdx.x;
    const auto next = [&](unsigned count) {
      const unsigned digit = rest % count;
      rest /= count;
      return int(digit);
    };
    // Consecutive blocks have the same y' - y, so they access adjacent rows of the same input
    // channels.
    const int x = next(tiles_per_row) * kTileSize, other_x = next(tiles_per_row) * kTileSize,
              height = layout.height;
    const int y = next(height), ahead = y + next(height),
              other_y = ahead < height ? ahead : ahead - height;
    const int row = other_y - y + layout.middle_row();
    distributes = layout.distributes;
    x_count = min(int(layout.width) - x, kTileSize),
    other_x_count = min(int(layout.width) - other_x, kTileSize);
    column = other_x - x + layout.middle_column();
    columns = row >= 0 && row < layout.window_rows ? layout.window_columns : 0;
    window_offset = layout.window_offset(rest, row, y) + x + position;
    result_offset = layout.result_offset(rest, y, other_y) + position +
                    (distributes ? x * positions + other_x : other_x * positions + x);
  }

  // Calls body(i, whether it is inside the window, index in the input, index in the tile) for a
  // batch of diagonals. A diagonal wraps around the tile's edge, so that every line is full.
  template <typename Body>
  __device__ __forceinline__ void along_diagonals(int first_line, int start,
                                                  const Body& body) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int line = first_line + i * kLinesPerStep, ahead = start + line;
      const int other = ahead < other_x_count ? ahead : ahead - other_x_count,
                at = column + other - position;
      if (line >= other_x_count) break;
      const int cell = distributes ? position * kPitch + other : other * kPitch + position;
      body(i, unsigned(at) < unsigned(columns), window_offset + at * positions, cell);
    }
  }

  // Calls body(i, index in the result, index in the tile) for a batch of rows.
  template <typename Body>
  __device__ __forceinline__ void along_rows(int first_line, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int line = first_line + i * kLinesPerStep;
      if (line >= rows()) break;
      body(i, result_offset + line * positions, line * kPitch + position);
    }
  }

  __device__ int rows() const { return distributes ? x_count : other_x_count; }
  __device__ int row_length() const { return distributes ? other_x_count : x_count; }

  // The tile needs no padding: with this pitch a diagonal steps by an odd number of elements, which
  // avoids bank conflicts.
  static constexpr int kPitch = kTileSize;
};

// The forward pass reads diagonals and writes rows, and the backward pass does the reverse. Values
// are only moved, so Word is an integer of the dtype's size.
template <bool Backward, typename Word>
__global__ __launch_bounds__(kThreads) void move_tiles(const Layout layout, unsigned tiles_per_row,
                                                       Word* __restrict__ windows,
                                                       Word* __restrict__ result) {
  __shared__ Word tile[kTileSize * Tile::kPitch];
  const Tile geometry(layout, tiles_per_row);
  if (Backward && geometry.columns == 0) return;
  const int first = threadIdx.x / kTileSize, step = kBatch * kLinesPerStep,
            start = geometry.position % geometry.other_x_count;
  const int diagonals = geometry.position < geometry.x_count ? geometry.other_x_count : 0;
  const int rows = geometry.position < geometry.row_length() ? geometry.rows() : 0;
  Word words[kBatch];
  if constexpr (Backward) {
    for (int line = first; line < rows; line += step) {
      geometry.along_rows(line,
                          [&](int i, int64_t index, int) { words[i] = __ldg(result + index); });
      geometry.along_rows(line, [&](int i, int64_t, int cell) { tile[cell] = words[i]; });
    }
    __syncthreads();
    for (int line = first; line < diagonals; line += step) {
      geometry.along_diagonals(line, start, [&](int, bool exists, int64_t index, int cell) {
        if (exists) windows[index] = tile[cell];
      });
    }
  } else {
    for (int line = first; line < diagonals; line += step) {
      geometry.along_diagonals(line, start, [&](int i, bool exists, int64_t index, int) {
        words[i] = exists ? __ldg(windows + index) : 0;
      });
      geometry.along_diagonals(line, start,
                               [&](int i, bool, int64_t, int cell) { tile[cell] = words[i]; });
    }
    __syncthreads();
    for (int line = first; line < rows; line += step) {
      geometry.along_rows(line, [&](int, int64_t index, int cell) { result[index] = tile[cell]; });
    }
  }
}

template <bool Backward>
void move(const Context& context, const Tensor& windows, const Tensor& result,
          const psa::LayoutOptions& options) {
  const Layout layout(windows, options);
  // The kernel never writes the gradient of the parts of a window that lie outside the map.
  if (Backward) fill_with_zeros(context, windows);
  const int64_t tiles_per_row = ceil_div(layout.width, kTileSize);
  const Grid grid{layout.images * layout.height * layout.height * tiles_per_row * tiles_per_row,
                  kThreads};
  dispatch_float_type(windows.dtype, [&](auto value) {
    using Word =
        std::conditional_t<sizeof(value) == 2, unsigned short,
                           std::conditional_t<sizeof(value) == 4, unsigned, unsigned long long>>;
    launch(context, move_tiles<Backward, Word>, grid, layout, unsigned(tiles_per_row),
           windows.data<Word>(), result.data<Word>());
  });
}

// `input` is (N, window rows * window columns, H, W) and `output` is (N, H * W, H, W), both
// contiguous.
CVOPS_KERNEL(psa_mask_forward, const Context& context, Arg<kFloat, 4> input, Arg<kSame, 4> output,
             psa::LayoutOptions options) {
  move<false>(context, input, output, options);
}

// `grad_input` is (N, window rows * window columns, H, W) and `grad` is (N, H * W, H, W), both
// contiguous.
CVOPS_KERNEL(psa_mask_backward, const Context& context, Arg<kFloat, 4> grad_input,
             Arg<kSame, 4> grad, psa::LayoutOptions options) {
  move<true>(context, grad_input, grad, options);
}

}  // namespace
}  // namespace cvops::cuda

// A block takes a pair of rows, y and y', and a square of (x, x') through shared memory. The
// windows are dense along the square's diagonals, and the result along its rows or columns.
#include "common/rearrange/psa_mask.h"
#include "cuda/core/copy.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

using psa::Layout;

constexpr int kSide = 64, kThreads = 128, kLinesAtOnce = kThreads / kSide;
// Loads in flight.
constexpr int kBatch = 16;

// Its lines are diagonals on one side and rows on the other. A thread has one place on each line.
struct Square {
  int xs, other_xs, place = threadIdx.x % kSide;
  int64_t positions, in_windows, in_result;
  int column, columns;  // the window's column on the main diagonal, and how many it has
  bool distributes;

  __device__ Square(const Layout& layout, unsigned across) : positions(layout.positions()) {
    unsigned rest = blockIdx.x;
    const auto next = [&](unsigned count) {
      const unsigned digit = rest % count;
      rest /= count;
      return int(digit);
    };
    // Neighbouring blocks have one y' - y, and so neighbouring rows of the same windows.
    const int x = next(across) * kSide, other_x = next(across) * kSide, height = layout.height;
    const int y = next(height), ahead = y + next(height),
              other_y = ahead < height ? ahead : ahead - height;
    const int row = other_y - y + layout.middle_row();
    distributes = layout.distributes;
    xs = min(int(layout.width) - x, kSide), other_xs = min(int(layout.width) - other_x, kSide);
    column = other_x - x + layout.middle_column();
    columns = row >= 0 && row < layout.window_rows ? layout.window_columns : 0;
    in_windows = layout.in_windows(rest, row, y) + x + place;
    in_result = layout.in_result(rest, y, other_y) + place +
                (distributes ? x * positions + other_x : other_x * positions + x);
  }

  // Calls body(i, whether the window has it, its index, its cell) for a batch of lines. A diagonal
  // wraps around, so that every line is full.
  template <typename Body>
  __device__ __forceinline__ void along_diagonals(int first_line, int start,
                                                  const Body& body) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int line = first_line + i * kLinesAtOnce, ahead = start + line;
      const int other = ahead < other_xs ? ahead : ahead - other_xs, at = column + other - place;
      if (line >= other_xs) break;
      const int cell = distributes ? place * kPitch + other : other * kPitch + place;
      body(i, unsigned(at) < unsigned(columns), in_windows + at * positions, cell);
    }
  }

  template <typename Body>
  __device__ __forceinline__ void along_rows(int first_line, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int line = first_line + i * kLinesAtOnce;
      if (line >= rows()) break;
      body(i, in_result + line * positions, line * kPitch + place);
    }
  }

  __device__ int rows() const { return distributes ? xs : other_xs; }
  __device__ int row_length() const { return distributes ? other_xs : xs; }

  // A diagonal then steps by an odd number of banks.
  static constexpr int kPitch = kSide;
};

template <bool Backward, typename Word>
__global__ __launch_bounds__(kThreads) void move_squares(const Layout layout, unsigned across,
                                                         Word* __restrict__ windows,
                                                         Word* __restrict__ result) {
  __shared__ Word tile[kSide * Square::kPitch];
  const Square square(layout, across);
  if (Backward && square.columns == 0) return;
  const int first = threadIdx.x / kSide, step = kBatch * kLinesAtOnce,
            start = square.place % square.other_xs;
  const int diagonals = square.place < square.xs ? square.other_xs : 0;
  const int rows = square.place < square.row_length() ? square.rows() : 0;
  Word words[kBatch];
  if constexpr (Backward) {
    for (int line = first; line < rows; line += step) {
      square.along_rows(line, [&](int i, int64_t index, int) { words[i] = __ldg(result + index); });
      square.along_rows(line, [&](int i, int64_t, int cell) { tile[cell] = words[i]; });
    }
    __syncthreads();
    for (int line = first; line < diagonals; line += step) {
      square.along_diagonals(line, start, [&](int, bool exists, int64_t index, int cell) {
        if (exists) windows[index] = tile[cell];
      });
    }
  } else {
    for (int line = first; line < diagonals; line += step) {
      square.along_diagonals(line, start, [&](int i, bool exists, int64_t index, int) {
        words[i] = exists ? __ldg(windows + index) : 0;
      });
      square.along_diagonals(line, start,
                             [&](int i, bool, int64_t, int cell) { tile[cell] = words[i]; });
    }
    __syncthreads();
    for (int line = first; line < rows; line += step) {
      square.along_rows(line, [&](int, int64_t index, int cell) { result[index] = tile[cell]; });
    }
  }
}

template <bool Backward>
void move(const Context& context, const Tensor& windows, const Tensor& result,
          const psa::LayoutOptions& options) {
  const Layout layout(windows, options);
  if (Backward) fill_with_zeros(context, windows);
  const int64_t across = ceil_div(layout.width, kSide);
  const Grid grid{layout.images * layout.height * layout.height * across * across, kThreads};
  with_float_type(windows.dtype, [&](auto value) {
    using Word =
        std::conditional_t<sizeof(value) == 2, unsigned short,
                           std::conditional_t<sizeof(value) == 4, unsigned, unsigned long long>>;
    launch(context, move_squares<Backward, Word>, grid, layout, unsigned(across),
           windows.data<Word>(), result.data<Word>());
  });
}

CVOPS_KERNEL(psa_mask_forward, const Context& context, Arg<kFloat, 4> input, Arg<kSame, 4> output,
             psa::LayoutOptions options) {
  move<false>(context, input, output, options);
}

CVOPS_KERNEL(psa_mask_backward, const Context& context, Arg<kFloat, 4> grad_input,
             Arg<kSame, 4> grad, psa::LayoutOptions options) {
  move<true>(context, grad_input, grad, options);
}

}  // namespace
}  // namespace cvops::cuda

// psa_mask on CUDA. Each position (y, x) has two matrices: its window, and its pairs with all
// positions. One is the other shifted and padded with zeros, so both passes are one kernel, which
// copies a source matrix to a target. It writes every element of the target once.
//
// A block takes consecutive positions, and some columns of one row of their targets. The shift
// differs from one position to the next, so the values pass through shared memory.
#include "common/rearrange/psa_mask.h"

#include <algorithm>

#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 256;
// The number of loads that a thread has in flight.
constexpr int kBatch = 16;
// A block's tile has this many positions.
template <typename Word>
constexpr int kTilePositions = sizeof(Word) == 2 ? 128 : 64;
// A block reads at most this many bytes of each position, and writes at most this many columns.
constexpr int kMaxSpanBytes = 256, kMaxChunk = 256;

// A view of a tensor as one matrix for each image and position.
struct Matrices {
  int rows, columns;
  unsigned column_stride, position_stride;
  int64_t row_stride = int64_t(columns) * column_stride, image_stride = rows * row_stride;

  static Matrices windows(const psa::Layout& layout) {
    return {int(layout.window_rows), int(layout.window_columns), unsigned(layout.positions()), 1};
  }
  static Matrices pairs(const psa::Layout& layout) {
    const int height = layout.height, width = layout.width;
    const unsigned positions = layout.positions();
    if (!layout.distributes) return {height, width, positions, 1};
    return {height, width, 1, positions, width, int64_t(positions) * positions};
  }

  __device__ int64_t offset(unsigned image, unsigned position, unsigned row,
                            unsigned column) const {
    return image * image_stride + row * row_stride + uint64_t(column) * column_stride +
           uint64_t(position) * position_stride;
  }
};

struct Plan {
  Matrices source, target;
  // The source of a target's element is further on by sign * (position - middle), along each axis.
  int sign, middle_row, middle_column, positions;
  // A block writes `chunk` columns, which come from at most `span` columns of the source.
  int chunks, chunk, span;
  // A store that covers only part of a sector makes L2 fetch the rest. The backward pass mostly
  // stores. So unless its planes start on sectors, a block moves back its share of each to where
  // one starts. It then reads `halo` positions before its own.
  int halo, blocks_per_plane;
  FastDivisor by_width, by_blocks_per_plane, by_rows, by_chunks, by_chunk, by_span;

  Plan(const psa::Layout& layout, bool is_backward, int word_bytes, int tile_positions)
      : source(Matrices::windows(layout)),
        target(Matrices::pairs(layout)),
        sign(is_backward ? 1 : -1),
        middle_row(layout.middle_row()),
        middle_column(layout.middle_column()),
        positions(layout.positions()),
        by_width(layout.width) {
    if (is_backward) std::swap(source, target);
    const int max_span = kMaxSpanBytes / word_bytes;
    chunks = ceil_div(target.columns, source.columns > max_span ? max_span : kMaxChunk);
    chunk = ceil_div(target.columns, chunks), span = std::min(chunk, source.columns);
    const int sector = kSectorBytes / word_bytes;
    halo = is_backward && positions % sector ? sector : 0;
    blocks_per_plane = ceil_div(positions + halo, tile_positions - halo);
    by_blocks_per_plane = FastDivisor(blocks_per_plane);
    by_rows = FastDivisor(target.rows), by_chunks = FastDivisor(chunks);
    by_chunk = FastDivisor(chunk), by_span = FastDivisor(span);
  }
};

// One position's share of a block's work.
struct alignas(16) Run {
  int64_t offset;  // This locates its first element in the tensor whose columns are adjacent.
  int shift;       // Target i is source i + shift.
  unsigned count;  // This many sources exist. It is 0 if their row does not.
};

// Calls place(i, cell) for i = first, first + Step, ... below `end`. It returns the address of a
// word, and sets the cell of the tile that gets that word.
template <int Step, typename Word, typename Place>
__device__ __forceinline__ void load_tile(Word* tile, int first, int end, Place place) {
  CVOPS_NO_UNROLL
  for (; first < end; first += kBatch * Step) {
    Word words[kBatch];
    int cells[kBatch];
    for (int k = 0; k < kBatch; ++k)
      words[k] = __ldg(place(min(first + k * Step, end - 1), cells[k]));
    for (int k = 0; k < kBatch; ++k) tile[cells[k]] = words[k];
  }
}

// A block's tile is (span, positions). The padding avoids bank conflicts along its first axis.
template <typename Word>
constexpr int kPitch = kTilePositions<Word> + (sizeof(Word) == 2 ? 2 : 1);

// Consecutive threads take consecutive positions, which are adjacent in memory. The exception is
// the result of "distribute", whose columns are adjacent. Values are only moved, so Word is an
// integer of the dtype's size.
template <typename Word>
__global__ __launch_bounds__(kThreads) void shift_matrices(const __grid_constant__ Plan p,
                                                           const Word* source, Word* target) {
  constexpr int kPositions = kTilePositions<Word>, kLines = kThreads / kPositions,
                pitch = kPitch<Word>;
  __shared__ Run runs[kPositions];
  extern __shared__ uint4 memory[];
  Word* tile = reinterpret_cast<Word*>(memory);
  const unsigned plane = blockIdx.x / p.by_blocks_per_plane, row = plane / p.by_chunks % p.by_rows,
                 image = plane / p.by_chunks / p.by_rows;
  const int first_position = blockIdx.x % p.by_blocks_per_plane * (kPositions - p.halo) - p.halo;
  const int first_column = plane % p.by_chunks * p.chunk,
            columns = min(p.target.columns - first_column, p.chunk);

  const int own = threadIdx.x % kPositions, line = threadIdx.x / kPositions;
  // Beyond either end of the plane, the nearest position is read again.
  const unsigned position = min(max(first_position + own, 0), p.positions - 1);
  const unsigned source_row = row + p.sign * (position / p.by_width - p.middle_row);
  const int wanted = first_column + p.sign * (position % p.by_width - p.middle_column),
            first_read = max(min(wanted, p.source.columns - p.span), 0);
  const bool has_source = source_row < p.source.rows;
  const int64_t from = p.source.offset(image, position, has_source ? source_row : 0, first_read),
                to = p.target.offset(image, position, row, first_column);
  const bool reads_columns = p.source.position_stride > 1;
  const Run run{reads_columns ? from : to, wanted - first_read, has_source ? unsigned(p.span) : 0};
  if (line == 0) runs[own] = run;

  if (reads_columns) {
    const int end = __syncthreads_or(has_source) ? kPositions * p.span : 0;
    load_tile<kThreads>(tile, threadIdx.x, end, [&](unsigned i, int& cell) {
      cell = i % p.by_span * pitch + i / p.by_span;
      return source + runs[i / p.by_span].offset + i % p.by_span;
    });
  } else {
    // Threads go through their runs in rotated orders, so that neighbours read the same column.
    const unsigned rotation = first_read % p.by_span;
    load_tile<kLines>(tile, line, run.count, [&](unsigned i, int& cell) {
      i = min(i - rotation, i - rotation + p.span);
      cell = i * pitch + own;
      return Pack<Word, 1>::at(source + from, 0) + uint64_t(i) * p.source.column_stride;
    });
  }
  __syncthreads();

  const auto value = [&](const Run& run, int position, int column) {
    const unsigned i = column + run.shift;
    return i < run.count ? tile[i * pitch + position] : Word(0);
  };
  if (p.target.position_stride > 1) {
    const int end = min(p.positions - first_position, kPositions) * p.chunk;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < end; i += kThreads) {
      const Run other = runs[i / p.by_chunk];
      const unsigned column = i % p.by_chunk;
      const Word word = value(other, i / p.by_chunk, column);
      if (column < columns) target[other.offset + column] = word;
    }
    return;
  }
  if (own >= kPositions - p.halo) return;
  // Planes that are kSector columns apart are equally misaligned.
  constexpr int kSector = kSectorBytes / sizeof(Word);
  static_assert(kSector % kLines == 0);
  const int64_t stride = p.target.column_stride;
  target += p.target.offset(image, 0, row, first_column + line) + first_position;
  CVOPS_NO_UNROLL
  for (int first = line; first < kSector; first += kLines, target += kLines * stride) {
    const int misalignment = reinterpret_cast<uintptr_t>(target) / sizeof(Word) % kSector,
              slot = own + (p.halo ? kSector - misalignment : 0);
    if (unsigned(first_position + slot) >= p.positions) continue;
    const Run other = runs[slot];
    Word* element = target + slot;
#pragma unroll 4
    for (int column = first; column < columns; column += kSector, element += kSector * stride)
      *element = value(other, slot, column);
  }
}

void move(const Context& context, const Tensor& windows, const Tensor& result, bool is_backward,
          const psa::LayoutOptions& options) {
  if (result.numel() == 0) return;
  dispatch_float_type(windows.dtype, [&](auto value) {
    using Word =
        std::conditional_t<sizeof(value) == 2, unsigned short,
                           std::conditional_t<sizeof(value) == 4, unsigned, unsigned long long>>;
    const Plan p({windows, options}, is_backward, sizeof(Word), kTilePositions<Word>);
    const Grid grid{windows.sizes[0] * p.target.rows * p.chunks * p.blocks_per_plane, kThreads,
                    p.span * kPitch<Word> * sizeof(Word)};
    launch(context, shift_matrices<Word>, grid, p,
           (is_backward ? result : windows).data<const Word>(),
           (is_backward ? windows : result).data<Word>());
  });
}

// `input` is (N, window rows * window columns, H, W) and `output` is (N, H * W, H, W), both
// contiguous.
CVOPS_KERNEL(psa_mask_forward, const Context& context, Arg<kFloat, 4> input, Arg<kSame, 4> output,
             psa::LayoutOptions options) {
  move(context, input, output, false, options);
}

// `grad_input` is (N, window rows * window columns, H, W) and `grad` is (N, H * W, H, W), both
// contiguous.
CVOPS_KERNEL(psa_mask_backward, const Context& context, Arg<kFloat, 4> grad_input,
             Arg<kSame, 4> grad, psa::LayoutOptions options) {
  move(context, grad_input, grad, true, options);
}

}  // namespace
}  // namespace cvops::cuda

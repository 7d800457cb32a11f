// Moving channels innermost, at the speed of a copy.
#include "cuda/launch.cuh"

namespace cvops::cuda {
namespace {

// A tile of 64 x 64 gives each of 256 threads 16 loads in flight.
constexpr int kSide = 64, kThreads = 256, kRowsAtOnce = kThreads / kSide;

struct Matrices {
  int rows, row_tiles, column_tiles;
  int64_t columns;
  int64_t source_batch_stride, source_row_stride, target_batch_stride, target_column_stride;
};

template <typename Word>
__global__ __launch_bounds__(kThreads) void transpose_tiles(const Word* __restrict__ source,
                                                            Word* __restrict__ target, Matrices m) {
  // An odd number of banks from row to row, so that a column is read without conflicts.
  __shared__ Word tile[kSide][kSide + (sizeof(Word) == 2 ? 2 : 1)];
  const int across = threadIdx.x % kSide, down = threadIdx.x / kSide;
  const int first_row = blockIdx.x % m.row_tiles * kSide;
  const int64_t first_column = int64_t(blockIdx.x / m.row_tiles % m.column_tiles) * kSide;
  const int64_t batch = blockIdx.x / m.row_tiles / m.column_tiles;
  const int rows = min(m.rows - first_row, kSide);
  const int columns = min(m.columns - first_column, int64_t(kSide));

  source += batch * m.source_batch_stride + (first_row + down) * m.source_row_stride +
            first_column + across;
  Word words[kSide / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i, source += kRowsAtOnce * m.source_row_stride) {
    words[i] = across < columns && i * kRowsAtOnce + down < rows ? __ldcs(source) : 0;
  }
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i) tile[i * kRowsAtOnce + down][across] = words[i];
  __syncthreads();

  target += batch * m.target_batch_stride + (first_column + down) * m.target_column_stride +
            first_row + across;
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i, target += kRowsAtOnce * m.target_column_stride) {
    const int column = i * kRowsAtOnce + down;
    if (across < rows && column < columns) *target = tile[across][column];
  }
}

// Copies (N, C, H, W), whose pixels are dense, into a contiguous (N, H, W, C or more).
void to_channels_last(const Context& context, const Tensor& source, const Tensor& target) {
  const int64_t pixels = source.sizes[2] * source.sizes[3];
  const Matrices m{int(source.sizes[1]),
                   int(ceil_div(source.sizes[1], kSide)),
                   int(ceil_div(pixels, kSide)),
                   pixels,
                   source.strides[0],
                   source.strides[1],
                   pixels * target.sizes[3],
                   target.sizes[3]};
  const Grid grid{source.sizes[0] * m.row_tiles * m.column_tiles, kThreads};
  with_float_type(source.dtype, [&](auto value) {
    using Word =
        std::conditional_t<sizeof(value) == 2, unsigned short,
                           std::conditional_t<sizeof(value) == 4, unsigned, unsigned long long>>;
    launch(context, transpose_tiles<Word>, grid, source.data<const Word>(), target.data<Word>(), m);
  });
}
CVOPS_KERNEL(to_channels_last);

}  // namespace
}  // namespace cvops::cuda

// Swapping the last two axes of a batch of matrices, at the speed of a copy.
#include "cuda/launch.cuh"

namespace cvops::cuda {
namespace {

// A tile of 64 x 64 gives each of 256 threads 16 loads in flight.
constexpr int kSide = 64, kThreads = 256, kRowsAtOnce = kThreads / kSide;

struct Matrices {
  int64_t rows, columns;
  unsigned row_tiles, column_tiles;
  int64_t source_batch_stride, source_row_stride, target_batch_stride, target_column_stride;
};

template <typename From, typename To>
__global__ __launch_bounds__(kThreads) void transpose_tiles(const From* __restrict__ source,
                                                            const To* __restrict__ bias,
                                                            To* __restrict__ target, Matrices m) {
  // An odd number of banks from row to row, so that a column is read without conflicts.
  __shared__ To tile[kSide][kSide + (sizeof(To) == 2 ? 2 : 1)];
  const int across = threadIdx.x % kSide, down = threadIdx.x / kSide;
  // The short axis goes first, so that blocks which share its cache lines run together.
  const unsigned tiles = m.row_tiles * m.column_tiles, number = blockIdx.x % tiles;
  const bool wide = m.row_tiles < m.column_tiles;
  const int64_t first_row = int64_t(wide ? number % m.row_tiles : number / m.column_tiles) * kSide;
  const int64_t first_column =
      int64_t(wide ? number / m.row_tiles : number % m.column_tiles) * kSide;
  // Last first: the next kernel starts on what is still in L2.
  const int64_t batch = (gridDim.x - 1 - blockIdx.x) / tiles;
  const int rows = min(m.rows - first_row, int64_t(kSide));
  const int columns = min(m.columns - first_column, int64_t(kSide));

  source += batch * m.source_batch_stride + (first_row + down) * m.source_row_stride +
            first_column + across;
  From values[kSide / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i, source += kRowsAtOnce * m.source_row_stride) {
    values[i] = across < columns && i * kRowsAtOnce + down < rows ? __ldcs(source) : From{};
  }
  if (bias && across < columns) {
    const Working<To> addend = bias[first_column + across];
#pragma unroll
    for (From& value : values) value = From(Working<To>(value) + addend);
  }
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i)
    tile[i * kRowsAtOnce + down][across] = To(values[i]);
  __syncthreads();

  target += batch * m.target_batch_stride + (first_column + down) * m.target_column_stride +
            first_row + across;
#pragma unroll
  for (int i = 0; i < kSide / kRowsAtOnce; ++i, target += kRowsAtOnce * m.target_column_stride) {
    const int column = i * kRowsAtOnce + down;
    if (across < rows && column < columns) *target = tile[across][column];
  }
}

// target[n, j, i] = source[n, i, j] + bias[j]. The last axis of each is dense, and the target's may
// be longer. The source has the target's dtype, or its working one.
void transpose(const Context& context, const Tensor& source, const Tensor& bias,
               const Tensor& target) {
  const int64_t rows = source.sizes[1], columns = source.sizes[2];
  const Matrices m{rows,
                   columns,
                   unsigned(ceil_div(rows, kSide)),
                   unsigned(ceil_div(columns, kSide)),
                   source.strides[0],
                   source.strides[1],
                   target.strides[0],
                   target.strides[1]};
  const Grid grid{source.sizes[0] * m.row_tiles * m.column_tiles, kThreads};
  with_float_type(target.dtype, [&](auto to) {
    using To = decltype(to);
    with_geometry_type<To>(source.dtype, [&](auto from) {
      using From = decltype(from);
      launch(context, transpose_tiles<From, To>, grid, source.data<const From>(),
             bias.data<const To>(), target.data<To>(), m);
    });
  });
}
CVOPS_KERNEL(transpose);

}  // namespace
}  // namespace cvops::cuda

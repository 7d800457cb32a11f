// Copies between sparse features (N, C) and a dense grid (B, C, cells) of any strides. Both native
// backends compile this file.
#pragma once

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

// The strides of the dense grid, whose spatial axes are flattened into one.
struct DenseLayout {
  int64_t cell_count, batch_stride, channel_stride, cell_stride;

  explicit DenseLayout(const Tensor& grid)
      : cell_count(grid.sizes[2]),
        batch_stride(grid.strides[0]),
        channel_stride(grid.strides[1]),
        cell_stride(grid.strides[2]) {}

  // Returns the offset of channel 0 of the site with this key.
  CVOPS_INLINE int64_t offset_of(int64_t key) const {
    return key / cell_count * batch_stride + key % cell_count * cell_stride;
  }
};

// With `owners`, this scatters each owner's row into the grid. Without, it gathers each row's cell
// from the grid, or zeros if the site is out of range.
//
// A first loop finds each row's offset in the grid. In the second, one call (a thread on CUDA)
// moves 32 bytes of one row. Adjacent calls take adjacent rows, which are often adjacent cells, so
// accesses to a channels-first grid tend to coalesce.
template <typename Word>
void copy_cells(const Context& context, const sparse::Geometry& g, const Tensor& features,
                const int* owners, const Tensor& grid) {
  constexpr int kRows = 32, kChannels = 32 / sizeof(Word);
  const int64_t channels = features.sizes[1];
  const DenseLayout layout(grid);
  Tensor offset_storage = Tensor::dense(Dtype::int64, {g.rows});
  context.allocate({&offset_storage});
  int64_t* offsets = offset_storage.data<int64_t>();
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    const int64_t key = g.key_of(g.site(row));
    offsets[row] = key < 0 || (owners && owners[row] != row) ? -1 : layout.offset_of(key);
  });
  for_each(context, ceil_div(g.rows, kRows), ceil_div(channels, kChannels) * kRows,
           [=, rows = g.rows, sparse = features.data<Word>(),
            dense = grid.data<Word>()] CVOPS_DEVICE(int64_t row_tile, int64_t i) {
    const int64_t row = row_tile * kRows + i % kRows, first_channel = i / kRows * kChannels;
    if (row >= rows) return;
    const int64_t offset = offsets[row];
    const bool is_backward = !owners;
    Word values[kChannels] = {};
    for (int c = 0; c < kChannels; ++c) {
      if (offset >= 0 && first_channel + c < channels)
        values[c] = is_backward ? dense[offset + (first_channel + c) * layout.channel_stride]
                                : sparse[row * channels + first_channel + c];
    }
    for (int c = 0; c < kChannels; ++c) {
      if (first_channel + c < channels && (is_backward || offset >= 0))
        (is_backward ? sparse[row * channels + first_channel + c]
                     : dense[offset + (first_channel + c) * layout.channel_stride]) = values[c];
    }
  });
}

// `features` (N, C) and `indices` (N, 1 + axes) are contiguous, and `grid` is (B, C, cells). With
// `owners` (N), it zeroes `grid`, whose memory must then have no gaps, and writes the features into
// it. Without, it reads `features` from `grid`, which is the backward pass.
CVOPS_KERNEL(copy_sparse_cells, const Context& context, Arg<kFloat, 2> features,
             Arg<kIndex, 2> indices, OptionalArg<kInt32, 1> owners, Arg<kSame, 3> grid,
             sparse::GridOptions options) {
  if (owners) fill_bytes(context, grid, 0);
  if (features.numel() == 0) return;
  const int size = size_of(features.dtype);
  (size == 2   ? copy_cells<uint16_t>
   : size == 4 ? copy_cells<uint32_t>
               : copy_cells<uint64_t>)(context, sparse::Geometry(indices, options), features,
                                       owners.data<int>(), grid);
}

}  // namespace
}  // namespace CVOPS_BACKEND

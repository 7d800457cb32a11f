// Finishes a dense grid on CUDA once copy_sparse_cells has written the owners' rows. The host
// cannot tell whether a site is duplicated or out of range without synchronising, so these launches
// always run, and usually leave the grid as it is.
#include "cuda/core/portable.cuh"
#include "cuda/sparse/duplicate_sites.cuh"

// These kernels are written once for both backends, on what the portable header supplies.
#include "common/sparse/dense.h"

namespace cvops::cuda {
namespace {

// Overwrites each duplicate site's cell with the sum of its rows.
struct WriteSums {
  sparse::Geometry g;
  DenseLayout layout;
  DynamicFloatView<float> grid;

  template <typename Sum>
  __device__ void operator()(const duplicate_sites::SiteSums<Sum>& s) const {
    duplicate_sites::grid_stride_loop(s.count * s.channels, [&](int64_t i) {
      const int64_t row = i / s.channels, channel = i % s.channels, slot = __ldcg(s.slots + row);
      if (slot < 0) return;
      grid.set(layout.offset_of(g.key_of(g.site(row))) + channel * layout.channel_stride,
               __ldcg(s.sums + slot * s.channels + channel));
    });
  }
};

// `features` (N, C) and `indices` (N, 1 + axes) are contiguous, and `grid` (B, C, cells) has any
// strides. With `owners` (N), a duplicate site's cell becomes the sum of its rows. A row whose site
// is out of range makes the nearest cell NaN.
CVOPS_KERNEL(finish_sparse_cells, const Context& context, Arg<kFloat, 2> features,
             Arg<kIndex, 2> indices, OptionalArg<kInt32, 1> owners, Arg<kSame, 3> grid,
             sparse::GridOptions options) {
  if (features.numel() == 0 || grid.numel() == 0) return;
  const sparse::Geometry g(indices, options);
  const DenseLayout layout(grid);
  if (owners) {
    Tensor scratch = Tensor::dense(Dtype::uint8, {features.bytes()});
    context.allocate({&scratch});
    duplicate_sites::sum_duplicates(context, features, owners, scratch.address,
                                    WriteSums{g, layout, DynamicFloatView<float>(grid)});
  }
  for_each(context, g.rows,
           [=, channels = features.sizes[1],
            values = DynamicFloatView<double>(grid)] __device__(int64_t row) {
    if (g.site(row).batch_index >= 0) return;
    const int64_t offset = layout.offset_of(g.nearest_key(row));
    for (int64_t c = 0; c < channels; ++c) values.set(offset + c * layout.channel_stride, NAN);
  });
}

}  // namespace
}  // namespace cvops::cuda

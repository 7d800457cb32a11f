// What a dense grid still lacks once the owners' rows are in it.
#include "cuda/core/portable.cuh"
#include "cuda/sparse/shared_sites.cuh"

// These kernels are written once for both backends, on what the portable header supplies.
#include "common/sparse/dense.h"

namespace cvops::cuda {
namespace {

struct WriteSums {
  sparse::Geometry g;
  Cells cells;
  AnyFloats<float> grid;

  template <typename Sum>
  __device__ void operator()(const shared_sites::Sums<Sum>& s) const {
    shared_sites::for_share(s.count * s.channels, [&](int64_t i) {
      const int64_t row = i / s.channels, channel = i % s.channels, slot = __ldcg(s.slots + row);
      if (slot < 0) return;
      grid.set(cells.start_of(g.key_of(g.site(row))) + channel * cells.channel_stride,
               __ldcg(s.sums + slot * s.channels + channel));
    });
  }
};

// With `owners`, a shared site's cell becomes the sum of its rows. A row whose site is out of range
// makes the nearest cell NaN.
CVOPS_KERNEL(finish_sparse_cells, const Context& context, Arg<kFloat, 2> features,
             Arg<kIndex, 2> indices, OptionalArg<kInt32, 1> owners, Arg<kSame, 3> grid,
             sparse::GridOptions options) {
  if (features.numel() == 0 || grid.numel() == 0) return;
  const sparse::Geometry g(indices, options);
  const Cells cells(grid);
  if (owners) {
    Tensor room = Tensor::dense(Dtype::uint8, {features.bytes()});
    context.allocate({&room});
    shared_sites::add(context, features, owners, room.address,
                      WriteSums{g, cells, AnyFloats<float>(grid)});
  }
  for_each(
      context, g.rows,
      [=, channels = features.sizes[1], values = AnyFloats<double>(grid)] __device__(int64_t row) {
    if (g.site(row).scene >= 0) return;
    const int64_t start = cells.start_of(g.nearest_key(row));
    for (int64_t c = 0; c < channels; ++c) values.set(start + c * cells.channel_stride, NAN);
  });
}

}  // namespace
}  // namespace cvops::cuda

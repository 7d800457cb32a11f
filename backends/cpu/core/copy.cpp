// A batched matrix transpose, which converts between NCHW and NHWC.

#include "cpu/core/parallel.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu {
namespace {

// Computes target[n, j, i] = source[n, i, j]. `source` is (N, rows, columns) and `target` is (N,
// columns, rows), both contiguous. Threads take square tiles, so that both the reads and the writes
// use whole cache lines.
CVOPS_KERNEL(transposed, const Context& context, Arg<kFloat32Or64, 3> source,
             Arg<kSame, 3> target) {
  constexpr int64_t kTileSize = 128;
  const int64_t rows = source.sizes[1], columns = source.sizes[2],
                row_tiles = ceil_div(rows, kTileSize);
  dispatch_working_type(source.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, source.sizes[0], row_tiles * ceil_div(columns, kTileSize),
                    4 * source.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t n, int64_t tile, int64_t last) {
        for (; tile < last; ++tile) {
          const int64_t i = tile % row_tiles * kTileSize, j = tile / row_tiles * kTileSize;
          copy_transposed(source.data<A>() + (n * rows + i) * columns + j, columns,
                          target.data<A>() + (n * columns + j) * rows + i, rows,
                          std::min(kTileSize, rows - i), std::min(kTileSize, columns - j));
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

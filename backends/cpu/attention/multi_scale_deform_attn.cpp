// Multi-scale deformable attention, DCNv3 and DCNv4 on the CPU, forward and backward.
//
// A thread works on one head of one image at a time, so that the rows of `value` that it samples
// stay in cache. It takes the head's sampling points a tile at a time (tile.h). SIMD lanes run
// along the points to find corners and bilinear weights, and along the channels to sum. Each output
// element is summed by one thread in a fixed order, so results do not depend on the number of
// threads.
#include <optional>

#include "cpu/attention/tile.h"
#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

// Packing a head costs about as much as this many strided reads of each of its rows.
constexpr int64_t kPackingCostInReads = 8;

// A task has enough queries to reuse the rows that they bring into L2.
constexpr int64_t kQueriesPerTask = 512;

// Returns whether `readers` queries read each row often enough to repay packing the head.
bool worth_packing(const Inputs& in, int64_t readers) {
  return readers * in.levels * in.points * kCorners >= kPackingCostInReads * in.pixels;
}

// Gives a thread the rows of one head: in place, or from a packed copy if they are read often.
template <typename T>
class HeadReader {
 public:
  explicit HeadReader(const Inputs& in) : in_(in), zeros_(in.channels) {}

  // Calls body(rows). The body will sample levels [first_level, last_level) for `queries` queries.
  template <typename Body>
  void with_rows(int64_t head, int first_level, int last_level, int64_t queries, const Body& body) {
    const T* first = in_.value.data<T>() + in_.value_offset(head);
    if (!worth_packing(in_, queries)) {
      return body(StridedRows<T>{first, in_.row_stride(), zeros_.data()});
    }
    if (!packed_) packed_.emplace(in_.pixels, in_.channels);
    for (int level = first_level; level < last_level; ++level) {
      packed_->pack(in_.level(level).start, in_.level(level).end(), first, in_.row_stride());
    }
    body(packed_->rows());
  }

 private:
  const Inputs& in_;
  std::vector<T> zeros_;
  std::optional<PackedHead<Working<T>>> packed_;
};

template <typename T>
void read_tile(PointTile<Working<T>>& tile, const Inputs& in, int64_t head, int64_t first,
               int64_t last) {
  dispatch_geometry_type<T>(in.locations.dtype, [&](auto type) {
    tile.template read<decltype(type)>(head, first, last - first);
  });
}

// Prefetches the four corner rows of the point that is kPointsAhead further on.
template <typename Block, typename T>
CVOPS_INLINE void prefetch_corners(StridedRows<T> rows, CornerArrays<int> pixels) {
  for (int corner = 0; corner < kCorners; ++corner) {
    prefetch(rows[(pixels + kPointsAhead)[corner]], Block::kVectors * kLanes<T>);
  }
}

// Packed rows are mostly in cache, and a right corner follows the left one in memory, so it is
// faster to prefetch only the left corners.
template <typename Block, typename A>
CVOPS_INLINE void prefetch_corners(PackedRows<A> rows, CornerArrays<int> pixels) {
  for (const int left : {0, 2}) {
    prefetch(rows[(pixels + kPointsAhead)[left]], Block::kVectors * kLanes<A>);
  }
}

// The forward inner loop, for one block of channels:
//   output[query] = sum over points of weight * (sum over corners of bilinear weight * row)
template <typename T, typename Rows, typename Block>
CVOPS_NOINLINE void weighted_sum(const PointTile<Working<T>>& tile, Rows rows, Block block,
                                 T* output, int64_t stride) {
  CornerArrays<int> pixels = tile.pixels();
  CornerArrays<Working<T>> bilinear_weights = tile.bilinear_weights();
  const Working<T>* weights = tile.weights();
  for (int64_t query = 0; query < tile.queries; ++query, output += stride) {
    prefetch(output + kRowsAhead * stride, Block::kVectors * kLanes<T>);
    Vector<T> sums[Block::kVectors] = {};
    for (int64_t i = tile.points_per_query; i > 0; --i, ++pixels, ++bilinear_weights) {
      prefetch_corners<Block>(rows, pixels);
      Vector<T> samples[Block::kVectors] = {};
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* row = rows[pixels[corner]];
        for (int v = 0; v < Block::kVectors; ++v) {
          samples[v] = add_product(corner == 0, broadcast(bilinear_weights[corner]),
                                   block.read(row, v), samples[v]);
        }
      }
      const Vector<T> weight = broadcast(*weights++);
      for (int v = 0; v < Block::kVectors; ++v) sums[v] = multiply_add(weight, samples[v], sums[v]);
    }
    for (int v = 0; v < Block::kVectors; ++v) block.write(output, v, sums[v]);
  }
}

// Adds <grad[query], corner's row> to the tile's dots, for one block of channels. The gradients of
// the locations and weights follow from those dot products.
template <typename T, typename Rows, typename Block>
CVOPS_NOINLINE void corner_dots(const PointTile<Working<T>>& tile, Rows rows, Block block,
                                const T* grad, int64_t stride) {
  CornerArrays<int> pixels = tile.pixels();
  Working<T>* dots = tile.dots();
  for (int64_t query = 0; query < tile.queries; ++query, grad += stride) {
    prefetch(grad + kRowsAhead * stride, Block::kVectors * kLanes<T>);
    Vector<T> grads[Block::kVectors];
    for (int v = 0; v < Block::kVectors; ++v) grads[v] = block.read(grad, v);
    for (int64_t i = tile.points_per_query; i > 0; --i, ++pixels, dots += kCorners) {
      prefetch_corners<Block>(rows, pixels);
      Vector<T> products[kCorners] = {};
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* row = rows[pixels[corner]];
        for (int v = 0; v < Block::kVectors; ++v) {
          products[corner] = add_product(v == 0, grads[v], block.read(row, v), products[corner]);
        }
      }
      add_lane_sums(products, dots);
    }
  }
}

// Adds weight * bilinear weight * grad[query] to each corner's row of `sums`, for one block of
// channels. Corners outside the map land in the spare row at kOutOfBounds, which is never read.
template <typename T, typename Block>
CVOPS_NOINLINE void scatter_gradient(const PointTile<Working<T>>& tile, PackedRows<Working<T>> sums,
                                     Block block, const T* grad, int64_t stride) {
  CornerArrays<int> pixels = tile.pixels();
  CornerArrays<Working<T>> bilinear_weights = tile.bilinear_weights();
  const Working<T>* weights = tile.weights();
  for (int64_t query = 0; query < tile.queries; ++query, grad += stride) {
    prefetch(grad + kRowsAhead * stride, Block::kVectors * kLanes<T>);
    Vector<T> grads[Block::kVectors];
    for (int v = 0; v < Block::kVectors; ++v) grads[v] = block.read(grad, v);
    for (int64_t i = tile.points_per_query; i > 0; --i, ++pixels, ++bilinear_weights) {
      prefetch_corners<Block>(sums, pixels);
      const Working<T> weight = *weights++;
      for (int corner = 0; corner < kCorners; ++corner) {
        Working<T>* row = sums[pixels[corner]];
        const Vector<T> factor = broadcast(weight) * broadcast(bilinear_weights[corner]);
        for (int v = 0; v < Block::kVectors; ++v, row += kLanes<T>) {
          store(row, multiply_add(factor, grads[v], load(row)));
        }
      }
    }
  }
}

// Computes the output of queries [first, last) of one head, a tile at a time.
template <typename T, typename Rows>
void forward_queries(const Inputs& in, PointTile<Working<T>>& tile, Rows rows, int64_t head,
                     int64_t first, int64_t last, T* output) {
  for (int64_t query = first; query < last; query += tile.queries) {
    read_tile<T>(tile, in, head, query, last);
    T* target = output + in.query_row(head, query) * in.channels;
    for_each_block<T>(in.channels, [&](auto block, int64_t channel) {
      weighted_sum(tile, rows.from_channel(channel), block, target + channel, in.row_stride());
    });
  }
}

// Threads divide the queries of all heads among them, and each packs the head that it reads.
template <typename T>
void forward_with_private_packing(const Context& context, const Inputs& in, T* output) {
  parallel_region(context, in.batch * in.heads, in.queries, in.work(), [&](WorkQueue& queue) {
    HeadReader<T> reader(in);
    PointTile<Working<T>> tile(in, 0, in.levels);
    queue.for_each_range([&](int64_t head, int64_t first, int64_t last) {
      reader.with_rows(head, 0, in.levels, last - first, [&](auto rows) {
        forward_queries(in, tile, rows, head, first, last, output);
      });
    });
  });
}

// With few heads per thread, each thread would pack a whole head for a small part of its queries,
// and the slowest would hold up the rest. So this packs every head once, and then hands out the
// queries in small tasks.
template <typename T>
void forward_with_shared_packing(const Context& context, const Inputs& in, T* output) {
  const int64_t heads = in.batch * in.heads, tasks_per_head = ceil_div(in.queries, kQueriesPerTask);
  std::vector<std::optional<PackedHead<Working<T>>>> packed(heads);
  parallel_for(context, heads, in.work(),
               [&](int64_t head) { packed[head].emplace(in.pixels, in.channels); });
  parallel_region(context, heads, in.pixels, in.work(), [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t head, int first, int last) {
      packed[head]->pack(first, last, in.value.data<T>() + in.value_offset(head), in.row_stride());
    });
  });
  parallel_region(context, heads * tasks_per_head, 1, in.work(), [&](WorkQueue& queue) {
    PointTile<Working<T>> tile(in, 0, in.levels);
    queue.for_each_range([&](int64_t task, int64_t, int64_t) {
      const int64_t head = task / tasks_per_head, first = task % tasks_per_head * kQueriesPerTask;
      const int64_t last = std::min(first + kQueriesPerTask, in.queries);
      forward_queries(in, tile, packed[head]->rows(), head, first, last, output);
    });
  });
}

template <typename T>
void forward(const Context& context, const Inputs& in, const Tensor& output) {
  prefault_output(context, output);
  const bool few_heads =
      context.threads > 1 && !WorkQueue::balances(in.batch * in.heads, context.threads);
  if (few_heads && in.queries >= 2 * kQueriesPerTask && worth_packing(in, in.queries)) {
    return forward_with_shared_packing(context, in, output.data<T>());
  }
  forward_with_private_packing(context, in, output.data<T>());
}

struct Gradients {
  const Tensor &output, &value, &locations, &weights;  // The last three may be absent.
};

// One thread's state in the backward pass. It holds up to two copies of one head in the working
// dtype: the packed values, and the sums of their gradient.
template <typename T>
class BackwardWorker {
 public:
  BackwardWorker(const Inputs& in, const Gradients& grad)
      : in_(in), grad_(grad), reader_(in), sums_(grad.value ? in.pixels : 0, in.channels) {}

  // Computes all wanted gradients for levels [first_level, last_level) of one head.
  void run(int64_t head, int first_level, int last_level) {
    if (grad_.value) {
      for (int level = first_level; level < last_level; ++level) sums_.clear(in_.level(level));
    }
    PointTile<A> tile(in_, first_level, last_level);
    const int64_t reads = grad_.locations || grad_.weights ? in_.queries : 0;
    reader_.with_rows(head, first_level, last_level, reads, [&](auto rows) {
      for (int64_t query = 0; query < in_.queries; query += tile.queries) {
        const T* grad = grad_.output.data<T>() + in_.query_row(head, query) * in_.channels;
        read_tile<T>(tile, in_, head, query, in_.queries);
        if (grad_.value) add_to_value_gradient(tile, grad);
        if (reads) write_point_gradients(tile, rows, grad);
      }
    });
    if (grad_.value) {
      T* target = grad_.value.data<T>() + in_.value_offset(head);
      for (int level = first_level; level < last_level; ++level) {
        sums_.unpack(in_.level(level), target, in_.row_stride());
      }
    }
  }

 private:
  using A = Working<T>;

  void add_to_value_gradient(const PointTile<A>& tile, const T* grad) const {
    for_each_block<T>(in_.channels, [&](auto block, int64_t channel) {
      scatter_gradient(tile, sums_.rows().from_channel(channel), block, grad + channel,
                       in_.row_stride());
    });
  }

  template <typename Rows>
  void write_point_gradients(PointTile<A>& tile, Rows rows, const T* grad) const {
    std::fill_n(tile.dots(), kCorners * tile.size(), A(0));
    for_each_block<T>(in_.channels, [&](auto block, int64_t channel) {
      corner_dots(tile, rows.from_channel(channel), block, grad + channel, in_.row_stride());
    });
    dispatch_geometry_type<T>(in_.locations.dtype, [&](auto type) {
      using G = decltype(type);
      tile.write_gradients(grad_.locations.data<G>(), grad_.weights.data<G>());
    });
  }

  const Inputs& in_;
  const Gradients& grad_;
  HeadReader<T> reader_;
  PackedHead<A> sums_;
};

// Threads divide the levels of all heads among them. Levels have equally many points and no pixel
// in common, so the work is even and needs no atomics. At most N * M * L threads have work.
template <typename T>
void backward(const Context& context, const Inputs& in, const Gradients& grad) {
  prefault_output(context, grad.value);
  prefault_output(context, grad.locations);
  if (!(in.taps && in.taps->is_packed)) prefault_output(context, grad.weights);
  parallel_region(context, in.batch * in.heads, in.levels, 2 * in.work(), [&](WorkQueue& queue) {
    BackwardWorker<T> worker(in, grad);
    queue.for_each_range([&](int64_t head, int first, int last) { worker.run(head, first, last); });
  });
}

// Computes output (N, Q, M * D) from value (N, S, M, D), locations (N, Q, M, L, P, 2) and weights
// (N, Q, M, L, P). With references (N, Q, L, 2 or 4), the locations are offsets from them. These
// are all contiguous, while shapes (L, 2) and starts (L,) may have any strides.
CVOPS_KERNEL(ms_deform_attn_forward, const Context& context, Arg<kFloat, 4> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSameOrWorking, 6> locations,
             Arg<kSameOrWorking, 5> weights, OptionalArg<kWorking, 4> references,
             Arg<kSame, 3> output) {
  const Inputs in(value, shapes, starts, locations, weights, references);
  dispatch_float_type(value.dtype,
                      [&](auto type) { forward<decltype(type)>(context, in, output); });
}

// The inputs are as in the forward kernel. Each gradient is contiguous and shaped like its tensor,
// and the absent ones are not computed.
CVOPS_KERNEL(ms_deform_attn_backward, const Context& context, Arg<kFloat, 4> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSameOrWorking, 6> locations,
             Arg<kSameOrWorking, 5> weights, OptionalArg<kWorking, 4> references,
             Arg<kSame, 3> grad_output, OptionalArg<kSame, 4> grad_value,
             OptionalArg<kSameOrWorking, 6> grad_locations,
             OptionalArg<kSameOrWorking, 5> grad_weights) {
  const Inputs in(value, shapes, starts, locations, weights, references);
  const Gradients grad{grad_output, grad_value, grad_locations, grad_weights};
  dispatch_float_type(value.dtype, [&](auto type) { backward<decltype(type)>(context, in, grad); });
}

// Computes output (N, Ho, Wo, G * D) from input (N, H, W, G * D), with K taps in each of G groups.
// DCNv3 passes offset (N, Ho, Wo, G * K * 2) and mask (N, Ho, Wo, G * K). DCNv4 passes only offset,
// whose last axis has at least G * K * 3 elements. All are contiguous.
CVOPS_KERNEL(dcn_forward, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask,
             Arg<kSame, 4> output, attention::TapOptions options) {
  const Taps taps(input, offset, mask, options);
  const Inputs in(taps, input, offset, mask);
  dispatch_float_type(input.dtype,
                      [&](auto type) { forward<decltype(type)>(context, in, output); });
}

// The inputs are as in dcn_forward. Each gradient is contiguous and shaped like its tensor, and the
// absent ones are not computed.
CVOPS_KERNEL(dcn_backward, const Context& context, Arg<kFloat, 4> input,
             Arg<kSameOrWorking, 4> offset, OptionalArg<kSameOrWorking, 4> mask,
             Arg<kSame, 4> grad_output, OptionalArg<kSame, 4> grad_input,
             OptionalArg<kSameOrWorking, 4> grad_offset, OptionalArg<kSameOrWorking, 4> grad_mask,
             attention::TapOptions options) {
  const Taps taps(input, offset, mask, options);
  const Inputs in(taps, input, offset, mask);
  const Tensor grad_weights = taps.masks(grad_offset, grad_mask);
  const Gradients grad{grad_output, grad_input, grad_offset, grad_weights};
  dispatch_float_type(input.dtype, [&](auto type) { backward<decltype(type)>(context, in, grad); });
}

}  // namespace
}  // namespace cvops::cpu

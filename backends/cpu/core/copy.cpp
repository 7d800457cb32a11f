// The kernels that move whole tensors: a batched transpose, which converts between NCHW and NHWC, a
// copy between any strides and dtypes, and a fill.

#include "cpu/core/each.h"
#include "cpu/core/simd.h"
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

// Selects the C++ type of a dtype other than the 16-bit floats.
template <typename Body>
void dispatch_plain_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float64) return body(double{});
  if (dtype == Dtype::float32) return body(float{});
  if (dtype == Dtype::int64) return body(int64_t{});
  if (dtype == Dtype::int32) return body(int32_t{});
  if (dtype == Dtype::int16) return body(int16_t{});
  dtype == Dtype::int8 ? body(int8_t{}) : body(uint8_t{});
}

// Equally spaced elements. The stride is in bytes.
struct Run {
  char* first;
  int64_t stride;
};

// Elements are converted this many at a time, in contiguous buffers.
constexpr int kPiece = 256;

template <typename T>
void move_elements(Run from, Run to, int64_t count) {
  if (from.stride == sizeof(T) && to.stride == sizeof(T)) {
    std::memcpy(to.first, from.first, count * sizeof(T));
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to.first + i * to.stride, from.first + i * from.stride, sizeof(T));
}

auto mover_for(Dtype dtype) {
  const int size = size_of(dtype);
  return size == 8   ? move_elements<int64_t>
         : size == 4 ? move_elements<int32_t>
         : size == 2 ? move_elements<int16_t>
                     : move_elements<int8_t>;
}

template <typename From, typename To>
void convert_vectors(const void* source, void* target, int count) {
  const From* from = static_cast<const From*>(source);
  To* to = static_cast<To*>(target);
  int i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// Converts up to kPiece contiguous elements. A 16-bit float goes through float32, and the rest
// through `Wide`, which spares a loop for each pair of dtypes.
template <typename Wide>
void convert(const void* source, Dtype from, void* target, Dtype to, int count) {
  const auto is_16_bit = [](Dtype x) { return x == Dtype::float16 || x == Dtype::bfloat16; };
  alignas(64) float floats[kPiece];
  if (is_16_bit(from)) {
    const bool is_last = to == Dtype::float32;
    (from == Dtype::float16
         ? convert_vectors<Half, float>
         : convert_vectors<BFloat16, float>)(source, is_last ? target : floats, count);
    if (!is_last) convert<Wide>(floats, Dtype::float32, target, to, count);
    return;
  }
  if (is_16_bit(to)) {
    if (from != Dtype::float32)
      convert<Wide>(std::exchange(source, floats), from, floats, Dtype::float32, count);
    return (to == Dtype::float16 ? convert_vectors<float, Half>
                                 : convert_vectors<float, BFloat16>)(source, target, count);
  }
  Wide wide[kPiece];
  dispatch_plain_type(from, [&](auto item) {
    std::copy_n(static_cast<const decltype(item)*>(source), count, wide);
  });
  if (to == Dtype::boolean) return void(std::copy_n(wide, count, static_cast<bool*>(target)));
  dispatch_plain_type(
      to, [&](auto item) { std::copy_n(wide, count, static_cast<decltype(item)*>(target)); });
}

void copy_run(Run from, Dtype from_dtype, Run to, Dtype to_dtype, int64_t count) {
  if (from_dtype == to_dtype) return mover_for(to_dtype)(from, to, count);
  const auto converter = only(from_dtype) & kFloat ? convert<double> : convert<int64_t>;
  alignas(64) char gathered[8 * kPiece], converted[8 * kPiece];
  const Run packed_from{gathered, size_of(from_dtype)}, packed_to{converted, size_of(to_dtype)};
  const bool gathers = from.stride != packed_from.stride, scatters = to.stride != packed_to.stride;
  for (; count > 0; count -= kPiece) {
    const int piece = std::min<int64_t>(count, kPiece);
    if (gathers) mover_for(from_dtype)(from, packed_from, piece);
    converter(gathers ? gathered : from.first, from_dtype, scatters ? converted : to.first,
              to_dtype, piece);
    if (scatters) mover_for(to_dtype)(packed_to, to, piece);
    from.first += piece * from.stride, to.first += piece * to.stride;
  }
}

// Copies between tensors of one shape, with at least one axis and one element. Plan::copy has
// ordered and merged the axes.
CVOPS_KERNEL(copy_strided, const Context& context, Arg<kAnyDtype> source, Arg<kAnyDtype> target) {
  // Runs follow the last axis, unless that is as short as the three columns of a point. Then they
  // follow the axis before it, in pieces whose cache lines stay in L1 from one column to the next.
  constexpr int64_t kShortestRun = 16, kLongestRun = 1 << 14;
  const int last = target.dims - 1;
  const bool is_narrow =
      last > 0 && target.sizes[last] < std::min(kShortestRun, target.sizes[last - 1]);
  const int axis = last - is_narrow;
  const int64_t length = target.sizes[axis], columns = is_narrow ? target.sizes[last] : 1;
  const int64_t piece = is_narrow ? kPiece : kLongestRun, pieces = ceil_div(length, piece);
  const int64_t rows = target.numel() / (length * columns);
  const int from_size = size_of(source.dtype), to_size = size_of(target.dtype);
  parallel_region(context, 1, rows * pieces, 4 * target.numel(), [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t task, int64_t end) {
      for (; task < end; ++task) {
        const int64_t start = task % pieces * piece;
        int64_t from = start * source.strides[axis], to = start * target.strides[axis];
        for (int64_t outer = axis - 1, row = task / pieces; outer >= 0;
             row /= target.sizes[outer--]) {
          const int64_t index = row % target.sizes[outer];
          from += index * source.strides[outer], to += index * target.strides[outer];
        }
        for (int64_t column = 0; column < columns; ++column) {
          copy_run({source.data<char>() + from * from_size, source.strides[axis] * from_size},
                   source.dtype,
                   {target.data<char>() + to * to_size, target.strides[axis] * to_size},
                   target.dtype, std::min(piece, length - start));
          from += source.strides[last], to += target.strides[last];
        }
      }
    });
  });
}

CVOPS_KERNEL(set_bytes, const Context& context, Arg<kUint8, 1> bytes, int64_t byte) {
  fill_bytes(context, bytes, byte);
}

}  // namespace
}  // namespace cvops::cpu

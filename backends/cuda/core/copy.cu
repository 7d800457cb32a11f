// The kernels behind copy.h: a tiled transpose, and a conversion from float32 to 16 bits. The
// plans' copy between any strides and dtypes is here too.

#include "cuda/core/copy.h"

#include <algorithm>

#include "cuda/core/divisor.cuh"
#include "cuda/core/streaming.cuh"

namespace cvops::cuda {
namespace {

// Each thread has 16 loads in flight. A tile is 64 x 64, or 32 x 128 for a matrix with few rows.
constexpr int kThreads = 256, kLoads = 16, kTileSize = 64;

struct Matrices {
  int64_t rows, columns;
  unsigned row_tiles, column_tiles;
  int64_t source_batch_stride, source_row_stride, target_batch_stride, target_column_stride;
};

// A block transposes one tile through shared memory, so that both its loads and its stores are
// coalesced. It also adds the bias and converts the dtype.
template <typename From, typename To, int Rows>
__global__ __launch_bounds__(kThreads) void transpose_tiles(const From* __restrict__ source,
                                                            const To* __restrict__ bias,
                                                            To* __restrict__ target, Matrices m) {
  constexpr int kColumns = kTileSize * kTileSize / Rows;
  constexpr int kRowsPerStep = kThreads / kColumns, kColumnsPerStep = kThreads / Rows;
  // The padding puts rows an odd number of banks apart, so a column is read without bank conflicts.
  __shared__ To tile[Rows][kColumns + (sizeof(To) == 2 ? 2 : 1)];
  // Tiles are numbered along the short axis first, so that blocks which share cache lines run
  // together.
  const unsigned tiles = m.row_tiles * m.column_tiles, number = blockIdx.x % tiles;
  const bool wide = m.row_tiles < m.column_tiles;
  const int64_t first_row = int64_t(wide ? number % m.row_tiles : number / m.column_tiles) * Rows;
  const int64_t first_column =
      int64_t(wide ? number / m.row_tiles : number % m.column_tiles) * kColumns;
  // The batch is taken in reverse, so that the next kernel starts on data that is still in L2.
  const int64_t batch = (gridDim.x - 1 - blockIdx.x) / tiles;
  const int rows = min(m.rows - first_row, int64_t(Rows));
  const int columns = min(m.columns - first_column, int64_t(kColumns));

  int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
  source += batch * m.source_batch_stride + (first_row + row) * m.source_row_stride + first_column +
            column;
  From values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i, source += kRowsPerStep * m.source_row_stride) {
    values[i] = column < columns && i * kRowsPerStep + row < rows ? __ldcs(source) : From{};
  }
  if (bias && column < columns) {
    const Working<To> addend = bias[first_column + column];
#pragma unroll
    for (From& value : values) value = From(Working<To>(value) + addend);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) tile[i * kRowsPerStep + row][column] = To(values[i]);
  __syncthreads();

  row = threadIdx.x % Rows, column = threadIdx.x / Rows;
  target += batch * m.target_batch_stride + (first_column + column) * m.target_column_stride +
            first_row + row;
#pragma unroll
  for (int i = 0; i < kLoads; ++i, target += kColumnsPerStep * m.target_column_stride) {
    if (row < rows && i * kColumnsPerStep + column < columns)
      *target = tile[row][i * kColumnsPerStep + column];
  }
}

// Each thread converts eight floats, and writes them with one 16-byte store if the target is
// aligned.
template <typename T>
__global__ __launch_bounds__(kThreads) void narrow_packs(const float* source, T* target,
                                                         int64_t count) {
  const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kPackWidth<T>;
  float values[kPackWidth<T>];
  for (int half = 0; half < kPackWidth<T>; half += kPackWidth<float>) {
    const auto pack = part_before<float>(count, first + half).load(source + first + half);
    for (int i = 0; i < kPackWidth<float>; ++i) values[half + i] = pack[i];
  }
  const int misaligned = reinterpret_cast<uintptr_t>(target) % kMaxLoadBytes;
  const PackPart<T> part = part_before<T>(count, first);
  if (!misaligned) return part.store(target + first, values);
  for (int i = 0; i < kPackWidth<T>; ++i) {
    if (part.has(i)) target[first + i] = T(values[i]);
  }
}

// A copy of fewer than 2^31 elements, with the innermost axis first.
struct StridedCopy {
  const void* source;
  void* target;
  Dtype from, to;
  int dims;
  unsigned count;
  FastDivisor sizes[Tensor::kMaxDims];
  int64_t source_strides[Tensor::kMaxDims], target_strides[Tensor::kMaxDims];
};

// Each thread of a strided copy has this many loads in flight.
constexpr int kCopies = 4;

__device__ inline uint64_t load_bits(const void* data, int size, int64_t i) {
  if (size == 4) return static_cast<const uint32_t*>(data)[i];
  if (size == 2) return static_cast<const uint16_t*>(data)[i];
  return size == 8 ? static_cast<const uint64_t*>(data)[i] : static_cast<const uint8_t*>(data)[i];
}

__device__ inline void store_bits(void* data, int size, int64_t i, uint64_t bits) {
  if (size == 8) static_cast<uint64_t*>(data)[i] = bits;
  if (size == 4) static_cast<uint32_t*>(data)[i] = bits;
  if (size == 2) static_cast<uint16_t*>(data)[i] = bits;
  if (size == 1) static_cast<uint8_t*>(data)[i] = bits;
}

template <typename Value>
__device__ inline uint64_t bits_as(Value value, Dtype dtype) {
  if (dtype == Dtype::float32) return __float_as_uint(float(value));
  if (dtype == Dtype::float16) return __half_as_ushort(Half(float(value)));
  if (dtype == Dtype::bfloat16) return __bfloat16_as_ushort(BFloat16(float(value)));
  if (dtype == Dtype::float64) return __double_as_longlong(double(value));
  return dtype == Dtype::boolean ? value != 0 : int64_t(value);
}

// The dtypes are tested at run time, since a copy waits for memory anyway.
__device__ inline uint64_t converted(uint64_t bits, Dtype from, Dtype to) {
  if (from == Dtype::float64) return bits_as(__longlong_as_double(bits), to);
  if (from == Dtype::float32 || from == Dtype::float16 || from == Dtype::bfloat16) {
    const float half = __half2float(__ushort_as_half(bits));
    const float other = __uint_as_float(from == Dtype::float32 ? bits : bits << 16);
    return bits_as(from == Dtype::float16 ? half : other, to);
  }
  const int unused = from == Dtype::uint8 ? 0 : 64 - 8 * size_of(from);
  return bits_as(int64_t(bits << unused) >> unused, to);
}

__global__ __launch_bounds__(kThreads) void copy_elements(const __grid_constant__ StridedCopy c) {
  const unsigned first = blockIdx.x * kThreads * kCopies + threadIdx.x;
  uint64_t bits[kCopies];
  int64_t targets[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    unsigned rest = min(first + i * kThreads, c.count - 1);
    int64_t source = 0, target = 0;
    CVOPS_NO_UNROLL for (int axis = 0; axis < c.dims; rest = rest / c.sizes[axis++]) {
      const unsigned index = rest % c.sizes[axis];
      source += index * c.source_strides[axis], target += index * c.target_strides[axis];
    }
    bits[i] = load_bits(c.source, size_of(c.from), source), targets[i] = target;
  }
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    if (first + i * kThreads >= c.count) return;
    store_bits(c.target, size_of(c.to), targets[i],
               c.from == c.to ? bits[i] : converted(bits[i], c.from, c.to));
  }
}

void copy_any(const Context& context, const Tensor& source, const Tensor& target) {
  if (target.numel() > INT_MAX) {
    const int axis = std::max_element(target.sizes, target.sizes + target.dims) - target.sizes;
    const int64_t half = target.sizes[axis] / 2, rest = target.sizes[axis] - half;
    copy_any(context, source.narrow(axis, 0, half), target.narrow(axis, 0, half));
    return copy_any(context, source.narrow(axis, half, rest), target.narrow(axis, half, rest));
  }
  StridedCopy c{source.address, target.address, source.dtype,
                target.dtype,   target.dims,    unsigned(target.numel())};
  for (int place = 0, axis = c.dims - 1; axis >= 0; ++place, --axis) {
    c.sizes[place] = FastDivisor(target.sizes[axis]);
    c.source_strides[place] = source.strides[axis], c.target_strides[place] = target.strides[axis];
  }
  launch(context, copy_elements, {ceil_div<int64_t>(c.count, kThreads * kCopies), kThreads}, c);
}

}  // namespace

void transpose(const Context& context, const Tensor& source, const Tensor& target,
               const Tensor& bias) {
  const int64_t rows = source.sizes[1], columns = source.sizes[2];
  const bool has_few_rows = rows <= kTileSize / 2;
  const Matrices m{rows,
                   columns,
                   unsigned(ceil_div(rows, kTileSize)),
                   unsigned(ceil_div(columns, has_few_rows ? 2 * kTileSize : kTileSize)),
                   source.strides[0],
                   source.strides[1],
                   target.strides[0],
                   target.strides[1]};
  const Grid grid{source.sizes[0] * m.row_tiles * m.column_tiles, kThreads};
  dispatch_float_type(target.dtype, [&](auto to) {
    using To = decltype(to);
    dispatch_geometry_type<To>(source.dtype, [&](auto from) {
      using From = decltype(from);
      launch(context,
             has_few_rows ? transpose_tiles<From, To, kTileSize / 2>
                          : transpose_tiles<From, To, kTileSize>,
             grid, source.data<const From>(), bias.data<const To>(), target.data<To>(), m);
    });
  });
}

void convert_to_16_bits(const Context& context, const Tensor& source, const Tensor& target) {
  const auto narrow_to = [&](auto* first) {
    using T = std::remove_pointer_t<decltype(first)>;
    launch(context, narrow_packs<T>, {ceil_div(source.numel(), kThreads * kPackWidth<T>), kThreads},
           source.data<const float>(), first, source.numel());
  };
  target.dtype == Dtype::float16 ? narrow_to(target.data<Half>())
                                 : narrow_to(target.data<BFloat16>());
}

void fill_bytes(const Context& context, const Tensor& tensor, int byte) {
  if (tensor.numel())
    check(cudaMemsetAsync(tensor.address, byte, tensor.bytes(), stream_of(context)));
}

namespace {
// Computes target[n, j, i] = source[n, i, j]. `source` is (N, rows, columns) and `target` is (N,
// columns, rows). The last axis of each is contiguous.
CVOPS_KERNEL(transposed, const Context& context, Arg<kFloat, 3> source, Arg<kSame, 3> target) {
  transpose(context, source, target);
}

// Copies between tensors of one shape, with at least one axis and one element. Plan::copy has
// ordered and merged the axes.
CVOPS_KERNEL(copy_strided, const Context& context, Arg<kAnyDtype> source, Arg<kAnyDtype> target) {
  const bool is_flat = target.dims == 1 && source.strides[0] == 1 && target.strides[0] == 1;
  if (is_flat && source.dtype == target.dtype) {
    return check(cudaMemcpyAsync(target.address, source.address, target.bytes(),
                                 cudaMemcpyDeviceToDevice, stream_of(context)));
  }
  const bool narrows = source.dtype == Dtype::float32 &&
                       (target.dtype == Dtype::float16 || target.dtype == Dtype::bfloat16);
  if (is_flat && narrows && reinterpret_cast<uintptr_t>(source.address) % kMaxLoadBytes == 0)
    return convert_to_16_bits(context, source, target);
  copy_any(context, source, target);
}

CVOPS_KERNEL(set_bytes, const Context& context, Arg<kUint8, 1> bytes, int64_t byte) {
  fill_bytes(context, bytes, byte);
}
}  // namespace

}  // namespace cvops::cuda

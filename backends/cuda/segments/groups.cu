// CUDA's part of common/segments/kernels.h: packs of four channels, a radix sort, and a thread for
// each task and pack. Adjacent threads take adjacent packs, so their accesses coalesce.
#include "cuda/core/portable.cuh"

// Some of these headers need the names that the header above defines.
#include "common/core/indices.h"
#include "common/segments/lanes.h"
#include "cuda/core/math.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace {

// Four values with elementwise operators. A scalar converts to four copies of itself.
template <typename A>
struct alignas(4 * sizeof(A)) Quad {
  A lanes[4];

  Quad() = default;
  __device__ __forceinline__ Quad(A value) : lanes{value, value, value, value} {}

#define CVOPS_QUAD_OPERATOR(Result, symbol)                                                 \
  [[maybe_unused]] __device__ __forceinline__ friend Quad<Result> operator symbol(Quad a,   \
                                                                                  Quad b) { \
    Quad<Result> result;                                                                    \
    for (int i = 0; i < 4; ++i) result.lanes[i] = a.lanes[i] symbol b.lanes[i];             \
    return result;                                                                          \
  }
  CVOPS_QUAD_OPERATOR(A, +)
  CVOPS_QUAD_OPERATOR(A, -)
  CVOPS_QUAD_OPERATOR(A, *)
  CVOPS_QUAD_OPERATOR(A, /)
  CVOPS_QUAD_OPERATOR(int, <)
  CVOPS_QUAD_OPERATOR(int, <=)
  CVOPS_QUAD_OPERATOR(int, ==)
#undef CVOPS_QUAD_OPERATOR
};

// T is float or one of the 16-bit floats. Every pack is whole and aligned.
template <typename T>
struct QuadLanes {
  using Stored = T;
  using Scalar = float;
  using Values = Quad<float>;
  using Rows = Quad<int>;
  static constexpr int kChannels = 4;

  __device__ __forceinline__ static Values load(const T* source, int) {
    const auto pack = Pack<T, 4>::load(source);
    Values values;
    for (int i = 0; i < 4; ++i) values.lanes[i] = pack[i];
    return values;
  }
  __device__ __forceinline__ static void store(T* target, Values values, int) {
    Pack<T, 4>::store(target, values.lanes);
  }
  __device__ __forceinline__ static void store_rows(int64_t* target, Rows rows, int) {
    for (int i = 0; i < 4; i += 2)
      *reinterpret_cast<longlong2*>(target + i) = make_longlong2(rows.lanes[i], rows.lanes[i + 1]);
  }
  __device__ __forceinline__ static Values exp(Values values) {
    for (int i = 0; i < 4; ++i) values.lanes[i] = Math<T>::exp(values.lanes[i]);
    return values;
  }

  template <typename V>
  __device__ __forceinline__ static V select(Quad<int> condition, V chosen, V otherwise) {
    for (int i = 0; i < 4; ++i)
      chosen.lanes[i] = condition.lanes[i] ? chosen.lanes[i] : otherwise.lanes[i];
    return chosen;
  }
};

// The launcher aligns every tensor to 16 bytes.
template <typename Body>
void dispatch_lanes(Dtype dtype, int64_t channels, const Body& body) {
  if (dtype == Dtype::float64) return body(ScalarLanes<double>{});
  if (channels % 4 == 0) {
    return dispatch_stored_type<float>(dtype,
                                       [&](auto stored) { body(QuadLanes<decltype(stored)>{}); });
  }
  if (dtype != Dtype::float32) reject("16-bit rows need a multiple of 4 channels; pass float32");
  body(ScalarLanes<float>{});
}

// A thread issues the loads of this many rows before it uses the first.
constexpr int kRowsInFlight = 4;

__device__ __forceinline__ void prefetch_row(const char*, int64_t, const int*, int) {}

const int* sort_by_group(const Context& context, const Tensor& index, int64_t count,
                         Tensor& offsets) {
  const int rows = index.sizes[0];
  offsets = Tensor::dense(Dtype::int32, {count + 1});
  context.allocate({&offsets});
  RadixSorter pairs(context, rows);
  for_each(context, rows,
           [=, groups = Indices(index), keys = pairs.keys,
            order = pairs.values] __device__(int64_t row) {
    keys[row] = min(uint64_t(groups[row]), uint64_t(count)), order[row] = row;
  });
  pairs.sort(context, bits_for(count));
  for_each(context, count + 1,
           [=, keys = pairs.keys, starts = offsets.data<int>()] __device__(int64_t group) {
    int low = 0;
    for (int high = rows; low < high;) {
      const int middle = low + (high - low) / 2;
      const bool is_before = keys[middle] < group;
      low = is_before ? middle + 1 : low, high = is_before ? high : middle;
    }
    starts[group] = low;
  });
  return pairs.values;
}

// Fills the first row of `output` with NaN if any index or offset is bad.
void mark_errors(const Context& context, const Tensor& output, const Tensor& index,
                 const Tensor& offsets, int rows, int count, int dim) {
  if (output.numel() == 0) return;
  int64_t channels = 1;
  for (int axis = dim + 1; axis < output.dims; ++axis) channels *= output.sizes[axis];
  const int64_t size = output.numel(), stride = output.sizes[dim] * channels;
  const bool by_index = bool(index);
  const Indices entries(by_index ? index : offsets);
  const DynamicFloatView<double> results(output);
  for_each(context, by_index ? rows : count + 1, [=] __device__(int64_t i) {
    const int64_t lowest = by_index ? -1 : i > 0 ? entries[i - 1] : 0;
    if (entries[i] >= lowest && entries[i] <= (by_index ? count - 1 : rows)) return;
    for (int64_t first = 0; first < size; first += stride) {
      CVOPS_NO_UNROLL for (int64_t c = 0; c < channels; ++c) results.set(first + c, NAN);
    }
  });
}

// This serves the sum by index, which points/rows.cu computes. `sums` is (V, C) and contiguous.
CVOPS_KERNEL(mark_bad_index, const Context& context, Arg<kFloat, 2> sums, Arg<kIndex, 1> index) {
  mark_errors(context, sums, index, {}, index.sizes[0], sums.sizes[0], 0);
}

template <typename Job>
struct TaskOfThread {
  Job job;
  int items;

  __device__ __forceinline__ void operator()(int64_t row, int64_t pack) const {
    const int64_t b = row < items ? 0 : row / items;
    const auto task = job.find(row - b * items);
    if (!task.is_idle) job.run(task, b, pack);
  }
};

template <typename Job>
void for_each_task(const Context& context, int64_t batch, int items, int64_t packs,
                   const Job& job) {
  for_each(context, batch * items, packs, TaskOfThread<Job>{job, items});
}

}  // namespace
}  // namespace cvops::cuda

#include "common/segments/kernels.h"

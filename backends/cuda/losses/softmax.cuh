// The softmax focal loss on CUDA, forward and backward. One kernel serves rows of up to 4 KiB,
// which it stages in shared memory, and another serves longer rows.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/losses/launchers.cuh"

namespace cvops::cuda::focal {

// A lane handles at most this many bytes of a row, so a block's tile has at most 32 KiB.
constexpr int kBytesPerLane = 128;

// The consecutive lanes of a warp that share a row. Their number is a power of two.
struct LaneGroup {
  int size;
  __device__ int rank() const { return threadIdx.x & (size - 1); }

  template <typename Value, typename Combine>
  __device__ __forceinline__ Value reduce(Value value, Combine combine) const {
    CVOPS_NO_UNROLL
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
    }
    return value;
  }
};

struct Maximum {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return fmax(a, b);
  }
};

// One row's label and scale factor, and the loss or derivative that follows from its logits.
template <bool Backward, typename T>
struct Row {
  using A = Working<T>;
  int label = -1;
  // This is false for a negative label, whose row is ignored. It is true for a label that is too
  // large: `label` is then -1 too, but `factor` is NaN.
  bool has_label = false;
  A factor = 0, result = 0, derivative_over_sum = 0;

  Row() = default;

  __device__ Row(const Problem<T>& problem, const PassBuffers<T>& buffers, int64_t row_index) {
    const auto row = problem.row(row_index, false);
    label = row.label, has_label = problem.labels[row_index] >= 0,
    factor = row.weight * problem.alpha;
    if (Backward)
      factor *= A(buffers.grad_output[buffers.is_scalar_grad ? 0 : row_index]) * A(problem.scale);
  }

  // Sets `result` to the loss, or with Backward to its derivative in z.
  __device__ __forceinline__ void evaluate(A label_logit, A max_logit, A sum, A gamma) {
    const FocalTerm<Math<T>, A> term(log_odds_against<Math<T>>(label_logit, max_logit, sum), gamma);
    result = has_label ? factor * (Backward ? term.derivative : term.loss) : 0;
    derivative_over_sum = Math<T>::divide(result, sum);
  }

  __device__ __forceinline__ A gradient_of_other(A logit, A max_logit) const {
    return has_label ? derivative_over_sum * Math<T>::exp(logit - max_logit) : 0;
  }
};

// Copies `count` elements with the whole block, by calling copy(target, source) for each wide word.
template <typename T, typename Copy>
__device__ __forceinline__ void copy_tile(const T* source, T* target, int count, Copy copy) {
  using Word = typename WidePack<T>::Word;
  const int packs = count / kPackWidth<T>, last = packs * kPackWidth<T> + threadIdx.x;
  CVOPS_NO_UNROLL
  for (int i = threadIdx.x; i < packs; i += kThreads)
    copy(reinterpret_cast<Word*>(target) + i, reinterpret_cast<const Word*>(source) + i);
  if (last < count) target[last] = source[last];
}

// Calls body(c) for each class that falls to this lane. With an even C, all rows would start in the
// same few shared memory banks, so each row begins at a different class and wraps around.
template <typename Body>
__device__ __forceinline__ void for_each_class_of_lane(int classes, LaneGroup group, int start,
                                                       const Body& body) {
  if (classes % 2 == 1 && group.size == 1) {
#pragma unroll 4
    for (int c = 0; c < classes; ++c) body(c);
  } else {
#pragma unroll 4
    for (int c = start; c < classes + start - group.rank(); c += group.size)
      body(c < classes ? c : c - classes);
  }
}

// Computes the losses, or with Backward the logits' gradient. In a grid-stride loop, a block copies
// a tile of rows to shared memory with asynchronous loads, and a lane group reduces each row with
// shuffles. The gradient overwrites the tile, and is copied out in the same way.
template <bool Backward, typename T>
__global__ __launch_bounds__(kThreads) void softmax_short_rows(const Problem<T> problem,
                                                               const PassBuffers<T> buffers,
                                                               const LaneGroup group) {
  using A = Working<T>;
  extern __shared__ uint4 shared[];
  T* const tile = reinterpret_cast<T*>(shared);
  const int classes = problem.classes, rows = kThreads / group.size,
            tile_row = threadIdx.x / group.size;
  const int skew =
      classes % 2 == 1 || classes == 0 ? 0 : (threadIdx.x % kWarpSize - group.rank()) % classes;
  const int start = skew + group.rank();
  T* const logits = tile + tile_row * classes;
  double total = 0;
  for (int64_t first = int64_t(blockIdx.x) * rows; first < problem.rows;
       first += int64_t(gridDim.x) * rows) {
    const int valid_rows = min(problem.rows - first, int64_t(rows));
    copy_tile(problem.logits + first * classes, tile, valid_rows * classes,
              [](auto* to, auto* from) { __pipeline_memcpy_async(to, from, sizeof(*to)); });
    __pipeline_commit();
    auto row = tile_row < valid_rows ? Row<Backward, T>(problem, buffers, first + tile_row)
                                     : Row<Backward, T>();
    __pipeline_wait_prior(0);
    __syncthreads();
    A label_logit = 0, max_logit = kLowestLogit, sum = 0;
    // The label's logit is set aside and replaced by -inf, so that the maximum and the sum cover
    // only the other classes.
    const bool holds_label = group.rank() == 0 && row.label >= 0;
    if (holds_label) label_logit = logits[row.label], logits[row.label] = T(-INFINITY);
    __syncwarp();
    for_each_class_of_lane(classes, group, start,
                           [&](int c) { max_logit = fmax(max_logit, A(logits[c])); });
    max_logit = group.reduce(max_logit, Maximum{});
    for_each_class_of_lane(classes, group, start,
                           [&](int c) { sum += Math<T>::exp(A(logits[c]) - max_logit); });
    row.evaluate(group.reduce(label_logit, Add{}), max_logit, group.reduce(sum, Add{}),
                 problem.gamma);
    if constexpr (Backward) {
      for_each_class_of_lane(classes, group, start, [&](int c) {
        logits[c] = T(row.gradient_of_other(logits[c], max_logit));
      });
      __syncwarp();
      if (holds_label) logits[row.label] = T(-row.result);
      __syncthreads();
      copy_tile(tile, buffers.output + first * classes, valid_rows * classes,
                [](auto* to, auto* from) { __stcs(to, *from); });
    } else if (group.rank() == 0 && tile_row < valid_rows) {
      total += row.result;
      if (buffers.output) buffers.output[first + tile_row] = T(row.result);
    }
    __syncthreads();
  }
  if (!Backward) buffers.write_block_sum(total);
}

// Computes the same for rows too long for a tile. A block takes one row at a time and reads it from
// global memory for the maximum, again for the sum, and with Backward a third time for the
// gradient.
template <bool Backward, typename T>
__global__ __launch_bounds__(kThreads) void softmax_long_rows(const Problem<T> problem,
                                                              const PassBuffers<T> buffers) {
  using A = Working<T>;
  const int classes = problem.classes;
  double total = 0;
  for (int64_t row_index = blockIdx.x; row_index < problem.rows; row_index += gridDim.x) {
    const T* logits = problem.logits + row_index * classes;
    Row<Backward, T> row(problem, buffers, row_index);
    const auto other = [&](int c) { return c == row.label ? A(-INFINITY) : A(__ldg(logits + c)); };
    A max_logit = kLowestLogit, sum = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < classes; c += kThreads) max_logit = fmax(max_logit, other(c));
    max_logit = block_reduce<kThreads>(max_logit, Maximum{});
#pragma unroll 4
    for (int c = threadIdx.x; c < classes; c += kThreads) sum += Math<T>::exp(other(c) - max_logit);
    row.evaluate(logits[max(row.label, 0)], max_logit, block_reduce<kThreads>(sum, Add{}),
                 problem.gamma);
    if constexpr (Backward) {
#pragma unroll 4
      for (int c = threadIdx.x; c < classes; c += kThreads) {
        const A gradient =
            c == row.label ? -row.result : row.gradient_of_other(other(c), max_logit);
        buffers.output[row_index * classes + c] = T(gradient);
      }
    } else if (threadIdx.x == 0) {
      total += row.result;
      if (buffers.output) buffers.output[row_index] = T(row.result);
    }
  }
  if (!Backward) buffers.write_block_sum(total);
}

struct Softmax {
  template <bool Backward, typename T>
  static int run(const Context& context, const Problem<T>& problem, const PassBuffers<T>& buffers,
                 int64_t max_blocks) {
    LaneGroup group{1};
    while (int64_t(group.size) * kBytesPerLane < problem.classes * int64_t(sizeof(T)))
      group.size *= 2;
    if (group.size > kWarpSize) {
      const int64_t blocks = std::min(problem.rows, max_blocks);
      launch(context, softmax_long_rows<Backward, T>, {blocks, kThreads}, problem, buffers);
      return blocks;
    }
    const int rows = kThreads / group.size;
    const size_t bytes = sizeof(T) * rows * problem.classes;
    // Only the forward pass gains from a single wave, as each of its blocks ends with a reduction.
    if (!Backward)
      max_blocks =
          std::min(max_blocks, resident_blocks(context, softmax_short_rows<false, T>, bytes));
    const int64_t blocks = std::min(ceil_div(problem.rows, rows), max_blocks);
    launch(context, softmax_short_rows<Backward, T>, {blocks, kThreads, bytes}, problem, buffers,
           group);
    return blocks;
  }
};

}  // namespace cvops::cuda::focal

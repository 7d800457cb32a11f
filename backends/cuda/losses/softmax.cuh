// The softmax focal loss. A block copies a tile of rows to shared memory with wide loads, and a
// team of lanes takes each row. A row too long for that gets a whole block, and is read thrice.
#pragma once

#include "cuda/losses/passes.cuh"

namespace cvops::cuda::focal {

// Of a row in a tile, which so has at most 32 KiB.
constexpr int kBytesALane = 128;

// Lanes of a warp, a power of two.
struct Team {
  int size;
  __device__ int rank() const { return threadIdx.x & (size - 1); }

  template <typename Value, typename Combine>
  __device__ __forceinline__ Value reduce(Value value, Combine combine) const {
    CVOPS_ROLLED
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
    }
    return value;
  }
};

struct Larger {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return fmax(a, b);
  }
};

// A row's label and factor, and what its logits come to.
template <bool Backward, typename T>
struct Row {
  using A = Working<T>;
  int label = -1;
  bool counts = false;
  A factor = 0, result = 0, share = 0;

  Row() = default;

  __device__ Row(const Problem<T>& problem, const Ends<T>& ends, int64_t number) {
    const auto row = problem.row(number, false);
    label = row.label, counts = problem.labels[number] >= 0, factor = row.weight * problem.alpha;
    if (Backward) factor *= A(ends.upstream[ends.one_upstream ? 0 : number]) * A(problem.scale);
  }

  // `result` becomes the loss, or its slope in z.
  __device__ __forceinline__ void settle(A own, A largest, A sum, A gamma) {
    const Term<Math<T>, A> term(odds_against<Math<T>>(own, largest, sum), gamma);
    result = counts ? factor * (Backward ? term.slope : term.loss) : 0;
    share = Math<T>::divide(result, sum);
  }

  __device__ __forceinline__ A gradient_of_other(A logit, A largest) const {
    return counts ? share * Math<T>::exp(logit - largest) : 0;
  }
};

template <typename T>
__device__ __forceinline__ void copy_tile(const T* source, T* target, int count) {
  using Word = typename WidePack<T>::Word;
  const int packs = count / kPackWidth<T>, last = packs * kPackWidth<T> + threadIdx.x;
  Word words[kBytesALane / sizeof(Word)];
#pragma unroll
  for (int i = 0; i < kBytesALane / sizeof(Word); ++i) {
    if (i * kThreads + threadIdx.x < packs)
      words[i] = reinterpret_cast<const Word*>(source)[i * kThreads + threadIdx.x];
  }
  if (last < count) target[last] = source[last];
#pragma unroll
  for (int i = 0; i < kBytesALane / sizeof(Word); ++i) {
    if (i * kThreads + threadIdx.x < packs)
      reinterpret_cast<Word*>(target)[i * kThreads + threadIdx.x] = words[i];
  }
}

// Calls body with each of a lane's classes. With an even C, rows would start in the same few banks,
// so each begins at its own class and wraps around.
template <typename Body>
__device__ __forceinline__ void for_own_classes(int classes, Team team, int start,
                                                const Body& body) {
  if (classes % 2 == 1 && team.size == 1) {
#pragma unroll 4
    for (int c = 0; c < classes; ++c) body(c);
  } else {
#pragma unroll 4
    for (int c = start; c < classes + start - team.rank(); c += team.size)
      body(c < classes ? c : c - classes);
  }
}

template <bool Backward, typename T>
__global__ __launch_bounds__(kThreads) void short_rows(const Problem<T> problem, const Ends<T> ends,
                                                       const Team team) {
  using A = Working<T>;
  extern __shared__ uint4 shared[];
  T* const tile = reinterpret_cast<T*>(shared);
  const int classes = problem.classes, rows = kThreads / team.size,
            own_row = threadIdx.x / team.size;
  const int skew =
      classes % 2 == 1 || classes == 0 ? 0 : (threadIdx.x % kWarpSize - team.rank()) % classes;
  const int start = skew + team.rank();
  T* const logits = tile + own_row * classes;
  double total = 0;
  for (int64_t first = int64_t(blockIdx.x) * rows; first < problem.rows;
       first += int64_t(gridDim.x) * rows) {
    const int present = min(problem.rows - first, int64_t(rows));
    auto row =
        own_row < present ? Row<Backward, T>(problem, ends, first + own_row) : Row<Backward, T>();
    copy_tile(problem.logits + first * classes, tile, present * classes);
    __syncthreads();
    A own = 0, largest = kFloor, sum = 0;
    const bool leads = team.rank() == 0 && row.label >= 0;
    if (leads) own = logits[row.label], logits[row.label] = T(-INFINITY);
    __syncwarp();
    for_own_classes(classes, team, start, [&](int c) { largest = fmax(largest, A(logits[c])); });
    largest = team.reduce(largest, Larger{});
    for_own_classes(classes, team, start,
                    [&](int c) { sum += Math<T>::exp(A(logits[c]) - largest); });
    row.settle(team.reduce(own, Add{}), largest, team.reduce(sum, Add{}), problem.gamma);
    if constexpr (Backward) {
      for_own_classes(classes, team, start,
                      [&](int c) { logits[c] = T(row.gradient_of_other(logits[c], largest)); });
      __syncwarp();
      if (leads) logits[row.label] = T(-row.result);
      __syncthreads();
      copy_tile(tile, ends.output + first * classes, present * classes);
    } else if (team.rank() == 0 && own_row < present) {
      total += row.result;
      if (ends.output) ends.output[first + own_row] = T(row.result);
    }
    __syncthreads();
  }
  if (!Backward) ends.leave_sum(total);
}

template <bool Backward, typename T>
__global__ __launch_bounds__(kThreads) void long_rows(const Problem<T> problem,
                                                      const Ends<T> ends) {
  using A = Working<T>;
  const int classes = problem.classes;
  double total = 0;
  for (int64_t number = blockIdx.x; number < problem.rows; number += gridDim.x) {
    const T* logits = problem.logits + number * classes;
    Row<Backward, T> row(problem, ends, number);
    const auto other = [&](int c) { return c == row.label ? A(-INFINITY) : A(__ldg(logits + c)); };
    A largest = kFloor, sum = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < classes; c += kThreads) largest = fmax(largest, other(c));
    largest = block_reduce<kThreads>(largest, Larger{});
#pragma unroll 4
    for (int c = threadIdx.x; c < classes; c += kThreads) sum += Math<T>::exp(other(c) - largest);
    row.settle(logits[max(row.label, 0)], largest, block_reduce<kThreads>(sum, Add{}),
               problem.gamma);
    if constexpr (Backward) {
#pragma unroll 4
      for (int c = threadIdx.x; c < classes; c += kThreads) {
        const A gradient = c == row.label ? -row.result : row.gradient_of_other(other(c), largest);
        ends.output[number * classes + c] = T(gradient);
      }
    } else if (threadIdx.x == 0) {
      total += row.result;
      if (ends.output) ends.output[number] = T(row.result);
    }
  }
  if (!Backward) ends.leave_sum(total);
}

struct Softmax {
  template <bool Backward, typename T>
  static int run(const Context& context, const Problem<T>& problem, const Ends<T>& ends,
                 int64_t most) {
    Team team{1};
    while (int64_t(team.size) * kBytesALane < problem.classes * int64_t(sizeof(T))) team.size *= 2;
    if (team.size > kWarpSize) {
      const int64_t blocks = std::min(problem.rows, most);
      launch(context, long_rows<Backward, T>, {blocks, kThreads}, problem, ends);
      return blocks;
    }
    const int rows = kThreads / team.size;
    const size_t bytes = sizeof(T) * rows * problem.classes;
    most = std::min(most, resident_blocks(context, short_rows<Backward, T>, bytes));
    const int64_t blocks = std::min(ceil_div(problem.rows, rows), most);
    launch(context, short_rows<Backward, T>, {blocks, kThreads, bytes}, problem, ends, team);
    return blocks;
  }
};

}  // namespace cvops::cuda::focal

// The sigmoid focal loss, over the logits as one flat array, so that loads are wide for any C.
#pragma once

#include "cuda/losses/passes.cuh"

namespace cvops::cuda::focal {

// The distance between a thread's packs, also as whole rows and further columns.
struct Stride {
  int64_t elements, rows;
  int columns;
};

// With Crossing, a pack may hold the end of one row and the start of others.
template <bool Backward, bool Crossing, typename T, typename Gamma>
__global__ __launch_bounds__(kThreads) void sigmoid_losses(const Problem<T> problem,
                                                           const Ends<T> ends, const Stride stride,
                                                           const Gamma gamma) {
  using A = Working<T>;
  constexpr int width = kPackWidth<T>;
  const int64_t elements = problem.rows * problem.classes;
  int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * width,
          number = first / problem.classes;
  int column = first - number * problem.classes;
  const A factor = Backward && ends.one_upstream ? A(A(*ends.upstream) * problem.scale) : 1;
  const auto part_at = [&](int64_t first) {
    return Crossing ? part_before<T>(elements, first)
                    : PackPart<T>{0, first < elements ? width : 0};
  };

  double total = 0;
  WidePack<T> next = part_at(first).load(problem.logits + first);
  auto next_row = problem.row(min(number, problem.rows - 1), true);
  while (first < elements) {
    const WidePack<T> logits = next;
    const PackPart<T> part = part_at(first);
    const int64_t here = first;
    auto row = next_row;
    int64_t row_number = number;
    int row_start = -column;
    // The next pack's loads go out before this one's arithmetic.
    first += stride.elements, number += stride.rows, column += stride.columns;
    if (column >= problem.classes) column -= problem.classes, ++number;
    if (first < elements)
      next = part_at(first).load(problem.logits + first), next_row = problem.row(number, true);

    A results[width], sum = 0;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (Crossing && i == row_start + problem.classes && part.has(i)) {
        row = problem.row(++row_number, true), row_start = i;
      }
      const bool positive = i == row_start + row.label;
      const Term<Math<T>, A> term(positive ? -logits[i] : logits[i], gamma);
      const A weight = factor * row.weight, alpha = Backward ? -problem.alpha : problem.alpha;
      results[i] = (positive ? weight * alpha : weight * problem.rest_of_alpha) *
                   (Backward ? term.slope : term.loss);
      if (!Crossing || part.has(i)) sum += results[i];
    }
    if (Backward && !ends.one_upstream) {
      const WidePack<T> upstream = part.load(ends.upstream + here);
#pragma unroll
      for (int i = 0; i < width; ++i) results[i] *= upstream[i];
    }
    if (Backward || ends.output) part.store(ends.output + here, results);
    if (!Backward) total += sum;
  }
  if (!Backward) ends.leave_sum(total);
}

struct Sigmoid {
  template <bool Backward, typename T>
  static int run(const Context& context, const Problem<T>& problem, const Ends<T>& ends,
                 int64_t most) {
    if constexpr (sizeof(T) < 8) {
      if (problem.gamma == 2) return run_with<Backward>(context, problem, ends, most, Two{});
    }
    return run_with<Backward>(context, problem, ends, most, problem.gamma);
  }

  template <bool Backward, typename T, typename Gamma>
  static int run_with(const Context& context, const Problem<T>& problem, const Ends<T>& ends,
                      int64_t most, Gamma gamma) {
    const int64_t a_block = kThreads * kPackWidth<T>, classes = problem.classes;
    if (problem.rows * classes == 0) return 0;
    const auto kernel = classes % kPackWidth<T> ? sigmoid_losses<Backward, true, T, Gamma>
                                                : sigmoid_losses<Backward, false, T, Gamma>;
    const int64_t blocks = std::min(
        {ceil_div(problem.rows * classes, a_block), resident_blocks(context, kernel), most});
    const Stride stride{blocks * a_block, blocks * a_block / classes,
                        int(blocks * a_block % classes)};
    launch(context, kernel, {blocks, kThreads}, problem, ends, stride, gamma);
    return blocks;
  }
};

}  // namespace cvops::cuda::focal

// The sigmoid focal loss on CUDA, forward and backward.
#pragma once

#include "cuda/losses/launchers.cuh"

namespace cvops::cuda::focal {

// The distance between a thread's consecutive packs. It is also given as whole rows plus columns,
// so that the loop tracks its row without dividing.
struct GridStride {
  int64_t elements, rows;
  int columns;
};

// Computes the losses, or with Backward the logits' gradient. The logits are treated as one flat
// array, so that loads are vectorised for any C. Each thread takes one pack (up to 16 bytes) per
// iteration of a grid-stride loop. CrossesRows is set if C is no multiple of the pack's width, so
// that a pack may span several rows.
template <bool Backward, bool CrossesRows, typename T, typename Gamma>
__global__ __launch_bounds__(kThreads) void sigmoid_losses(const Problem<T> problem,
                                                           const PassBuffers<T> buffers,
                                                           const GridStride stride,
                                                           const Gamma gamma) {
  using A = Working<T>;
  constexpr int width = kPackWidth<T>;
  const int64_t elements = problem.rows * problem.classes;
  int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * width,
          row_index = first / problem.classes;
  int column = first - row_index * problem.classes;
  const A factor =
      Backward && buffers.is_scalar_grad ? A(A(*buffers.grad_output) * problem.scale) : 1;
  const auto part_at = [&](int64_t first) {
    return CrossesRows ? part_before<T>(elements, first)
                       : PackPart<T>{0, first < elements ? width : 0};
  };

  double total = 0;
  WidePack<T> next = part_at(first).load(problem.logits + first);
  auto next_row = problem.row(min(row_index, problem.rows - 1), true);
  while (first < elements) {
    const WidePack<T> logits = next;
    const PackPart<T> part = part_at(first);
    const int64_t current = first;
    auto row = next_row;
    int64_t current_row = row_index;
    int row_start = -column;
    // The next pack's loads are issued before this pack's arithmetic, which hides their latency.
    first += stride.elements, row_index += stride.rows, column += stride.columns;
    if (column >= problem.classes) column -= problem.classes, ++row_index;
    if (first < elements)
      next = part_at(first).load(problem.logits + first), next_row = problem.row(row_index, true);

    A results[width], sum = 0;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (CrossesRows && i == row_start + problem.classes && part.has(i)) {
        row = problem.row(++current_row, true), row_start = i;
      }
      const bool positive = i == row_start + row.label;
      const FocalTerm<Math<T>, A> term(positive ? -logits[i] : logits[i], gamma);
      const A weight = factor * row.weight, alpha = Backward ? -problem.alpha : problem.alpha;
      results[i] = (positive ? weight * alpha : weight * problem.one_minus_alpha) *
                   (Backward ? term.derivative : term.loss);
      if (!CrossesRows || part.has(i)) sum += results[i];
    }
    if (Backward && !buffers.is_scalar_grad) {
      const WidePack<T> grad_output = part.load(buffers.grad_output + current);
#pragma unroll
      for (int i = 0; i < width; ++i) results[i] *= grad_output[i];
    }
    if (Backward || buffers.output) part.store(buffers.output + current, results);
    if (!Backward) total += sum;
  }
  if (!Backward) buffers.write_block_sum(total);
}

struct Sigmoid {
  template <bool Backward, typename T>
  static int run(const Context& context, const Problem<T>& problem, const PassBuffers<T>& buffers,
                 int64_t max_blocks) {
    if constexpr (sizeof(T) < 8) {
      if (problem.gamma == 2)
        return run_with<Backward>(context, problem, buffers, max_blocks, GammaIsTwo{});
    }
    return run_with<Backward>(context, problem, buffers, max_blocks, problem.gamma);
  }

  template <bool Backward, typename T, typename Gamma>
  static int run_with(const Context& context, const Problem<T>& problem,
                      const PassBuffers<T>& buffers, int64_t max_blocks, Gamma gamma) {
    const int64_t elements_per_block = kThreads * kPackWidth<T>, classes = problem.classes;
    if (problem.rows * classes == 0) return 0;
    const auto kernel = classes % kPackWidth<T> ? sigmoid_losses<Backward, true, T, Gamma>
                                                : sigmoid_losses<Backward, false, T, Gamma>;
    const int64_t blocks = std::min({ceil_div(problem.rows * classes, elements_per_block),
                                     resident_blocks(context, kernel), max_blocks});
    const GridStride stride{blocks * elements_per_block, blocks * elements_per_block / classes,
                            int(blocks * elements_per_block % classes)};
    launch(context, kernel, {blocks, kThreads}, problem, buffers, stride, gamma);
    return blocks;
  }
};

}  // namespace cvops::cuda::focal

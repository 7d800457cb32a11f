// Both focal losses in one pass. A task is a stretch of rows with a sum of its own, so the total
// does not depend on the number of threads.
#include "common/focal_loss.h"

#include <numeric>

#include "cpu/math.h"
#include "cpu/memory.h"
#include "cpu/transpose.h"

namespace cvops::cpu {
namespace {

using namespace focal;

// Where a pass reads the upstream gradient and writes. Forward, a reduced loss has no `output`.
template <typename T>
struct Ends {
  const T* upstream;  // for each loss
  Working<T> factor;  // or for all
  T* output;
};

// Works through the logits as one flat array, so that few classes still fill vectors.
template <typename T, bool Backward>
class Sigmoid {
 public:
  using A = Working<T>;
  Sigmoid(const Problem<T>& problem, const Ends<T>& ends) : problem_(problem), ends_(ends) {}

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    const int64_t end = last_row * problem_.classes;
    for (int64_t first = first_row * problem_.classes; first < end; first += kChunk) {
      const int count = std::min<int64_t>(kChunk, end - first);
      read_labels(first, count);
      total += evaluate(first, count);
    }
    return total;
  }

 private:
  static constexpr int kChunk = 1024;

  void read_labels(int64_t first, int count) {
    const int classes = problem_.classes;
    std::fill_n(signs_, kChunk, A(1));
    int64_t number = first / classes;
    for (int start = -(first % classes); start < count; start += classes) {
      const auto row = problem_.row(number++, true);
      const Vector<A> negative = broadcast(row.weight * problem_.rest_of_alpha);
      for (int i = std::max(start, 0); i < std::min(start + classes, count); i += kLanes<A>) {
        store(factors_ + i, negative);
      }
      if (const int i = start + row.label; row.label >= 0 && i >= 0 && i < count) {
        factors_[i] = row.weight * problem_.alpha, signs_[i] = -1;
      }
    }
  }

  CVOPS_NOINLINE A evaluate(int64_t first, int count) const {
    const Ends<T> ends = ends_;
    const T* logits = problem_.logits + first;
    const A gamma = problem_.gamma;
    Vector<A> sum{};
    const auto step = [&](auto block, int i) CVOPS_INLINE_LAMBDA {
      const Vector<A> sign = load(signs_ + i);
      const Term<Math, Vector<A>> term(sign * block.read(logits + i, 0), gamma);
      Vector<A> result = load(factors_ + i) * (Backward ? sign * term.slope : term.loss);
      if (Backward) {
        result *= ends.upstream ? block.read(ends.upstream + first + i, 0) : broadcast(ends.factor);
      } else {
        sum += block.partial_lanes ? first_lanes(result, block.partial_lanes) : result;
      }
      if (ends.output) block.write(ends.output + first + i, 0, result);
    };
    int i = 0;
    for (; i + kLanes<A> <= count; i += kLanes<A>) step(ChannelBlock<1>{}, i);
    if (i < count) step(ChannelBlock<1, true>{count - i}, i);
    return sum_of_lanes(sum);
  }

  const Problem<T>& problem_;
  const Ends<T>& ends_;
  A signs_[kChunk], factors_[kChunk + kLanes<A>] = {};
};

// Transposes a few rows, so that each has a lane and nothing is reduced across lanes.
template <typename T, bool Backward>
class Softmax {
 public:
  using A = Working<T>;
  Softmax(const Problem<T>& problem, const Ends<T>& ends)
      : problem_(problem), ends_(ends), by_class_(int64_t(problem.classes) * kRows) {
    std::fill_n(by_class_.data(), int64_t(problem.classes) * kRows, A(0));
  }

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    for (int64_t first = first_row; first < last_row; first += kRows) {
      total += run_block(first, std::min<int64_t>(kRows, last_row - first));
    }
    return total;
  }

 private:
  // Several vectors, whose long chains of arithmetic then overlap.
  static constexpr int kRows = 32;

  A run_block(int64_t first, int count) {
    const int64_t classes = problem_.classes;
    copy_transposed(problem_.logits + first * classes, classes, by_class_.data(), kRows, count,
                    classes);
    A own[kRows] = {}, factors[kRows] = {}, counted[kRows] = {}, results[kRows];
    int labels[kRows];
    for (int i = 0; i < count; ++i) {
      const auto row = problem_.row(first + i, false);
      labels[i] = row.label, factors[i] = row.weight * problem_.alpha;
      counted[i] = problem_.labels[first + i] >= 0;
      if (row.label >= 0) own[i] = std::exchange(by_class_[row.label * kRows + i], -INFINITY);
    }
    Vector<A> total{};
    for (int i = 0; i < count; i += kLanes<A>) {
      const int lanes = std::min(count - i, kLanes<A>);
      Vector<A> factor = load(factors + i);
      if (Backward) {
        factor *=
            ends_.upstream ? load(ends_.upstream + first + i, lanes) : broadcast(ends_.factor);
      }
      const Vector<A> result = evaluate(&by_class_[i], load(own + i), factor, load(counted + i));
      store(results + i, result);
      total += result;
    }
    if constexpr (Backward) {
      for (int i = 0; i < count; ++i) {
        if (labels[i] >= 0) by_class_[labels[i] * kRows + i] = -results[i];
      }
      copy_transposed(by_class_.data(), kRows, ends_.output + first * classes, classes, classes,
                      count);
    } else if (ends_.output) {
      convert(results, ends_.output + first, count);
    }
    return sum_of_lanes(total);
  }

  // The loss; or backward its slope in z, with the others' gradients in place of their logits.
  CVOPS_INLINE Vector<A> evaluate(A* others, Vector<A> own, Vector<A> factor,
                                  Vector<A> counted) const {
    A* const end = others + int64_t(problem_.classes) * kRows;
    Vector<A> largest = broadcast(A(kFloor)), sum{};
    for (A* at = others; at < end; at += kRows) largest = load(at) > largest ? load(at) : largest;
    // In blocks, so that thousands of classes do not pile up rounding.
    for (A* at = others; at < end;) {
      Vector<A> part{};
      for (int i = 0; i < 64 && at < end; ++i, at += kRows) {
        const Vector<A> power = Math::exp(load(at) - largest);
        if (Backward) store(at, power);
        part += power;
      }
      sum += part;
    }
    const Term<Math, Vector<A>> term(odds_against<Math>(own, largest, sum), problem_.gamma);
    const Vector<A> result =
        counted > 0 ? factor * (Backward ? term.slope : term.loss) : Vector<A>{};
    if (Backward) {
      const Vector<A> share = result / sum;
      for (A* at = others; at < end; at += kRows)
        store(at, counted > 0 ? load(at) * share : Vector<A>{});
    }
    return result;
  }

  const Problem<T>& problem_;
  const Ends<T>& ends_;
  const Buffer<A> by_class_;
};

// Enough logits to make a task's start and its sum negligible.
constexpr int64_t kSmallestTask = 1 << 14;

// Returns the number of tasks, each of which leaves a sum if there is room for `most`.
template <typename Kernel, typename T>
int64_t run_tasks(const Context& context, const Problem<T>& problem, const Ends<T>& ends,
                  double* sums, int64_t most) {
  const int64_t fewest_rows = ceil_div(kSmallestTask, std::max(problem.classes, 1));
  const int64_t rows = ceil_div(std::max(fewest_rows, ceil_div(problem.rows, most)), 16) * 16;
  const int64_t tasks = ceil_div(problem.rows, rows);
  in_parallel(context, 1, tasks, problem.rows * problem.classes * 16, [&](WorkQueue& queue) {
    Kernel kernel(problem, ends);
    queue.take([&](int64_t, int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        const double sum = kernel.run(task * rows, std::min(problem.rows, (task + 1) * rows));
        if (sums) sums[task] = sum;
      }
    });
  });
  return tasks;
}

template <template <typename, bool> class Kernel>
void forward(const Context& context, const Tensor& input, const Tensor& target,
             const Tensor& weight, const Numbers& options, const Tensor& sums,
             const Tensor& output) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    const Ends<T> ends{nullptr, 0, sums ? nullptr : output.data<T>()};
    prefer_huge_pages(output.data<T>(), output.numel());
    double* parts = sums.data<double>();
    const int64_t tasks =
        run_tasks<Kernel<T, false>>(context, problem, ends, parts, sums ? sums.numel() : INT32_MAX);
    if (!sums) return;
    const Working<T> total = std::accumulate(parts, parts + tasks, 0.0) * problem.scale;
    convert(&total, output.data<T>(), 1);
  });
}

template <template <typename, bool> class Kernel>
void backward(const Context& context, const Tensor& input, const Tensor& target,
              const Tensor& weight, const Numbers& options, const Tensor& grad,
              const Tensor& grad_input) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    Ends<T> ends{grad.data<T>(), 0, grad_input.data<T>()};
    if (grad.dims == 0)
      ends.factor = load(std::exchange(ends.upstream, nullptr), 1)[0] * problem.scale;
    prefer_huge_pages(ends.output, grad_input.numel());
    run_tasks<Kernel<T, true>>(context, problem, ends, nullptr, INT32_MAX);
  });
}

constexpr auto sigmoid_focal_loss_forward = forward<Sigmoid>;
constexpr auto sigmoid_focal_loss_backward = backward<Sigmoid>;
constexpr auto softmax_focal_loss_forward = forward<Softmax>;
constexpr auto softmax_focal_loss_backward = backward<Softmax>;
CVOPS_KERNEL(sigmoid_focal_loss_forward);
CVOPS_KERNEL(sigmoid_focal_loss_backward);
CVOPS_KERNEL(softmax_focal_loss_forward);
CVOPS_KERNEL(softmax_focal_loss_backward);

}  // namespace
}  // namespace cvops::cpu

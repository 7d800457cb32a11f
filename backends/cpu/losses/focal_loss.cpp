// Both focal losses in one pass. A task is a stretch of rows with a sum of its own, so the total
// does not depend on the number of threads.
#include "common/losses/focal_loss.h"

#include <numeric>

#include "cpu/core/math.h"
#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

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

constexpr int kChunk = 1024;

// Replaces each z by its loss or slope. As one loop this would be one long chain, of which the
// processor cannot overlap enough turns.
template <bool Backward, typename A>
CVOPS_NOINLINE void apply_term(A* z, int count, A gamma) {
  using V = Vector<A>;
  V decays[kChunk / kLanes<A>], logarithms[kChunk / kLanes<A>];
  const int vectors = ceil_div(count, kLanes<A>);
  for (int i = 0; i < vectors; ++i) decays[i] = Logistic<Math, V>::decay(load(z + i * kLanes<A>));
  for (int i = 0; i < vectors; ++i) logarithms[i] = Math::log1p(decays[i]);
  for (int i = 0; i < vectors; ++i) {
    const Term<Math, V> term(load(z + i * kLanes<A>), gamma, decays[i], logarithms[i]);
    store(z + i * kLanes<A>, Backward ? term.slope : term.loss);
  }
}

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

  CVOPS_NOINLINE A evaluate(int64_t first, int count) {
    const Ends<T> ends = ends_;
    convert(problem_.logits + first, results_, count);
    for (int i = 0; i < count; i += kLanes<A>)
      store(results_ + i, load(results_ + i) * load(signs_ + i));
    apply_term<Backward>(results_, count, problem_.gamma);
    Vector<A> sum{};
    for_each_vector<A>(count, [&](auto block, int64_t i) CVOPS_INLINE_LAMBDA {
      Vector<A> result = load(factors_ + i) * load(results_ + i);
      if (Backward) {
        result *= load(signs_ + i) * (ends.upstream ? block.read(ends.upstream + first + i, 0)
                                                    : broadcast(ends.factor));
      } else {
        sum += block.partial_lanes ? first_lanes(result, block.partial_lanes) : result;
      }
      if (ends.output) block.write(ends.output + first + i, 0, result);
    });
    return horizontal_sum(sum);
  }

  const Problem<T>& problem_;
  const Ends<T>& ends_;
  alignas(kCacheLine) A signs_[kChunk], results_[kChunk] = {}, factors_[kChunk + kLanes<A>] = {};
};

// Transposes a few rows, so that each has a lane and nothing is reduced across lanes.
template <typename T, bool Backward>
class Softmax {
 public:
  using A = Working<T>;
  Softmax(const Problem<T>& problem, const Ends<T>& ends)
      : problem_(problem), ends_(ends), size_(int64_t(problem.classes) * kRows), by_class_(size_) {
    std::fill_n(by_class_.data(), size_, A(0));
  }

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    for (int64_t first = first_row; first < last_row; first += kRows) {
      const int count = std::min<int64_t>(kRows, last_row - first);
      read(first, count);
      for (int i = 0; i < count; i += kLanes<A>) {
        // Transposing does too little arithmetic to hide its own loads.
        const int64_t ahead = std::min(first + kRows + i, last_row);
        prefetch(problem_.logits + ahead * problem_.classes,
                 std::min(problem_.classes, 256) * kLanes<A>);
        find_odds(i);
      }
      apply_term<Backward>(odds_, count, problem_.gamma);
      total += Backward ? write_gradients(first, count) : write_losses(first, count);
    }
    return total;
  }

 private:
  // An odd number of cache lines, so that the classes spread over the cache's sets.
  static constexpr int kRows = 80;

  // Takes each label's logit out from among the others.
  void read(int64_t first, int count) {
    const int64_t classes = problem_.classes;
    copy_transposed(problem_.logits + first * classes, classes, by_class_.data(), kRows, count,
                    classes);
    for (int i = 0; i < count; ++i) {
      const auto row = problem_.row(first + i, false);
      labels_[i] = row.label, factors_[i] = row.weight * problem_.alpha;
      counted_[i] = problem_.labels[first + i] >= 0;
      odds_[i] =
          row.label >= 0 ? std::exchange(by_class_[row.label * int64_t(kRows) + i], -INFINITY) : 0;
    }
    std::fill(counted_ + count, counted_ + kRows, A(0));
  }

  // Backward, it leaves the others' exponentials in place of their logits.
  CVOPS_INLINE void find_odds(int i) {
    A *const others = &by_class_[i], *const end = others + size_;
    Vector<A> largest = broadcast(A(kFloor)), sum{};
    for (A* at = others; at < end; at += kRows) largest = load(at) > largest ? load(at) : largest;
    // In parts, so that thousands of classes do not pile up rounding.
    for (A* at = others; at < end;) {
      Vector<A> part{};
      for (int c = 0; c < 64 && at < end; ++c, at += kRows) {
        const Vector<A> power = Math::exp(load(at) - largest);
        if (Backward) store(at, power);
        part += power;
      }
      sum += part;
    }
    store(odds_ + i, odds_against<Math>(load(odds_ + i), largest, sum));
    store(sums_ + i, sum);
  }

  CVOPS_INLINE Vector<A> if_counted(int i, Vector<A> values) const {
    return load(counted_ + i) > 0 ? values : Vector<A>{};
  }

  A write_losses(int64_t first, int count) {
    Vector<A> total{};
    for_each_vector<A>(count, [&](auto block, int64_t i) {
      const Vector<A> losses = if_counted(i, load(factors_ + i) * load(odds_ + i));
      if (ends_.output) block.write(ends_.output + first + i, 0, losses);
      total += losses;
    });
    return horizontal_sum(total);
  }

  A write_gradients(int64_t first, int count) {
    for_each_vector<A>(count, [&](auto block, int64_t i) {
      const Vector<A> upstream =
          ends_.upstream ? block.read(ends_.upstream + first + i, 0) : broadcast(ends_.factor);
      const Vector<A> slope = upstream * load(factors_ + i) * load(odds_ + i),
                      share = slope / load(sums_ + i);
      store(odds_ + i, slope);
      for (A *at = &by_class_[i], *end = at + size_; at < end; at += kRows)
        store(at, if_counted(i, load(at) * share));
    });
    for (int i = 0; i < count; ++i) {
      if (labels_[i] >= 0) by_class_[labels_[i] * int64_t(kRows) + i] = -odds_[i];
    }
    const int64_t classes = problem_.classes;
    copy_transposed(by_class_.data(), kRows, ends_.output + first * classes, classes, classes,
                    count);
    return 0;
  }

  const Problem<T>& problem_;
  const Ends<T>& ends_;
  const int64_t size_;
  const Buffer<A> by_class_;
  alignas(kCacheLine) A odds_[kRows] = {}, sums_[kRows] = {}, factors_[kRows] = {},
                        counted_[kRows] = {};
  int labels_[kRows];
};

// For rows so long that a few of them, transposed, would leave the cache. Vectors run along a row.
template <typename T, bool Backward>
class LongSoftmax {
 public:
  using A = Working<T>;
  LongSoftmax(const Problem<T>& problem, const Ends<T>& ends)
      : problem_(problem),
        ends_(ends),
        size_(ceil_div(problem.classes, kLanes<A>) * kLanes<A>),
        others_(size_) {}

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    for (int64_t row = first_row; row < last_row; ++row) total += evaluate(row);
    return total;
  }

 private:
  A evaluate(int64_t number) {
    const int classes = problem_.classes;
    const auto row = problem_.row(number, false);
    convert(problem_.logits + number * classes, others_.data(), classes);
    std::fill(&others_[classes], &others_[size_], -INFINITY);
    const A logit = row.label >= 0 ? std::exchange(others_[row.label], -INFINITY) : 0;
    const Vector<A> largest = broadcast(largest_other());
    Vector<A> sum = broadcast(exponentiate(largest));
    const Term<Math, Vector<A>> term(odds_against<Math>(broadcast(logit), largest, sum),
                                     problem_.gamma);
    const bool counted = problem_.labels[number] >= 0;
    const A result =
        counted ? row.weight * problem_.alpha * (Backward ? term.slope : term.loss)[0] : 0;
    if (!Backward) {
      if (ends_.output) convert(&result, ends_.output + number, 1);
      return result;
    }
    const A slope = result * (ends_.upstream ? load(ends_.upstream + number, 1)[0] : ends_.factor);
    T* gradient = ends_.output + number * classes;
    const Vector<A> share = slope / sum;
    for_each_vector<A>(classes, [&](auto block, int64_t i) {
      block.write(gradient + i, 0, counted ? load(&others_[i]) * share : Vector<A>{});
    });
    if (row.label >= 0) store(gradient + row.label, broadcast(-slope), 1);
    return 0;
  }

  A largest_other() const {
    Vector<A> lanes = broadcast(A(kFloor));
    for (const A* at = others_.data(); at < &others_[size_]; at += kLanes<A>) {
      lanes = load(at) > lanes ? load(at) : lanes;
    }
    A largest = lanes[0];
    for (int lane = 1; lane < kLanes<A>; ++lane) largest = std::max(largest, lanes[lane]);
    return largest;
  }

  // Leaves the exponentials in place of the logits, and returns their sum.
  A exponentiate(Vector<A> largest) {
    double sum = 0;
    for (A *at = others_.data(), *end = at + size_; at < end;) {
      Vector<A> part{};
      for (int i = 0; i < 64 && at < end; ++i, at += kLanes<A>) {
        store(at, Math::exp(load(at) - largest));
        part += load(at);
      }
      sum += horizontal_sum(part);
    }
    return sum;
  }

  const Problem<T>& problem_;
  const Ends<T>& ends_;
  const int64_t size_;
  const Buffer<A> others_;
};

// Enough logits to make a task's start and its sum negligible.
constexpr int64_t kSmallestTask = 1 << 14;
constexpr int kLongRow = 512;

// Returns the number of tasks, each of which leaves a sum if there is room for `most`.
template <typename Kernel, typename T>
int64_t run_tasks(const Context& context, const Problem<T>& problem, const Ends<T>& ends,
                  double* sums, int64_t most) {
  const int64_t fewest_rows = ceil_div(kSmallestTask, std::max(problem.classes, 1));
  const int64_t unit = problem.classes < kLongRow ? 16 : 1;
  const int64_t rows = ceil_div(std::max(fewest_rows, ceil_div(problem.rows, most)), unit) * unit;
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

template <template <typename, bool> class Kernel, template <typename, bool> class ForLongRows>
void forward(const Context& context, const Tensor& input, const Tensor& target,
             const Tensor& weight, const Tensor& sums, const Tensor& output,
             const LossOptions& options) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    const Ends<T> ends{nullptr, 0, sums ? nullptr : output.data<T>()};
    double* parts = sums.data<double>();
    const auto run = problem.classes < kLongRow ? run_tasks<Kernel<T, false>, T>
                                                : run_tasks<ForLongRows<T, false>, T>;
    const int64_t tasks = run(context, problem, ends, parts, sums ? sums.numel() : INT32_MAX);
    if (!sums) return;
    const Working<T> total = std::accumulate(parts, parts + tasks, 0.0) * problem.scale;
    convert(&total, output.data<T>(), 1);
  });
}

template <template <typename, bool> class Kernel, template <typename, bool> class ForLongRows>
void backward(const Context& context, const Tensor& input, const Tensor& target,
              const Tensor& weight, const Tensor& grad, const Tensor& grad_input,
              const LossOptions& options) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    Ends<T> ends{grad.data<T>(), 0, grad_input.data<T>()};
    if (grad.dims == 0)
      ends.factor = load(std::exchange(ends.upstream, nullptr), 1)[0] * problem.scale;
    const auto run = problem.classes < kLongRow ? run_tasks<Kernel<T, true>, T>
                                                : run_tasks<ForLongRows<T, true>, T>;
    run(context, problem, ends, nullptr, INT32_MAX);
  });
}

CVOPS_KERNEL(sigmoid_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 2> output, LossOptions options) {
  forward<Sigmoid, Sigmoid>(context, input, target, weight, sums, output, options);
}

CVOPS_KERNEL(sigmoid_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 2> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Sigmoid, Sigmoid>(context, input, target, weight, grad, grad_input, options);
}

CVOPS_KERNEL(softmax_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 1> output, LossOptions options) {
  forward<Softmax, LongSoftmax>(context, input, target, weight, sums, output, options);
}

CVOPS_KERNEL(softmax_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 1> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Softmax, LongSoftmax>(context, input, target, weight, grad, grad_input, options);
}

}  // namespace
}  // namespace cvops::cpu

// The sigmoid and softmax focal losses on the CPU. One pass computes the losses and their sum.
//
// The rows are cut into tasks whose bounds do not depend on the number of threads. Each task writes
// a partial sum, and those are added in order, so the total does not depend on it either. The three
// classes below differ in what their SIMD lanes run along.

// Without traps, GCC inverts `x < 0 ? 0 : x` into a comparison that takes NEON seven instructions.
#if defined(__aarch64__) && __GNUC__ >= 12
#pragma GCC optimize("trapping-math")
#endif

#include "common/losses/focal_loss.h"

#include <numeric>

#include "cpu/core/math.h"
#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu {
namespace {

using namespace focal;

// The buffers of one pass. `output` gets the losses in the forward pass, where it is null for a
// reduced loss, and the logits' gradient in the backward pass.
template <typename T>
struct PassBuffers {
  const T* grad_output;    // This has a gradient for each loss, or is null.
  Working<T> scalar_grad;  // If it is null, all losses have this gradient.
  T* output;
};

constexpr int kLogitsPerChunk = 1024;

// Replaces each z by its loss or derivative. A single loop would be one long dependency chain, of
// which the processor cannot overlap enough iterations, so there are three.
template <bool Backward, typename A>
CVOPS_NOINLINE void apply_term(A* z, int count, A gamma) {
  using V = Vector<A>;
  V decays[kLogitsPerChunk / kLanes<A>], logarithms[kLogitsPerChunk / kLanes<A>];
  const int vectors = ceil_div(count, kLanes<A>);
  for (int i = 0; i < vectors; ++i) decays[i] = Logistic<Math, V>::decay(load(z + i * kLanes<A>));
  for (int i = 0; i < vectors; ++i) logarithms[i] = Math::log1p(decays[i]);
  for (int i = 0; i < vectors; ++i) {
    const FocalTerm<Math, V> term(load(z + i * kLanes<A>), gamma, decays[i], logarithms[i]);
    store(z + i * kLanes<A>, Backward ? term.derivative : term.loss);
  }
}

// The sigmoid loss. It treats the logits as one flat array, so that vectors are full for any C.
template <typename T, bool Backward>
class Sigmoid {
 public:
  using A = Working<T>;
  Sigmoid(const Problem<T>& problem, const PassBuffers<T>& buffers)
      : problem_(problem), buffers_(buffers) {}

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    const int64_t end = last_row * problem_.classes;
    for (int64_t first = first_row * problem_.classes; first < end; first += kLogitsPerChunk) {
      const int count = std::min<int64_t>(kLogitsPerChunk, end - first);
      read_labels(first, count);
      total += evaluate(first, count);
    }
    return total;
  }

 private:
  // Fills signs_ (z = sign * logit) and factors_ (alpha times the row's weight) for one chunk.
  void read_labels(int64_t first, int count) {
    const int classes = problem_.classes;
    std::fill_n(signs_, kLogitsPerChunk, A(1));
    int64_t row_index = first / classes;
    for (int start = -(first % classes); start < count; start += classes) {
      const auto row = problem_.row(row_index++, true);
      const Vector<A> negative = broadcast(row.weight * problem_.one_minus_alpha);
      for (int i = std::max(start, 0); i < std::min(start + classes, count); i += kLanes<A>) {
        store(factors_ + i, negative);
      }
      if (const int i = start + row.label; row.label >= 0 && i >= 0 && i < count) {
        factors_[i] = row.weight * problem_.alpha, signs_[i] = -1;
      }
    }
  }

  CVOPS_NOINLINE A evaluate(int64_t first, int count) {
    const PassBuffers<T> buffers = buffers_;
    convert(problem_.logits + first, results_, count);
    for (int i = 0; i < count; i += kLanes<A>)
      store(results_ + i, load(results_ + i) * load(signs_ + i));
    apply_term<Backward>(results_, count, problem_.gamma);
    Vector<A> sum{};
    for_each_vector<A>(count, [&](auto block, int64_t i) CVOPS_INLINE_LAMBDA {
      Vector<A> result = load(factors_ + i) * load(results_ + i);
      if (Backward) {
        result *=
            load(signs_ + i) * (buffers.grad_output ? block.read(buffers.grad_output + first + i, 0)
                                                    : broadcast(buffers.scalar_grad));
      } else {
        sum += block.partial_lanes ? first_lanes(result, block.partial_lanes) : result;
      }
      if (buffers.output) block.write(buffers.output + first + i, 0, result);
    });
    return horizontal_sum(sum);
  }

  const Problem<T>& problem_;
  const PassBuffers<T>& buffers_;
  alignas(kCacheLine) A signs_[kLogitsPerChunk], results_[kLogitsPerChunk] = {},
                                                 factors_[kLogitsPerChunk + kLanes<A>] = {};
};

// The softmax loss for short rows. It transposes kRows rows at a time, so that each row has a SIMD
// lane of its own and the softmax needs no horizontal reduction.
template <typename T, bool Backward>
class Softmax {
 public:
  using A = Working<T>;
  Softmax(const Problem<T>& problem, const PassBuffers<T>& buffers)
      : problem_(problem),
        buffers_(buffers),
        size_(int64_t(problem.classes) * kRows),
        transposed_(size_) {
    std::fill_n(transposed_.data(), size_, A(0));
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
        find_log_odds(i);
      }
      apply_term<Backward>(log_odds_, count, problem_.gamma);
      total += Backward ? write_gradients(first, count) : write_losses(first, count);
    }
    return total;
  }

 private:
  // A class then takes an odd number of cache lines in float32, so that the classes spread over the
  // cache's sets.
  static constexpr int kRows = 80;

  // Transposes the rows, moves each label's logit to log_odds_, and leaves -inf in its place.
  void read(int64_t first, int count) {
    const int64_t classes = problem_.classes;
    copy_transposed(problem_.logits + first * classes, classes, transposed_.data(), kRows, count,
                    classes);
    for (int i = 0; i < count; ++i) {
      const auto row = problem_.row(first + i, false);
      labels_[i] = row.label, factors_[i] = row.weight * problem_.alpha;
      has_label_[i] = problem_.labels[first + i] >= 0;
      log_odds_[i] = row.label >= 0
                         ? std::exchange(transposed_[row.label * int64_t(kRows) + i], -INFINITY)
                         : 0;
    }
    std::fill(has_label_ + count, has_label_ + kRows, A(0));
  }

  // Computes z for one vector of rows. In the backward pass, it also replaces the other classes'
  // logits by their exponentials.
  CVOPS_INLINE void find_log_odds(int i) {
    A *const others = &transposed_[i], *const end = others + size_;
    Vector<A> max_logit = broadcast(A(kLowestLogit)), sum{};
    for (A* at = others; at < end; at += kRows)
      max_logit = load(at) > max_logit ? load(at) : max_logit;
    // Summing in blocks of 64 limits the rounding error over thousands of classes.
    for (A* at = others; at < end;) {
      Vector<A> part{};
      for (int c = 0; c < 64 && at < end; ++c, at += kRows) {
        const Vector<A> exponential = Math::exp(load(at) - max_logit);
        if (Backward) store(at, exponential);
        part += exponential;
      }
      sum += part;
    }
    store(log_odds_ + i, log_odds_against<Math>(load(log_odds_ + i), max_logit, sum));
    store(sums_ + i, sum);
  }

  CVOPS_INLINE Vector<A> if_labelled(int i, Vector<A> values) const {
    return load(has_label_ + i) > 0 ? values : Vector<A>{};
  }

  A write_losses(int64_t first, int count) {
    Vector<A> total{};
    for_each_vector<A>(count, [&](auto block, int64_t i) {
      const Vector<A> losses = if_labelled(i, load(factors_ + i) * load(log_odds_ + i));
      if (buffers_.output) block.write(buffers_.output + first + i, 0, losses);
      total += losses;
    });
    return horizontal_sum(total);
  }

  A write_gradients(int64_t first, int count) {
    for_each_vector<A>(count, [&](auto block, int64_t i) {
      const Vector<A> grad_output = buffers_.grad_output
                                        ? block.read(buffers_.grad_output + first + i, 0)
                                        : broadcast(buffers_.scalar_grad);
      const Vector<A> derivative = grad_output * load(factors_ + i) * load(log_odds_ + i),
                      derivative_over_sum = derivative / load(sums_ + i);
      store(log_odds_ + i, derivative);
      for (A *at = &transposed_[i], *end = at + size_; at < end; at += kRows)
        store(at, if_labelled(i, load(at) * derivative_over_sum));
    });
    for (int i = 0; i < count; ++i) {
      if (labels_[i] >= 0) transposed_[labels_[i] * int64_t(kRows) + i] = -log_odds_[i];
    }
    const int64_t classes = problem_.classes;
    copy_transposed(transposed_.data(), kRows, buffers_.output + first * classes, classes, classes,
                    count);
    return 0;
  }

  const Problem<T>& problem_;
  const PassBuffers<T>& buffers_;
  const int64_t size_;
  const Buffer<A> transposed_;
  alignas(kCacheLine) A log_odds_[kRows] = {}, sums_[kRows] = {}, factors_[kRows] = {},
                        has_label_[kRows] = {};
  int labels_[kRows];
};

// The softmax loss for rows so long that kRows of them, transposed, would not stay in cache. It
// takes one row at a time, with SIMD lanes along the classes.
template <typename T, bool Backward>
class LongSoftmax {
 public:
  using A = Working<T>;
  LongSoftmax(const Problem<T>& problem, const PassBuffers<T>& buffers)
      : problem_(problem),
        buffers_(buffers),
        size_(ceil_div(problem.classes, kLanes<A>) * kLanes<A>),
        others_(size_) {}

  double run(int64_t first_row, int64_t last_row) {
    double total = 0;
    for (int64_t row = first_row; row < last_row; ++row) total += evaluate(row);
    return total;
  }

 private:
  A evaluate(int64_t row_index) {
    const int classes = problem_.classes;
    const auto row = problem_.row(row_index, false);
    convert(problem_.logits + row_index * classes, others_.data(), classes);
    std::fill(&others_[classes], &others_[size_], -INFINITY);
    const A logit = row.label >= 0 ? std::exchange(others_[row.label], -INFINITY) : 0;
    const Vector<A> max_logit = broadcast(max_other_logit());
    Vector<A> sum = broadcast(exponentiate(max_logit));
    const FocalTerm<Math, Vector<A>> term(log_odds_against<Math>(broadcast(logit), max_logit, sum),
                                          problem_.gamma);
    const bool has_label = problem_.labels[row_index] >= 0;
    const A result =
        has_label ? row.weight * problem_.alpha * (Backward ? term.derivative : term.loss)[0] : 0;
    if (!Backward) {
      if (buffers_.output) convert(&result, buffers_.output + row_index, 1);
      return result;
    }
    const A derivative =
        result * (buffers_.grad_output ? load(buffers_.grad_output + row_index, 1)[0]
                                       : buffers_.scalar_grad);
    T* gradient = buffers_.output + row_index * classes;
    const Vector<A> derivative_over_sum = derivative / sum;
    for_each_vector<A>(classes, [&](auto block, int64_t i) {
      block.write(gradient + i, 0,
                  has_label ? load(&others_[i]) * derivative_over_sum : Vector<A>{});
    });
    if (row.label >= 0) store(gradient + row.label, broadcast(-derivative), 1);
    return 0;
  }

  A max_other_logit() const {
    Vector<A> lanes = broadcast(A(kLowestLogit));
    for (const A* at = others_.data(); at < &others_[size_]; at += kLanes<A>) {
      lanes = load(at) > lanes ? load(at) : lanes;
    }
    A max_logit = lanes[0];
    for (int lane = 1; lane < kLanes<A>; ++lane) max_logit = std::max(max_logit, lanes[lane]);
    return max_logit;
  }

  // Replaces each logit by exp(logit - max_logit), and returns the sum of those.
  A exponentiate(Vector<A> max_logit) {
    double sum = 0;
    for (A *at = others_.data(), *end = at + size_; at < end;) {
      Vector<A> part{};
      for (int i = 0; i < 64 && at < end; ++i, at += kLanes<A>) {
        store(at, Math::exp(load(at) - max_logit));
        part += load(at);
      }
      sum += horizontal_sum(part);
    }
    return sum;
  }

  const Problem<T>& problem_;
  const PassBuffers<T>& buffers_;
  const int64_t size_;
  const Buffer<A> others_;
};

// A task has enough logits to make the cost of starting it, and of its partial sum, negligible.
constexpr int64_t kMinLogitsPerTask = 1 << 14;
// From this many classes, the softmax loss uses LongSoftmax.
constexpr int kLongRow = 512;

// Runs at most `max_tasks` tasks and returns their number. If `sums` is not null, each task writes
// its partial sum there.
template <typename Kernel, typename T>
int64_t run_tasks(const Context& context, const Problem<T>& problem, const PassBuffers<T>& buffers,
                  double* sums, int64_t max_tasks) {
  const int64_t min_rows = ceil_div(kMinLogitsPerTask, std::max(problem.classes, 1));
  const int64_t unit = problem.classes < kLongRow ? 16 : 1;
  const int64_t rows = ceil_div(std::max(min_rows, ceil_div(problem.rows, max_tasks)), unit) * unit;
  const int64_t tasks = ceil_div(problem.rows, rows);
  parallel_region(context, 1, tasks, problem.rows * problem.classes * 16, [&](WorkQueue& queue) {
    Kernel kernel(problem, buffers);
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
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
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    const PassBuffers<T> buffers{nullptr, 0, sums ? nullptr : output.data<T>()};
    double* parts = sums.data<double>();
    const auto run = problem.classes < kLongRow ? run_tasks<Kernel<T, false>, T>
                                                : run_tasks<ForLongRows<T, false>, T>;
    const int64_t tasks = run(context, problem, buffers, parts, sums ? sums.numel() : INT32_MAX);
    if (!sums) return;
    const Working<T> total = std::accumulate(parts, parts + tasks, 0.0) * problem.scale;
    convert(&total, output.data<T>(), 1);
  });
}

template <template <typename, bool> class Kernel, template <typename, bool> class ForLongRows>
void backward(const Context& context, const Tensor& input, const Tensor& target,
              const Tensor& weight, const Tensor& grad, const Tensor& grad_input,
              const LossOptions& options) {
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    PassBuffers<T> buffers{grad.data<T>(), 0, grad_input.data<T>()};
    if (grad.dims == 0)
      buffers.scalar_grad = load(std::exchange(buffers.grad_output, nullptr), 1)[0] * problem.scale;
    const auto run = problem.classes < kLongRow ? run_tasks<Kernel<T, true>, T>
                                                : run_tasks<ForLongRows<T, true>, T>;
    run(context, problem, buffers, nullptr, INT32_MAX);
  });
}

// input is (N, C), target (N,) and weight (C,), all contiguous. With `sums`, which is scratch for
// the partial sums, output is a scalar. Without it, output is (N, C).
CVOPS_KERNEL(sigmoid_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 2> output, LossOptions options) {
  forward<Sigmoid, Sigmoid>(context, input, target, weight, sums, output, options);
}

// grad is a scalar or (N, C), and grad_input is (N, C). All tensors are contiguous.
CVOPS_KERNEL(sigmoid_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 2> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Sigmoid, Sigmoid>(context, input, target, weight, grad, grad_input, options);
}

// The tensors are as for the sigmoid loss, except that an unreduced output is (N,).
CVOPS_KERNEL(softmax_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 1> output, LossOptions options) {
  forward<Softmax, LongSoftmax>(context, input, target, weight, sums, output, options);
}

// grad is a scalar or (N,), and grad_input is (N, C). All tensors are contiguous.
CVOPS_KERNEL(softmax_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 1> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Softmax, LongSoftmax>(context, input, target, weight, grad, grad_input, options);
}

}  // namespace
}  // namespace cvops::cpu

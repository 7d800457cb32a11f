// Gathers rows (N, C) by index, and reduces them by group (a scatter-reduce), on the CPU.
//
// In a reduction, a thread owns a range of groups and scans every row's group for its own. So there
// are no atomics, and each sum runs in the order of the rows. SIMD lanes run along the channels.
#include <cmath>

#include "common/core/arithmetic.h"
#include "common/core/indices.h"
#include "common/points/reduction.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// Copies to `output` (M, C) the rows of `features` (N, C) that `indices` (M) name, or zeros for an
// index out of range. All are contiguous. The threads divide the output's rows.
CVOPS_KERNEL(gather_rows, const Context& context, Arg<kAnyDtype, 2> features,
             Arg<kIndex, 1> indices, Arg<kSame, 2> output) {
  const int64_t count = features.sizes[0], bytes = features.sizes[1] * size_of(features.dtype);
  if (bytes == 0) return;
  // Short rows are cleared many at a time, since most of a voxel's slots are empty.
  constexpr int64_t kBytesPerMemset = 8192;
  const int64_t rows_per_memset = bytes < 256 ? kBytesPerMemset / bytes : 1;
  parallel_region(context, 1, output.sizes[0], output.numel(), [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      const Indices rows(indices);
      const char* source = features.data<char>();
      char* target = output.data<char>();
      for (; first < last; first += rows_per_memset) {
        const int64_t end = std::min(first + rows_per_memset, last);
        if (rows_per_memset > 1 || uint64_t(rows[first]) >= uint64_t(count))
          std::memset(target + first * bytes, 0, (end - first) * bytes);
        for (int64_t i = first; i < end; ++i) {
          if (uint64_t(rows[i]) < uint64_t(count))
            std::memcpy(target + i * bytes, source + rows[i] * bytes, bytes);
        }
      }
    });
  });
}

// For each row whose group is in [first, last) and each vector of its channels, calls body(part,
// offset in the features, offset in the groups' rows). `part` is for_each_vector's accessor.
template <typename T, typename Body>
void for_each_member(const Tensor& features, Indices groups, int64_t first, int64_t last,
                     Body body) {
  const int64_t channels = features.sizes[1];
  for (int64_t row = 0; row < features.sizes[0]; ++row) {
    const int64_t group = groups[row];
    if (group < first || group >= last) continue;
    for_each_vector<T>(channels, [&](auto part, int64_t c) {
      body(part, row * channels + c, group * channels + c);
    });
  }
}

// Divides the groups among the threads, and calls body(a value of the features' type, first group,
// end group).
template <typename Body>
void for_each_group_range(const Context& context, const Tensor& features, const Tensor& reduced,
                          Body body) {
  dispatch_float_type(features.dtype, [&](auto stored) {
    parallel_region(context, 1, reduced.sizes[0], features.numel() + reduced.numel(),
                    [&](WorkQueue& queue) {
      queue.for_each_range(
          [&](int64_t, int64_t first, int64_t last) { body(stored, first, last); });
    });
  });
}

void reduce(const Context& context, const Tensor& features, const Tensor& groups,
            const Tensor& counts, const Tensor& reduced, Reduction kind) {
  const bool is_max = kind >= Reduction::max;
  const int64_t channels = features.sizes[1];
  for_each_group_range(context, features, reduced, [&](auto stored, int64_t first, int64_t last) {
    using T = decltype(stored);
    using A = Working<T>;
    A* results = reduced.data<A>();
    std::fill(results + first * channels, results + last * channels, is_max ? -INFINITY : 0);
    for_each_member<T>(features, Indices(groups), first, last,
                       [&](auto part, int64_t from, int64_t to) {
      const Vector<T> values = part.read(features.data<T>() + from, 0),
                      current = part.read(results + to, 0);
      part.write(results + to, 0, is_max ? max_or_nan(values, current) : values + current);
    });
    if (kind == Reduction::max_or_zero) {
      for (A* value = results + first * channels; value < results + last * channels; ++value)
        *value = *value == -INFINITY ? 0 : *value;
    }
    for (int64_t group = first; counts && group < last; ++group) {
      const A count = Indices(counts)[group];
      for (int64_t c = 0; count > 1 && c < channels; ++c) results[group * channels + c] /= count;
    }
  });
}

// Computes sums or means of float32 rows, accumulating in float64.
void sum_in_float64(const Context& context, const Tensor& features, Indices groups, Indices counts,
                    const Tensor& reduced) {
  const int64_t channels = features.sizes[1];
  Tensor sum_storage = Tensor::dense(Dtype::float64, {reduced.numel()});
  context.allocate({&sum_storage});
  for_each_group_range(context, features, reduced, [&](auto, int64_t first, int64_t last) {
    double* __restrict sums = sum_storage.data<double>();
    std::fill(sums + first * channels, sums + last * channels, 0);
    for (int64_t row = 0; row < features.sizes[0]; ++row) {
      const int64_t group = groups[row];
      if (group < first || group >= last) continue;
      const float* values = features.data<float>() + row * channels;
      for (int64_t c = 0; c < channels; ++c) sums[group * channels + c] += values[c];
    }
    for (int64_t group = first; group < last; ++group) {
      const double scale = counts && counts[group] > 1 ? 1.0 / counts[group] : 1;
      for (int64_t i = group * channels; i < (group + 1) * channels; ++i)
        reduced.data<float>()[i] = sums[i] * scale;
    }
  });
}

// Reduces `features` (N, C) by `groups` (N) into `reduced` (V, C), which has the working dtype.
// With `counts` (V), sums become means. All are contiguous.
CVOPS_KERNEL(reduce_rows, const Context& context, Arg<kFloat, 2> features, Arg<kIndex, 1> groups,
             OptionalArg<kIndex, 1> counts, Arg<kWorking, 2> reduced, ReductionOptions options) {
  const Reduction kind = options.kind;
  if (kind < Reduction::max && options.wide && features.dtype == Dtype::float32)
    return sum_in_float64(context, features, Indices(groups), Indices(counts), reduced);
  reduce(context, features, groups, counts, reduced, kind);
}

// The backward pass of a maximum, from `grad` (V, C) to `grad_features` (N, C). It recomputes the
// maxima. The first row that equals one takes its gradient, and leaves zero in `unclaimed` for
// later rows. All are contiguous.
CVOPS_KERNEL(route_to_maxima, const Context& context, Arg<kFloat, 2> features,
             Arg<kIndex, 1> groups, Arg<kSame, 2> grad, Arg<kSame, 2> grad_features,
             Reduction kind) {
  Tensor maxima = Tensor::dense(working_dtype(grad.dtype), {grad.sizes[0], grad.sizes[1]});
  Tensor unclaimed = Tensor::dense(grad.dtype, {grad.numel()});
  context.allocate({&maxima, &unclaimed});
  reduce(context, features, groups, {}, maxima, Reduction::max);
  std::fill_n(grad_features.data<char>(), grad_features.bytes(), 0);
  const bool can_infinity_win = kind == Reduction::max;
  for_each_group_range(context, features, maxima, [&](auto stored, int64_t first, int64_t last) {
    using T = decltype(stored);
    using A = Working<T>;
    const int64_t channels = grad.sizes[1];
    const A excluded_value = can_infinity_win ? NAN : -INFINITY;
    std::copy(grad.data<T>() + first * channels, grad.data<T>() + last * channels,
              unclaimed.data<T>() + first * channels);
    for_each_member<T>(features, Indices(groups), first, last,
                       [&](auto part, int64_t row, int64_t group) {
      const Vector<T> values = part.read(features.data<T>() + row, 0),
                      unclaimed_grad = part.read(unclaimed.data<T>() + group, 0);
      const Vector<T> maximum = part.read(maxima.data<A>() + group, 0);
      // `loses` is zero where the row wins. It is built from selects, because GCC makes slow code
      // of combined vector conditions.
      Vector<T> loses = values == maximum ? Vector<T>{} : broadcast(A(1));
      loses = values == excluded_value ? broadcast(A(1)) : values != values ? Vector<T>{} : loses;
      part.write(grad_features.data<T>() + row, 0, loses == 0 ? unclaimed_grad : Vector<T>{});
      part.write(unclaimed.data<T>() + group, 0, loses == 0 ? Vector<T>{} : unclaimed_grad);
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

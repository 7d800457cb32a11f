// Gathering and reducing rows (N, C). A thread owns a range of groups and reads every row's group,
// so there are no atomics, and sums run in the order of the rows.
#include <cmath>

#include "common/core/indices.h"
#include "common/points/reduction.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

void gather_rows(const Context& context, const Tensor& features, const Tensor& indices,
                 const Tensor& output) {
  const int64_t count = features.sizes[0], bytes = features.sizes[1] * size_of(features.dtype);
  if (bytes == 0) return;
  // Short rows are cleared many at a time, since most of a voxel's slots are empty.
  constexpr int64_t kCleared = 8192;
  const int64_t run = bytes < 256 ? kCleared / bytes : 1;
  in_parallel(context, 1, output.sizes[0], output.numel(), [&](WorkQueue& queue) {
    queue.take([&](int64_t, int64_t first, int64_t last) {
      const Indices rows(indices);
      const char* source = features.data<char>();
      char* target = output.data<char>();
      for (; first < last; first += run) {
        const int64_t end = std::min(first + run, last);
        if (run > 1 || uint64_t(rows[first]) >= uint64_t(count))
          std::memset(target + first * bytes, 0, (end - first) * bytes);
        for (int64_t i = first; i < end; ++i) {
          if (uint64_t(rows[i]) < uint64_t(count))
            std::memcpy(target + i * bytes, source + rows[i] * bytes, bytes);
        }
      }
    });
  });
}
CVOPS_KERNEL(gather_rows);

// Calls body(a vector's part, its place among the features, its place among the groups' rows).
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

// Calls body(T, first group, last group).
template <typename Body>
void for_each_range(const Context& context, const Tensor& features, const Tensor& reduced,
                    Body body) {
  with_float_type(features.dtype, [&](auto stored) {
    in_parallel(context, 1, reduced.sizes[0], features.numel() + reduced.numel(),
                [&](WorkQueue& queue) {
      queue.take([&](int64_t, int64_t first, int64_t last) { body(stored, first, last); });
    });
  });
}

// `nothing` is what max_or_zero gives where no row wins.
void reduce(const Context& context, const Tensor& features, const Tensor& groups,
            const Tensor& counts, const Tensor& reduced, Reduction kind, float nothing) {
  const bool is_max = kind >= Reduction::max;
  const int64_t channels = features.sizes[1];
  for_each_range(context, features, reduced, [&](auto stored, int64_t first, int64_t last) {
    using T = decltype(stored);
    using A = Working<T>;
    A* results = reduced.data<A>();
    std::fill(results + first * channels, results + last * channels, is_max ? -INFINITY : 0);
    for_each_member<T>(features, Indices(groups), first, last,
                       [&](auto part, int64_t from, int64_t to) {
      const Vector<T> values = part.read(features.data<T>() + from, 0),
                      held = part.read(results + to, 0);
      part.write(results + to, 0, is_max ? lanewise_max(values, held) : values + held);
    });
    if (kind == Reduction::max_or_zero) {
      for (A* each = results + first * channels; each < results + last * channels; ++each)
        *each = *each == -INFINITY ? nothing : *each;
    }
    for (int64_t group = first; counts && group < last; ++group) {
      const A count = Indices(counts)[group];
      for (int64_t c = 0; count > 1 && c < channels; ++c) results[group * channels + c] /= count;
    }
  });
}

// `reduced` has the working dtype. With counts, sums become means.
void reduce_rows(const Context& context, const Tensor& features, const Tensor& groups,
                 const Tensor& counts, const Tensor& reduced, const Options& options) {
  reduce(context, features, groups, counts, reduced, reduction_in(options), 0);
}
CVOPS_KERNEL(reduce_rows);

// A maximum becomes NaN once a row has claimed it.
void route_to_maxima(const Context& context, const Tensor& features, const Tensor& groups,
                     const Tensor& grad, const Tensor& grad_features, const Options& options) {
  Tensor maxima = Tensor::dense(working_dtype(grad.dtype), {grad.sizes[0], grad.sizes[1]});
  context.allocate({&maxima});
  reduce(context, features, groups, {}, maxima, reduction_in(options), NAN);
  std::fill_n(grad_features.data<char>(), grad_features.bytes(), 0);
  for_each_range(context, features, maxima, [&](auto stored, int64_t first, int64_t last) {
    using T = decltype(stored);
    using A = Working<T>;
    for_each_member<T>(features, Indices(groups), first, last,
                       [&](auto part, int64_t row, int64_t group) {
      const Vector<T> held = part.read(maxima.data<A>() + group, 0);
      const auto wins = part.read(features.data<T>() + row, 0) == held;
      part.write(grad_features.data<T>() + row, 0,
                 wins ? part.read(grad.data<T>() + group, 0) : Vector<T>{});
      part.write(maxima.data<A>() + group, 0, wins ? broadcast(A(NAN)) : held);
    });
  });
}
CVOPS_KERNEL(route_to_maxima);

}  // namespace
}  // namespace cvops::cpu

// Gathers rows (N, C) by index, and reduces them by group (a scatter-reduce), on CUDA. Adjacent
// threads take adjacent channels, so their accesses coalesce. Reductions use atomics, except for
// the sums that need a fixed order (deterministic_sum.cuh).
#include "common/core/arithmetic.h"
#include "common/core/indices.h"
#include "common/points/reduction.h"
#include "cuda/core/copy.h"
#include "cuda/points/deterministic_sum.cuh"

namespace cvops::cuda {
namespace {

// Gathers in units of Word and returns true, or returns false if the rows are not aligned to it.
template <typename Word>
bool copy_as(const Context& context, const Tensor& features, Indices rows, const Tensor& output) {
  const int64_t count = features.sizes[0], bytes = features.sizes[1] * size_of(features.dtype);
  if ((bytes | uintptr_t(features.address) | uintptr_t(output.address)) % sizeof(Word))
    return false;
  const int64_t width = bytes / sizeof(Word);
  for_each<sizeof(Word) < 16 ? 8 : 4>(
      context, output.sizes[0], width,
      [=, source = features.data<const Word>(), target = output.data<Word>()] __device__(
          int64_t i, int64_t word) {
    const int64_t row = rows[i];
    target[i * width + word] =
        uint64_t(row) < uint64_t(count) ? __ldg(source + row * width + word) : Word{};
  });
  return true;
}

// Copies to `output` (M, C) the rows of `features` (N, C) that `indices` (M) name, or zeros for an
// index out of range. All are contiguous. It uses the widest word that their alignment allows.
CVOPS_KERNEL(gather_rows, const Context& context, Arg<kAnyDtype, 2> features,
             Arg<kIndex, 1> indices, Arg<kSame, 2> output) {
  const Indices rows(indices);
  copy_as<uint4>(context, features, rows, output) ||
      copy_as<unsigned>(context, features, rows, output) ||
      copy_as<uint16_t>(context, features, rows, output) ||
      copy_as<uint8_t>(context, features, rows, output);
}

// The rows to reduce, with each one's group.
template <typename T>
struct GroupedRows {
  using A = Working<T>;
  const T* features;
  Indices groups;
  int64_t rows, channels, group_count;

  GroupedRows(const Tensor& features, const Tensor& groups, const Tensor& reduced)
      : features(features.data<T>()),
        groups(groups),
        rows(features.sizes[0]),
        channels(features.sizes[1]),
        group_count(reduced.sizes[0]) {}

  // Returns the row's group, or -1 if that is out of range and the row is dropped.
  __device__ __forceinline__ int64_t group(int64_t row) const {
    return uint64_t(groups[row]) < uint64_t(group_count) ? groups[row] : -1;
  }
  __device__ __forceinline__ A value(int64_t row, int64_t channel) const {
    return A(__ldg(features + row * channels + channel));
  }
};

// Sum and Maximum are the operations of reduce_atomically. `may_change` says whether an atomic
// update could change the target.
template <typename A>
struct Sum {
  using Value = A;
  static constexpr A kIdentity = 0;
  __device__ static A combine(A a, A b) { return a + b; }
  __device__ static bool may_change(const A*, A) { return true; }
  __device__ static void atomic_update(A* target, A value) { atomicAdd(target, value); }
};

// A is a float type, in which NaN counts as the greatest value, or an unsigned 64-bit integer. CUDA
// has no atomic maximum of floats, so theirs is done on their bits.
template <typename A>
struct Maximum {
  using Value = A;
  static constexpr A kIdentity = std::is_integral_v<A> ? 0 : -INFINITY;
  __device__ static A combine(A a, A b) { return max_or_nan(a, b); }
  // An equal value counts as a change, because +0 must replace -0.
  __device__ static bool may_change(const A* target, A value) { return !(value < __ldcg(target)); }

  __device__ static void atomic_update(A* target, A value) {
    using Signed = std::conditional_t<sizeof(A) == 4, int, long long>;
    using Unsigned = std::make_unsigned_t<Signed>;
    Signed bits;
    memcpy(&bits, &value, sizeof(A));
    if constexpr (std::is_integral_v<A>) {
      atomicMax(target, value);
    } else if (bits >= 0 || isnan(value)) {
      atomicMax(reinterpret_cast<Signed*>(target), bits & Signed(~Unsigned(0) >> 1));
    } else {  // Negative floats have the reverse order of their bits.
      atomicMin(reinterpret_cast<Unsigned*>(target), Unsigned(bits));
    }
  }
};

// Reduces term(row, channel) into `results` (groups, channels). A thread takes one channel of eight
// consecutive rows, and combines those of the same group before it issues atomics. A group that
// repeats there may be huge, and atomics on one address serialise where reads do not. So for such a
// group the thread first reads the target, and skips an atomic that would change nothing.
template <typename Op, typename T, typename Term>
void reduce_atomically(const Context& context, GroupedRows<T> grouped, typename Op::Value* results,
                       Term term) {
  constexpr int kRowsPerThread = 8;
  for_each(context, ceil_div(grouped.rows, kRowsPerThread), grouped.channels,
           [=] __device__(int64_t chunk, int64_t channel) {
    int64_t groups[kRowsPerThread];
    typename Op::Value values[kRowsPerThread];
    bool may_repeat = false;
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int64_t row = min(chunk * kRowsPerThread + i, grouped.rows - 1);
      groups[i] = chunk * kRowsPerThread + i == row ? grouped.group(row) : -1;
      values[i] = Op::combine(Op::kIdentity, term(row, channel));
      for (int earlier = 0; earlier < i; ++earlier)
        may_repeat |= unsigned(groups[earlier]) == unsigned(groups[i]);
    }
    const auto target = [&](int i) { return results + groups[i] * grouped.channels + channel; };
#pragma unroll
    for (int i = 0; i < kRowsPerThread && may_repeat; ++i) {
      bool repeats = false;
      for (int later = i + 1; later < kRowsPerThread; ++later) {
        if (groups[later] == groups[i])
          values[i] = Op::combine(values[i], values[later]), groups[later] = -1, repeats = true;
      }
      if (repeats && groups[i] >= 0 && !Op::may_change(target(i), values[i])) groups[i] = -1;
    }
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (groups[i] >= 0) Op::atomic_update(target(i), values[i]);
    }
  });
}

template <typename Op, typename T>
void reduce_atomically(const Context& context, GroupedRows<T> grouped,
                       typename Op::Value* results) {
  reduce_atomically<Op>(context, grouped, results, [=] __device__(int64_t row, int64_t channel) {
    return grouped.value(row, channel);
  });
}

// Computes max_or_zero. Most groups may be empty, so after zeroing the result it visits only the
// groups that have rows: to set them to -infinity, to reduce, and to convert to the result's dtype.
template <typename T>
void find_maxima_or_zeros(const Context& context, GroupedRows<T> grouped, const Tensor& reduced) {
  using A = Working<T>;
  Tensor wide = Tensor::dense(working_dtype(reduced.dtype), {reduced.numel()},
                              sizeof(T) == sizeof(A) ? reduced.address : nullptr);
  context.allocate({&wide});
  A* maxima = wide.data<A>();
  fill_with_zeros(context, reduced);
  for_each(context, grouped.rows, grouped.channels, [=] __device__(int64_t row, int64_t channel) {
    const int64_t offset = grouped.group(row) * grouped.channels + channel;
    if (offset >= 0) maxima[offset] = -INFINITY;
  });
  reduce_atomically<Maximum<A>>(context, grouped, maxima);
  for_each(context, grouped.rows, grouped.channels,
           [=, results = reduced.data<T>()] __device__(int64_t row, int64_t channel) {
    const int64_t offset = grouped.group(row) * grouped.channels + channel;
    if (offset >= 0) results[offset] = T(maxima[offset] == -INFINITY ? 0 : maxima[offset]);
  });
}

// Accumulates in `sums`, which is either the memory of `results` or scratch of a wider dtype. With
// `counts`, the sums are then divided to give means.
template <typename T, typename S>
void sum_or_mean(const Context& context, GroupedRows<T> grouped, Indices counts, const Tensor& sums,
                 Working<T>* results, const ReductionOptions& options) {
  const int64_t channels = grouped.channels;
  S* totals = sums.data<S>();
  fill_with_zeros(context, sums);
  if (needs_fixed_order(options.deterministic, sizeof(T) == 8 ? Dtype::float64 : Dtype::float32,
                        grouped.rows)) {
    deterministic_sum(context, grouped, grouped.rows, totals, grouped.group_count, channels);
  } else if constexpr (sizeof(T) < 8) {
    reduce_atomically<Sum<S>>(context, grouped, totals);
  }
  const bool is_done = !counts && sums.address == results;
  for_each<4>(context, is_done ? 0 : grouped.group_count, channels,
              [=] __device__(int64_t group, int64_t channel) {
    const int64_t offset = group * channels + channel;
    results[offset] =
        counts && counts[group] > 1 ? totals[offset] / S(counts[group]) : totals[offset];
  });
}

template <typename T>
void reduce(const Context& context, GroupedRows<T> grouped, Indices counts, const Tensor& reduced,
            const ReductionOptions& options) {
  using A = Working<T>;
  const Reduction kind = options.kind;
  if (kind == Reduction::max_or_zero) return find_maxima_or_zeros(context, grouped, reduced);
  A* results = reduced.data<A>();
  if (kind == Reduction::max) {
    for_each<4>(context, 1, reduced.numel(),
                [=] __device__(int64_t, int64_t i) { results[i] = -INFINITY; });
    return reduce_atomically<Maximum<A>>(context, grouped, results);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (options.wide) {
      Tensor sums = Tensor::dense(Dtype::float64, {reduced.numel()});
      context.allocate({&sums});
      return sum_or_mean<T, double>(context, grouped, counts, sums, results, options);
    }
  }
  sum_or_mean<T, A>(context, grouped, counts, reduced, results, options);
}

// Reduces `features` (N, C) by `groups` (N) into `reduced` (V, C). That has the working dtype,
// except that for max_or_zero it has the features'. With `counts` (V), sums become means. All are
// contiguous.
CVOPS_KERNEL(reduce_rows, const Context& context, Arg<kFloat, 2> features, Arg<kIndex, 1> groups,
             OptionalArg<kIndex, 1> counts, Arg<kSameOrWorking, 2> reduced,
             ReductionOptions options) {
  const bool is_narrowed = options.kind == Reduction::max_or_zero;
  if (reduced.dtype != (is_narrowed ? features.dtype : working_dtype(features.dtype)))
    reject("reduce_rows: reduced has the dtype of another kind of reduction");
  if (reduced.numel() == 0) return;
  dispatch_float_type(features.dtype, [&](auto stored) {
    const GroupedRows<decltype(stored)> grouped(features, groups, reduced);
    reduce(context, grouped, Indices(counts), reduced, options);
  });
}

// Sends each maximum's gradient to the first row that attains it. One 64-bit atomic maximum finds
// that argmax: its operand has the value's bits, made sortable, above the complement of the row. A
// float64 value leaves no bits for the row, so there the maxima are found first, and only the rows
// that equal them compete.
template <typename T>
void max_backward(const Context& context, GroupedRows<T> grouped, const T* grad, T* routed,
                  bool can_infinity_win) {
  using A = Working<T>;
  using PackedArgmax = unsigned long long;
  constexpr bool kIsWide = sizeof(A) == 8;
  const int64_t channels = grouped.channels;
  Tensor scratch = Tensor::dense(Dtype::int64, {1 + kIsWide, grouped.group_count, channels});
  context.allocate({&scratch});
  PackedArgmax* argmaxes = scratch.data<PackedArgmax>();
  A* maxima = reinterpret_cast<A*>(argmaxes + scratch.strides[0]);
  if (kIsWide || grouped.rows < grouped.group_count) {
    for_each<4>(context, grouped.rows, channels, [=] __device__(int64_t row, int64_t channel) {
      const int64_t group = grouped.group(row);
      if (group >= 0) argmaxes[group * channels + channel] = 0;
      if (group >= 0 && kIsWide) maxima[group * channels + channel] = -INFINITY;
    });
  } else {
    fill_with_zeros(context, scratch);
  }
  if constexpr (kIsWide) reduce_atomically<Maximum<A>>(context, grouped, maxima);
  reduce_atomically<Maximum<PackedArgmax>>(
      context, grouped, argmaxes, [=] __device__(int64_t row, int64_t channel) -> PackedArgmax {
    const A value = grouped.value(row, channel) + 0;  // Adding 0 turns -0 into +0.
    const int64_t offset = grouped.group(row) * channels + channel;
    if (kIsWide && (offset < 0 || (value != maxima[offset] && !isnan(value)))) return 0;
    if (value == -INFINITY && !can_infinity_win) return 0;
    const unsigned bits = kIsWide ? 0 : isnan(value) ? ~0u >> 1 : __float_as_uint(value);
    return PackedArgmax(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~unsigned(row);
  });
  for_each<4>(context, grouped.rows, channels, [=] __device__(int64_t row, int64_t channel) {
    const int64_t offset = grouped.group(row) * channels + channel,
                  safe_offset = max(offset, int64_t(0));
    const PackedArgmax argmax = __ldg(argmaxes + safe_offset);
    const T upstream = __ldg(grad + safe_offset);
    const bool wins = offset >= 0 && argmax && unsigned(argmax) == ~unsigned(row);
    routed[row * channels + channel] = wins ? upstream : T(0.f);
  });
}

// The backward pass of a maximum, from `grad` (V, C) to `routed` (N, C), for `features` (N, C) and
// `groups` (N). All are contiguous.
CVOPS_KERNEL(route_to_maxima, const Context& context, Arg<kFloat, 2> features,
             Arg<kIndex, 1> groups, Arg<kSame, 2> grad, Arg<kSame, 2> routed, Reduction kind) {
  if (grad.numel() == 0) return fill_with_zeros(context, routed);
  if (features.sizes[0] > UINT_MAX) reject("a maximum is of 2^32 rows or more; split the batch");
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    max_backward(context, GroupedRows<T>(features, groups, grad), grad.data<const T>(),
                 routed.data<T>(), kind == Reduction::max);
  });
}

}  // namespace
}  // namespace cvops::cuda

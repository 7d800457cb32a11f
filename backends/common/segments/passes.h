// What the reductions and the softmax compute on one pack of channels. A pass has:
//
//   State                  a summary of some consecutive rows of a segment
//   reduce(span)           which returns the summary of those rows
//   merge(state, later)    which extends a summary by that of the rows after it
//   finish(state, slot)    which turns a whole segment's summary into its result
//   output, winners        the outputs that have a row for each segment, or null
//   by_row                 the output that has a row for each of the input's, or null
//   spread(state, span)    which writes that output from a finished summary
//
// A pass that is not kReduces reads no rows, and so needs no merging.
#pragma once

#include <cfloat>

#include "common/segments/schedule.h"

namespace CVOPS_BACKEND {
namespace {

// Calls use(row, offset, values) for each row of the span.
template <typename Lanes, typename Use>
CVOPS_DEVICE_INLINE void for_each_row(const typename Lanes::Stored* input, const Span& span,
                                      const Use& use) {
  const auto read = [&](int64_t offset) { return Lanes::load(input + offset, span.count); };
  span.read_rows<Lanes>(input, read, use);
}

// Writes values_of(row) to each row of the span.
template <typename Lanes, typename ValuesOf>
CVOPS_DEVICE_INLINE void write_rows(typename Lanes::Stored* output, const Span& span,
                                    const ValuesOf& values_of) {
  span.read_rows<Lanes>(output, [](int64_t) { return 0; }, [&](int row, int64_t offset, int) {
    Lanes::store(output + offset, values_of(row), span.count);
  });
}

// The exact sum of up to 2^30 values of int64, so that their mean is right where their sum would
// wrap around, as with times in nanoseconds. It stands for high * 2^32 + low.
struct IntegerSum {
  int64_t high = 0, low = 0;

  IntegerSum() = default;
  CVOPS_DEVICE_INLINE IntegerSum(int64_t high, int64_t low) : high(high), low(low) {}
  CVOPS_DEVICE_INLINE explicit IntegerSum(int64_t value)
      : IntegerSum(value >> 32, uint32_t(value)) {}
  CVOPS_DEVICE_INLINE explicit operator int64_t() const { return (uint64_t(high) << 32) + low; }

  CVOPS_DEVICE_INLINE IntegerSum operator+(IntegerSum other) const {
    return {high + other.high, low + other.low};
  }
  // This is long division, and it rounds down.
  CVOPS_DEVICE_INLINE IntegerSum operator/(int64_t size) const {
    const int64_t quotient = high / size - (high % size < 0);
    return {quotient, (((high - quotient * size) << 32) + low) / size};
  }
};

template <typename L>
struct Sum {
  using Lanes = L;
  using T = typename L::Stored;
  using Scalar = typename L::Scalar;
  using State = std::conditional_t<std::is_integral_v<Scalar>, IntegerSum, typename L::Values>;
  static constexpr bool kReduces = true;
  static constexpr T* by_row = nullptr;
  static constexpr int64_t* winners = nullptr;

  const T* input;
  T* output;
  bool is_mean;

  CVOPS_DEVICE_INLINE State reduce(const Span& span) const {
    State sum{};
    for_each_row<L>(input, span,
                    [&](int, int64_t, typename L::Values values) { merge(sum, State(values)); });
    return sum;
  }
  CVOPS_DEVICE_INLINE static void merge(State& sum, const State& later) { sum = sum + later; }
  CVOPS_DEVICE_INLINE void finish(State& sum, const Slot& slot) const {
    if (is_mean && slot.size > 1) sum = sum / Scalar(slot.size);
    L::store(output + slot.offset, typename L::Values(sum), slot.count);
  }
  CVOPS_DEVICE_INLINE void spread(const State&, const Span&) const {}
};

// The backward pass of Sum.
template <typename L>
struct Repeat {
  using Lanes = L;
  using T = typename L::Stored;
  using State = typename L::Values;
  static constexpr bool kReduces = false;
  static constexpr T* output = nullptr;
  static constexpr int64_t* winners = nullptr;

  const T* grad;
  T* by_row;
  bool is_mean;

  CVOPS_DEVICE_INLINE State reduce(const Span&) const { return State{}; }
  CVOPS_DEVICE_INLINE void finish(State& share, const Slot& slot) const {
    share = L::load(grad + slot.offset, slot.count);
    if (is_mean && slot.size > 1) share = share / typename L::Scalar(slot.size);
  }
  CVOPS_DEVICE_INLINE void spread(const State& share, const Span& span) const {
    write_rows<L>(by_row, span, [&](int) { return share; });
  }
};

// Finds the greatest of the flipped values, and its first row. It writes whichever of `output`,
// `winners` and the input's gradient `by_row` is given.
template <typename L>
struct Extreme {
  using Lanes = L;
  using T = typename L::Stored;
  using Scalar = typename L::Scalar;
  using Values = typename L::Values;
  using Rows = typename L::Rows;
  static constexpr bool kReduces = true, kIsInteger = std::is_integral_v<Scalar>;
  struct State {
    Values best;  // In a backward pass, `finish` replaces it by the segment's gradient.
    Rows row;
  };

  const T *input, *grad;
  T *output, *by_row;
  int64_t* winners;
  bool is_min, skips_nan;
  Scalar start;      // the flipped value that a row must exceed
  bool keeps_start;  // whether that is the result of a segment in which no row does

  template <typename V>
  CVOPS_DEVICE_INLINE V flipped(V values) const {
    if constexpr (kIsInteger) {
      return is_min ? ~values : values;
    } else {
      return values * Scalar(is_min ? -1 : 1);
    }
  }

  CVOPS_DEVICE_INLINE State reduce(const Span& span) const {
    // Without skips_nan, nothing is below `start`, so the first row wins unless another exceeds it.
    const int first = skips_nan || span.begin >= span.end ? -1 : span.row_at(span.begin);
    State state{Values{} + start, Rows{} + first};
    const Values for_nan =
        Values{} + (skips_nan || kIsInteger ? start : Scalar(kIsInteger ? 0 : NAN));
    for_each_row<L>(input, span, [&](int row, int64_t, Values values) {
      merge(state, {L::select(values == values, flipped(values), for_nan), Rows{} + row});
    });
    return state;
  }
  // A later NaN beats a number, and nothing beats a NaN.
  CVOPS_DEVICE_INLINE static void merge(State& state, const State& later) {
    const Values rival = L::select(state.best == state.best, later.best, Values{});
    const auto stays = rival <= L::select(state.best == state.best, state.best, Values{});
    state = {L::select(stays, state.best, later.best), L::select(stays, state.row, later.row)};
  }
  CVOPS_DEVICE_INLINE void finish(State& state, const Slot& slot) const {
    if (output) {
      const Values unbeaten =
          Values{} + (keeps_start && slot.size > 0 ? flipped(start) : Scalar(0));
      L::store(output + slot.offset, L::select(state.row < 0, unbeaten, flipped(state.best)),
               slot.count);
    }
    if (winners) L::store_rows(winners + slot.offset, state.row, slot.count);
    if (grad) state.best = L::load(grad + slot.offset, slot.count);
  }
  CVOPS_DEVICE_INLINE void spread(const State& state, const Span& span) const {
    write_rows<L>(by_row, span,
                  [&](int row) { return L::select(state.row == row, state.best, Values{}); });
  }
};

// With y = softmax(x) and the gradient g of y, that of x is y * (g - sum(y * g)). So both passes
// need the maximum and the sum of the powers, and the backward one also their dot product with g.
template <typename L, bool IsBackward>
struct Softmax {
  using Lanes = L;
  using T = typename L::Stored;
  using Scalar = typename L::Scalar;
  using Values = typename L::Values;
  static constexpr bool kReduces = true;
  static constexpr T* output = nullptr;
  static constexpr int64_t* winners = nullptr;
  // A finite start keeps a chunk with only minus infinity from making its segment NaN.
  static constexpr Scalar kLowest = sizeof(Scalar) == 4 ? -FLT_MAX : -DBL_MAX;
  struct State {
    Values maximum, total, dot;  // `finish` inverts the total, and normalises the dot product.
  };
  struct Operands {
    Values x, g;
  };

  const T *input, *grad;
  T* by_row;

  template <typename Use>
  CVOPS_DEVICE_INLINE void for_each_power(const Values& maximum, const Span& span,
                                          const Use& use) const {
    const auto read = [&](int64_t offset) {
      return Operands{L::load(input + offset, span.count),
                      IsBackward ? L::load(grad + offset, span.count) : Values{}};
    };
    span.read_rows<L>(IsBackward ? grad : by_row, read,
                      [&](int, int64_t offset, const Operands& row) {
      use(offset, L::exp(row.x - maximum), row.g);
    });
  }

  CVOPS_DEVICE_INLINE State reduce(const Span& span) const {
    State state{Values{} + kLowest, Values{}, Values{}};
    for_each_row<L>(input, span, [&](int, int64_t, Values values) {
      state.maximum = L::select(state.maximum < values, values, state.maximum);
    });
    for_each_power(state.maximum, span, [&](int64_t, Values power, Values g) {
      state.total = state.total + power;
      if constexpr (IsBackward) state.dot = state.dot + power * g;
    });
    return state;
  }
  CVOPS_DEVICE_INLINE static void merge(State& state, const State& later) {
    const Values maximum = L::select(state.maximum < later.maximum, later.maximum, state.maximum);
    const Values a = L::exp(state.maximum - maximum), b = L::exp(later.maximum - maximum);
    state = {maximum, state.total * a + later.total * b, state.dot * a + later.dot * b};
  }
  CVOPS_DEVICE_INLINE void finish(State& state, const Slot&) const {
    state.total = Scalar(1) / state.total;
    state.dot = state.dot * state.total;
  }
  CVOPS_DEVICE_INLINE void spread(const State& state, const Span& span) const {
    for_each_power(state.maximum, span, [&](int64_t offset, Values power, Values g) {
      const Values y = power * state.total;
      L::store(by_row + offset, IsBackward ? y * (g - state.dot) : y, span.count);
    });
  }
};

}  // namespace
}  // namespace CVOPS_BACKEND

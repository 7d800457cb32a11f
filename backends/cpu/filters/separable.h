// upfirdn2d with a separable filter: the outer product of a column and a row. For each output row,
// the vertical pass reads the input in place and produces one intermediate row, which the
// horizontal pass then filters. So only one row is ever stored.
#pragma once

#include <cmath>
#include <optional>

#include "cpu/filters/polyphase.h"
#include "cpu/filters/weighted_sum.h"

namespace cvops::cpu {

template <typename A>
struct SeparableFilter {
  std::vector<A> column_taps, row_taps;
};

// Returns the column and the row of a 1-D filter, or of a 2-D filter that is exactly an outer
// product, as StyleGAN2's binomial filter is. Returns nothing for any other filter.
template <typename T, typename A = Working<T>>
std::optional<SeparableFilter<A>> try_to_separate(const resampling::Problem<T>& p) {
  SeparableFilter<A> factors;
  auto& [column_taps, row_taps] = factors;
  const auto tap = [&](int row, int column) { return p.tap_2d(row, column); };
  for (int row = 0; row < p.y.taps; ++row)
    column_taps.push_back(p.separable ? p.tap_1d(row) : tap(row, 0) / tap(0, 0));
  for (int column = 0; column < p.x.taps; ++column)
    row_taps.push_back(p.separable ? p.tap_1d(column) : tap(0, column));
  if (!p.separable) {
    A total = 0;
    for (const A weight : column_taps) total += std::abs(weight);
    if (!std::isfinite(total)) return {};
    // Scaling by a power of two is exact, and this one keeps the vertical pass from overflowing.
    const A scale = std::ldexp(A(1), std::ilogb(total) + 1);
    for (A& weight : column_taps) weight /= scale;
    for (A& weight : row_taps) weight *= scale;
    for (int i = 0; i < p.y.taps * p.x.taps; ++i) {
      const int row = i / p.x.taps, column = i % p.x.taps;
      if (column_taps[row] * row_taps[column] != tap(row, column)) return {};
    }
  }
  for (A& weight : row_taps) weight *= p.gain;
  return factors;
}

template <typename T>
class SeparableResampler {
 public:
  using A = Working<T>;

  SeparableResampler(const resampling::Problem<T>& problem, const SeparableFilter<A>& factors)
      : p_(problem),
        column_taps_(factors.column_taps),
        plan_(p_.x, p_.pixel_size),
        input_phases_(plan_.input_phases_size),
        phases_(plan_.phase_size * p_.x.up),
        along_y_(p_.y.longest_window()),
        along_x_(p_.x.up) {
    std::fill_n(input_phases_.data(), plan_.input_phases_size, A(0));
    for (int phase = 0; phase < p_.x.up; ++phase) {
      for (const auto& [offset, tap_index] : plan_.taps_of(phase))
        along_x_[phase].push_back({&input_phases_[offset], factors.row_taps[tap_index]});
    }
  }

  // Computes the output rows [first, last) of a plane.
  void run(int64_t plane, int first, int last) const {
    const int64_t input_row = int64_t(p_.x.pixels) * p_.pixel_size;
    const int64_t output_row = int64_t(p_.x.outputs) * p_.pixel_size;
    const T* input = p_.input + plane * p_.y.pixels * input_row;
    const int64_t elements_per_step = p_.y.down * input_row;  // new input elements per output row
    for (int output = first; output < last; ++output) {
      const auto [begin, end, first_tap] = p_.y.clipped_window(output);
      Term<T>* term = along_y_.data();
      for (int row = begin, tap = first_tap; row < end; ++row, tap += p_.y.up)
        *term++ = {input + row * input_row, column_taps_[tap]};
      plan_.deinterleave(input_phases_.data(), [&](int64_t start, A* sums, int64_t count) {
        weighted_sum(along_y_.data(), term, start, sums, count);
      });
      // Memory would be idle during the horizontal pass, so the next rows are prefetched. Long rows
      // stream well without that.
      if (elements_per_step <= kMaxPrefetch)
        prefetch(input + end * input_row + elements_per_step, elements_per_step);
      filter_along_x(p_.output + (plane * p_.y.outputs + output) * output_row);
    }
  }

 private:
  static constexpr int kMaxPrefetch = 4096;

  void filter_along_x(T* target) const {
    const auto make_phase = [&](int phase, auto* sums) {
      const auto& terms = along_x_[phase];
      weighted_sum(terms.data(), terms.data() + terms.size(), 0, sums, plan_.phase_size);
    };
    if (p_.x.up == 1) return make_phase(0, target);
    for (int phase = 0; phase < p_.x.up; ++phase)
      make_phase(phase, &phases_[phase * plan_.phase_size]);
    plan_.interleave(phases_.data(), target);
  }

  const resampling::Problem<T> p_;
  const std::vector<A>& column_taps_;
  const PolyphasePlan<A> plan_;
  const Buffer<A> input_phases_, phases_;
  const Buffer<Term<T>> along_y_;
  std::vector<std::vector<Term<A>>> along_x_;  // the terms of each output phase
};

}  // namespace cvops::cpu

// upfirdn2d, a row of outputs at a time. Each input row is prepared once and kept in a ring for as
// long as the filter covers it: dealt into piles, and for a separable filter also filtered along x.
#include "cpu/filters/row_plan.h"
#include "cpu/filters/weighted_sum.h"

namespace cvops::cpu {
namespace {

using namespace resampling;

// Listing a row's terms costs as much as adding them up for 64 outputs. So narrow planes go in
// bands that share the list, of up to this many elements a row and this many planes.
constexpr int kWidestBand = 256, kMostPlanesABand = 8;

template <typename T>
int planes_a_band(const Problem<T>& problem) {
  const int64_t row = int64_t(std::max(problem.x.pixels, problem.x.outputs)) * problem.unit;
  return std::clamp<int64_t>(kWidestBand / row, 1, kMostPlanesABand);
}

// The same row of each plane of a band.
template <typename T>
using Rows = Strided<T>;

// Room for the last few Rows, which starts as zeros.
template <typename A>
class Ring {
 public:
  const int length;
  const int64_t pitch;

  Ring(int length, int planes, int64_t row_size)
      : length(length),
        pitch(ceil_div(row_size, 16) * 16),
        planes_(planes),
        data_(pitch * planes * length) {
    std::fill_n(data_.data(), pitch * planes * length, A(0));
  }

  Rows<A> operator[](int row) const { return {&data_[row % length * pitch * planes_], pitch}; }

 private:
  const int planes_;
  const Buffer<A> data_;
};

template <typename T>
class Resampler {
 public:
  using A = Working<T>;

  explicit Resampler(const Problem<T>& problem)
      : p_(problem),
        most_planes_(planes_a_band(problem)),
        plan_(p_.x, p_.unit),
        recent_(std::clamp(p_.y.pixels, 1, p_.y.longest_window()), most_planes_,
                p_.separable ? plan_.phase_size * p_.x.up : plan_.piles_size),
        piles_(1, p_.separable ? most_planes_ : 0, plan_.piles_size),
        phases_(1, p_.x.up > 1 ? most_planes_ : 0, plan_.phase_size * p_.x.up),
        terms_(p_.separable ? std::max(recent_.length, p_.x.longest_window())
                            : recent_.length * p_.x.longest_window()) {}

  // Makes these rows of one band's outputs.
  void run(int64_t band, int first, int last) {
    const Axis& y = p_.y;
    const int64_t plane = band * most_planes_;
    planes_ = std::min<int64_t>(most_planes_, p_.planes - plane);
    const int64_t input_row = int64_t(p_.x.pixels) * p_.unit;
    const int64_t output_row = int64_t(p_.x.outputs) * p_.unit;
    for (int output = first, next = 0; output < last; ++output) {
      const Window window = y.window(output);
      const int begin = std::max(window.pixel, 0);
      const int end = std::min(window.pixel + ceil_div(y.taps - window.tap, y.up), y.pixels);
      for (next = std::max(next, begin); next < end; ++next) {
        const T* source = p_.input + (plane * y.pixels + next) * input_row;
        prepare({source, y.pixels * input_row}, recent_[next]);
      }
      const Covered rows{begin, end, window.tap + (begin - window.pixel) * y.up};
      const Rows<T> target{p_.output + (plane * y.outputs + output) * output_row,
                           y.outputs * output_row};
      p_.separable ? filter_along_y(rows, target) : filter_in_two_axes(rows, target);
    }
  }

 private:
  // The input rows under the filter, and the filter's row that meets the first.
  struct Covered {
    int begin, end, first_tap;
  };

  void prepare(Rows<const T> source, Rows<A> target) const {
    const Rows<A> piles = p_.separable ? piles_[0] : target;
    for (int i = 0; i < planes_; ++i) plan_.deal(source[i], piles[i]);
    if (!p_.separable) return;
    by_phases(piles.stride, target, [&](const auto& taps, Term<A>* term) {
      for (const auto& tap : taps) *term++ = {piles[0] + tap.place, p_.along_axis(tap.number)};
      return term;
    });
  }

  void filter_along_y(Covered rows, Rows<T> target) const {
    Term<A>* term = terms_.data();
    for (int row = rows.begin, tap = rows.first_tap; row < rows.end; ++row, tap += p_.y.up) {
      *term++ = {recent_[row][0], p_.gain * p_.along_axis(tap)};
    }
    add_up_band(term, recent_.pitch, target, int64_t(p_.x.outputs) * p_.unit);
  }

  void filter_in_two_axes(Covered rows, Rows<T> target) const {
    by_phases(recent_.pitch, target, [&](const auto& taps, Term<A>* term) {
      for (int row = rows.begin, y = rows.first_tap; row < rows.end; ++row, y += p_.y.up) {
        const A* piles = recent_[row][0];
        for (const auto& tap : taps) *term++ = {piles + tap.place, p_.in_matrix(y, tap.number)};
      }
      return term;
    });
  }

  // Makes a row of each plane. list(a phase's taps, room for terms) returns the end of its terms.
  template <typename To, typename List>
  CVOPS_INLINE void by_phases(int64_t pitch, Rows<To> target, const List& list) const {
    const int64_t size = plan_.phase_size;
    for (int phase = 0; phase < p_.x.up; ++phase) {
      const Term<A>* end = list(plan_.taps_of(phase), terms_.data());
      if (p_.x.up == 1) return add_up_band(end, pitch, target, size);
      add_up_band(end, pitch, Rows<A>{phases_[0][0] + phase * size, phases_.pitch}, size);
    }
    for (int i = 0; i < planes_; ++i) plan_.interleave(phases_[0][i], target[i]);
  }

  // The terms are the first plane's; the next one's values lie `pitch` further on.
  template <typename To>
  CVOPS_INLINE void add_up_band(const Term<A>* end, int64_t pitch, Rows<To> target,
                                int64_t count) const {
    for (int i = 0; i < planes_; ++i) add_up(terms_.data(), end, i * pitch, target[i], count);
  }

  const Problem<T> p_;
  const int most_planes_;
  const RowPlan<A> plan_;
  const Ring<A> recent_, piles_, phases_;
  const Buffer<Term<A>> terms_;
  int planes_ = 0;  // in this band
};

void upfirdn2d(const Context& context, const Tensor& input, const Tensor& filter,
               const Tensor& output, const Options& options) {
  if (output.numel() == 0) return;
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, filter, output, options);
    const int64_t height = problem.y.outputs;
    const int64_t bands = ceil_div(problem.planes, planes_a_band(problem));
    in_parallel(context, 1, bands * height, output.numel() * filter.numel(), [&](WorkQueue& queue) {
      Resampler<T> resampler(problem);
      queue.take([&](int64_t, int64_t first, int64_t last) {
        for (int64_t band = first / height; band * height < last; ++band) {
          resampler.run(band, std::max<int64_t>(first - band * height, 0),
                        std::min(last - band * height, height));
        }
      });
    });
  });
}
CVOPS_KERNEL(upfirdn2d);

}  // namespace
}  // namespace cvops::cpu

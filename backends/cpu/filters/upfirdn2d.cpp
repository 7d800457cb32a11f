// upfirdn2d, a row of outputs at a time. For a filter that is not separable, each input row is
// dealt into piles once, and kept in a ring for as long as the filter covers it.
#include "cpu/filters/separable.h"

namespace cvops::cpu {
namespace {

using namespace resampling;

// Listing a row's terms costs as much as adding them up for 64 outputs. So narrow planes go in
// bands that share the list, of up to this many elements a row and this many planes.
constexpr int kWidestBand = 256, kMaxPlanesABand = 8;

template <typename T>
int planes_a_band(const Problem<T>& problem) {
  const int64_t row = int64_t(std::max(problem.x.pixels, problem.x.outputs)) * problem.unit;
  return std::clamp<int64_t>(kWidestBand / row, 1, kMaxPlanesABand);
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
        recent_(std::clamp(p_.y.pixels, 1, p_.y.longest_window()), most_planes_, plan_.piles_size),
        phases_(1, p_.x.up > 1 ? most_planes_ : 0, plan_.phase_size * p_.x.up),
        terms_(recent_.length * p_.x.longest_window()) {}

  // Makes these rows of one band's outputs.
  void run(int64_t band, int first, int last) {
    const Axis& y = p_.y;
    const int64_t plane = band * most_planes_;
    planes_ = std::min<int64_t>(most_planes_, p_.planes - plane);
    const int64_t input_row = int64_t(p_.x.pixels) * p_.unit;
    const int64_t output_row = int64_t(p_.x.outputs) * p_.unit;
    for (int output = first, next = 0; output < last; ++output) {
      const Covered rows = y.on_the_map(output);
      for (next = std::max(next, rows.begin); next < rows.end; ++next) {
        for (int i = 0; i < planes_; ++i) {
          const T* source = p_.input + ((plane + i) * y.pixels + next) * input_row;
          plan_.deal(recent_[next][i], [&](int64_t start, A* target, int64_t count) {
            convert(source + start, target, count);
          });
        }
      }
      filter(rows, {p_.output + (plane * y.outputs + output) * output_row, y.outputs * output_row});
    }
  }

 private:
  // Makes a row of each plane.
  void filter(Covered rows, Rows<T> target) const {
    for (int phase = 0; phase < p_.x.up; ++phase) {
      Term<A>* term = terms_.data();
      for (int row = rows.begin, y = rows.first_tap; row < rows.end; ++row, y += p_.y.up) {
        const A* piles = recent_[row][0];
        for (const auto& [place, x] : plan_.taps_of(phase))
          *term++ = {piles + place, p_.in_matrix(y, x)};
      }
      if (p_.x.up == 1) return add_up_band(term, target);
      add_up_band(term, Rows<A>{phases_[0][0] + phase * plan_.phase_size, phases_.pitch});
    }
    for (int i = 0; i < planes_; ++i) plan_.interleave(phases_[0][i], target[i]);
  }

  // The terms are the first plane's.
  template <typename To>
  CVOPS_INLINE void add_up_band(const Term<A>* end, Rows<To> target) const {
    for (int i = 0; i < planes_; ++i)
      add_up(terms_.data(), end, i * recent_.pitch, target[i], plan_.phase_size);
  }

  const Problem<T> p_;
  const int most_planes_;
  const RowPlan<A> plan_;
  const Ring<A> recent_, phases_;
  const Buffer<Term<A>> terms_;
  int planes_ = 0;  // in this band
};

CVOPS_KERNEL(upfirdn2d, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 1, 2> filter,
             Arg<kSame, 4> output, ResamplingOptions options) {
  if (output.numel() == 0) return;
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, filter, output, options);
    const int64_t height = problem.y.outputs, work = output.numel() * filter.numel();
    const auto run = [&](int64_t bands, const auto& new_resampler) {
      in_parallel(context, 1, bands * height, work, [&](WorkQueue& queue) {
        queue.take([&](int64_t, int64_t first, int64_t last) {
          auto resampler = new_resampler();  // Only a thread that has rows pays for its scratch.
          for (int64_t band = first / height; band * height < last; ++band) {
            resampler.run(band, std::max<int64_t>(first - band * height, 0),
                          std::min(last - band * height, height));
          }
        });
      });
    };
    if (const auto factors = factors_of(problem))
      return run(problem.planes, [&] { return SeparableResampler<T>(problem, *factors); });
    run(ceil_div(problem.planes, planes_a_band(problem)), [&] { return Resampler<T>(problem); });
  });
}

}  // namespace
}  // namespace cvops::cpu

// upfirdn2d on the CPU. Each thread computes a contiguous range of output rows, one row at a time,
// with SIMD lanes along the row. Separable filters go to separable.h. For any other filter, each
// input row is deinterleaved once (see polyphase.h) and stays in a ring buffer for as long as the
// filter covers it.
#include "cpu/filters/separable.h"

namespace cvops::cpu {
namespace {

using namespace resampling;

// Listing the terms of a row costs as much as summing them for 64 outputs. So narrow planes are
// processed in groups that share one list. These limit a group's total row length and its number of
// planes.
constexpr int kMaxGroupWidth = 256, kMaxPlanesPerGroup = 8;

template <typename T>
int planes_per_group(const Problem<T>& problem) {
  const int64_t row = int64_t(std::max(problem.x.pixels, problem.x.outputs)) * problem.pixel_size;
  return std::clamp<int64_t>(kMaxGroupWidth / row, 1, kMaxPlanesPerGroup);
}

// The same row of each plane in a group.
template <typename T>
using Rows = Strided<T>;

// Holds the last `length` rows of each plane in a group. It starts as zeros.
template <typename A>
class RingBuffer {
 public:
  const int length;
  const int64_t pitch;

  RingBuffer(int length, int planes, int64_t row_size)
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

// Applies a 2-D filter that is not separable.
template <typename T>
class Resampler {
 public:
  using A = Working<T>;

  explicit Resampler(const Problem<T>& problem)
      : p_(problem),
        max_planes_(planes_per_group(problem)),
        plan_(p_.x, p_.pixel_size),
        recent_(std::clamp(p_.y.pixels, 1, p_.y.longest_window()), max_planes_,
                plan_.input_phases_size),
        phases_(1, p_.x.up > 1 ? max_planes_ : 0, plan_.phase_size * p_.x.up),
        terms_(recent_.length * p_.x.longest_window()) {}

  // Computes the output rows [first, last) of one group of planes.
  void run(int64_t group, int first, int last) {
    const Axis& y = p_.y;
    const int64_t plane = group * max_planes_;
    planes_ = std::min<int64_t>(max_planes_, p_.planes - plane);
    const int64_t input_row = int64_t(p_.x.pixels) * p_.pixel_size;
    const int64_t output_row = int64_t(p_.x.outputs) * p_.pixel_size;
    for (int output = first, next = 0; output < last; ++output) {
      const ClippedWindow rows = y.clipped_window(output);
      for (next = std::max(next, rows.begin); next < rows.end; ++next) {
        for (int i = 0; i < planes_; ++i) {
          const T* source = p_.input + ((plane + i) * y.pixels + next) * input_row;
          plan_.deinterleave(recent_[next][i], [&](int64_t start, A* target, int64_t count) {
            convert(source + start, target, count);
          });
        }
      }
      filter(rows, {p_.output + (plane * y.outputs + output) * output_row, y.outputs * output_row});
    }
  }

 private:
  // Computes one output row of each plane in the group.
  void filter(ClippedWindow rows, Rows<T> target) const {
    for (int phase = 0; phase < p_.x.up; ++phase) {
      Term<A>* term = terms_.data();
      for (int row = rows.begin, y = rows.first_tap; row < rows.end; ++row, y += p_.y.up) {
        const A* input_phases = recent_[row][0];
        for (const auto& [offset, x] : plan_.taps_of(phase))
          *term++ = {input_phases + offset, p_.scaled_tap_2d(y, x)};
      }
      if (p_.x.up == 1) return sum_each_plane(term, target);
      sum_each_plane(term, Rows<A>{phases_[0][0] + phase * plan_.phase_size, phases_.pitch});
    }
    for (int i = 0; i < planes_; ++i) plan_.interleave(phases_[0][i], target[i]);
  }

  // The terms point into the first plane's rows. Each other plane is at a fixed offset from them.
  template <typename To>
  CVOPS_INLINE void sum_each_plane(const Term<A>* end, Rows<To> target) const {
    for (int i = 0; i < planes_; ++i)
      weighted_sum(terms_.data(), end, i * recent_.pitch, target[i], plan_.phase_size);
  }

  const Problem<T> p_;
  const int max_planes_;
  const PolyphasePlan<A> plan_;
  const RingBuffer<A> recent_, phases_;
  const Buffer<Term<A>> terms_;
  int planes_ = 0;  // the number of planes in the current group
};

// `input` is (N, C, H, W) and `output` is (N, C, H', W'). Both are contiguous, or both
// channels-last if that option is set. `filter` is contiguous: (rows, columns), or (taps) to apply
// along both axes.
CVOPS_KERNEL(upfirdn2d, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 1, 2> filter,
             Arg<kSame, 4> output, ResamplingOptions options) {
  if (output.numel() == 0) return;
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, filter, output, options);
    const int64_t height = problem.y.outputs, work = output.numel() * filter.numel();
    // A thread's scratch holds one window of rows. Each thread takes at least that many rows, so
    // that the scratch of all threads stays in proportion to the tensors.
    const int64_t band = std::max(problem.y.longest_window(), 1);
    const auto run = [&](int64_t groups, const auto& new_resampler) {
      const int64_t rows = groups * height;
      parallel_region(context, 1, ceil_div(rows, band), work, [&](WorkQueue& queue) {
        queue.for_each_range([&](int64_t, int64_t first_band, int64_t last_band) {
          const int64_t first = first_band * band, last = std::min(last_band * band, rows);
          auto resampler = new_resampler();  // Only a thread that has rows pays for its scratch.
          for (int64_t group = first / height; group * height < last; ++group) {
            resampler.run(group, std::max<int64_t>(first - group * height, 0),
                          std::min(last - group * height, height));
          }
        });
      });
    };
    if (const auto factors = try_to_separate(problem))
      return run(problem.planes, [&] { return SeparableResampler<T>(problem, *factors); });
    run(ceil_div(problem.planes, planes_per_group(problem)), [&] { return Resampler<T>(problem); });
  });
}

}  // namespace
}  // namespace cvops::cpu

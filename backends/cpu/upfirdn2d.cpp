// upfirdn2d by phases. Every `up`th output of a row uses the same taps, and steps `down` pixels on.
// So with an input row dealt into `down` piles, such outputs are a weighted sum of dense arrays.
// Recent rows are kept in a ring; for a separable filter, already filtered along x.
#include "common/upfirdn2d.h"

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace cvops::cpu {
namespace {

using namespace resampling;

// Listing a row's terms costs as much as adding them up for 64 outputs. So narrow planes go
// abreast and share the list, up to this many elements and planes.
constexpr int kElementsAbreast = 256, kMostAbreast = 8;

template <typename T>
int planes_abreast(const Problem<T>& problem) {
  const int64_t row = int64_t(std::max(problem.x.pixels, problem.x.outputs)) * problem.unit;
  return std::clamp<int64_t>(kElementsAbreast / row, 1, kMostAbreast);
}

// The same row of each plane abreast.
template <typename T>
using Rows = Strided<T>;

template <typename A>
struct Term {
  const A* values;
  A weight;
};

template <typename A, typename To>
CVOPS_NOINLINE void add_up(const Term<A>* terms, const Term<A>* end, int64_t shift, To* target,
                           int64_t count) {
  const auto add_block = [&](auto block, int64_t first) CVOPS_INLINE_LAMBDA {
    Vector<A> sums[block.kVectors] = {};
    for (const Term<A>* term = terms; term < end; ++term) {
      const Vector<A> weight = broadcast(term->weight);
#pragma GCC unroll 8
      for (int v = 0; v < block.kVectors; ++v) {
        sums[v] = multiply_add(block.read(term->values + shift + first, v), weight, sums[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < block.kVectors; ++v) block.write(target + first, v, sums[v]);
  };
  // Eight sums keep two multipliers of four cycles' latency busy.
  int64_t done = 0;
  for (; done + 8 * kLanes<A> <= count; done += 8 * kLanes<A>) add_block(ChannelBlock<8>{}, done);
  for_each_block<A>(count - done,
                    [&](auto block, int64_t first) { add_block(block, done + first); });
}

// Copies between a row and its piles: pixel i of pile p is pixel i * count + p of the row.
template <bool Dealing, int Count = 0, typename A>
void shuffle(A* __restrict__ row, A* __restrict__ piles, int count, int64_t length, int unit) {
  const auto copy = [](A& in_row, A& in_pile) { Dealing ? in_pile = in_row : in_row = in_pile; };
  if constexpr (Count > 0) {
    // With a constant count the compiler does this by shuffling vectors.
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < Count; ++p) copy(row[i * Count + p], piles[p * length + i]);
    }
  } else if (unit == 1 && count == 2) {
    shuffle<Dealing, 2>(row, piles, count, length, unit);
  } else if (unit == 1 && count == 4) {
    shuffle<Dealing, 4>(row, piles, count, length, unit);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      for (int p = 0; p < count; ++p) {
        A *in_row = row + (i * count + p) * unit, *in_pile = piles + (p * length + i) * unit;
        for (int c = 0; c < unit; ++c) copy(in_row[c], in_pile[c]);
      }
    }
  }
}

template <typename T>
class Resampler {
 public:
  using A = Working<T>;

  explicit Resampler(const Problem<T>& problem)
      : problem_(problem),
        x_(problem.x),
        unit_(problem.unit),
        most_abreast_(planes_abreast(problem)),
        first_pixel_(x_.window(0).pixel),
        phase_length_(ceil_div(x_.outputs, x_.up)),
        pile_length_(phase_length_ + x_.longest_window() / x_.down + 2),
        dealt_size_(pile_length_ * x_.down * unit_),
        phases_size_(phase_length_ * x_.up * unit_),
        ring_length_(problem.y.longest_window()),
        ring_pitch_(ceil_div(problem.separable ? phases_size_ : dealt_size_, 16) * 16),
        padded_(dealt_size_),
        dealt_(most_abreast_ * dealt_size_),
        phases_(most_abreast_ * phases_size_),
        woven_(phases_size_),
        ring_(ring_length_ * most_abreast_ * ring_pitch_),
        terms_(ring_length_ * x_.longest_window()) {
    std::fill_n(padded_.data(), dealt_size_, A(0));
    std::fill_n(ring_.data(), ring_length_ * most_abreast_ * ring_pitch_, A(0));
    std::fill_n(dealt_.data(), most_abreast_ * dealt_size_, A(0));
    for (int phase = 0; phase < x_.up; ++phase) {
      starts_.push_back(taps_.size());
      auto [pixel, tap] = x_.window(phase);
      for (pixel -= first_pixel_; tap < x_.taps; tap += x_.up, ++pixel) {
        taps_.push_back({(pixel % x_.down * pile_length_ + pixel / x_.down) * unit_, tap});
      }
    }
    starts_.push_back(taps_.size());
  }

  // Makes these rows of one band of planes.
  void run(int64_t band, int first, int last) {
    const Axis& y = problem_.y;
    const int64_t plane = band * most_abreast_;
    abreast_ = std::min<int64_t>(most_abreast_, problem_.planes - plane);
    const int64_t input_row = int64_t(x_.pixels) * unit_, output_row = int64_t(x_.outputs) * unit_;
    for (int output = first, next = 0; output < last; ++output) {
      const Window window = y.window(output);
      const int begin = std::max(window.pixel, 0);
      const int end = std::min(window.pixel + ceil_div(y.taps - window.tap, y.up), y.pixels);
      for (next = std::max(next, begin); next < end; ++next) {
        const T* source = problem_.input + (plane * y.pixels + next) * input_row;
        admit({source, y.pixels * input_row}, {slot(next), ring_pitch_});
      }
      T* target = problem_.output + (plane * y.outputs + output) * output_row;
      emit(begin, end, window.tap + (begin - window.pixel) * y.up,
           {target, y.outputs * output_row});
    }
  }

 private:
  struct Tap {
    int64_t place;  // in a dealt row
    int number;
  };

  A* slot(int row) const { return &ring_[row % ring_length_ * most_abreast_ * ring_pitch_]; }

  // The padding of every buffer is written once, as zeros.
  void deal(const T* source, A* target) const {
    const int64_t begin = std::max(first_pixel_, 0);
    const int64_t end = std::min<int64_t>(first_pixel_ + pile_length_ * x_.down, x_.pixels);
    if (begin >= end) return;
    A* padded = x_.down == 1 ? target : padded_.data();
    convert(source + begin * unit_, padded + (begin - first_pixel_) * unit_, (end - begin) * unit_);
    if (x_.down > 1) shuffle<true>(padded, target, x_.down, pile_length_, unit_);
  }

  void admit(Rows<const T> source, Rows<A> target) const {
    const Rows<A> dealt = problem_.separable ? Rows<A>{dealt_.data(), dealt_size_} : target;
    for (int i = 0; i < abreast_; ++i) deal(source[i], dealt[i]);
    if (!problem_.separable) return;
    weave(dealt_size_, target, [&](const Tap* tap, const Tap* end, Term<A>* term) {
      for (; tap < end; ++tap) *term++ = {&dealt_[tap->place], problem_.along_axis(tap->number)};
      return term;
    });
  }

  void emit(int begin, int end, int first_tap, Rows<T> target) const {
    const int up = problem_.y.up;
    if (problem_.separable) {
      Term<A>* term = terms_.data();
      for (int row = begin, tap = first_tap; row < end; ++row, tap += up) {
        *term++ = {slot(row), problem_.gain * problem_.along_axis(tap)};
      }
      return add_up_abreast(term, ring_pitch_, target, int64_t(x_.outputs) * unit_);
    }
    weave(ring_pitch_, target, [&](const Tap* taps, const Tap* last, Term<A>* term) {
      for (int row = begin, row_tap = first_tap; row < end; ++row, row_tap += up) {
        const A* dealt = slot(row);
        for (const Tap* tap = taps; tap < last; ++tap) {
          *term++ = {dealt + tap->place, problem_.in_matrix(row_tap, tap->number)};
        }
      }
      return term;
    });
  }

  // The terms are the first plane's; the next one's values lie `pitch` further on.
  template <typename To>
  CVOPS_INLINE void add_up_abreast(const Term<A>* end, int64_t pitch, Rows<To> target,
                                   int64_t count) const {
    for (int i = 0; i < abreast_; ++i) add_up(terms_.data(), end, i * pitch, target[i], count);
  }

  // Makes a row of outputs. list(a phase's taps, their end, terms) returns the end of its terms.
  template <typename To, typename List>
  CVOPS_INLINE void weave(int64_t pitch, Rows<To> target, const List& list) const {
    const int64_t length = phase_length_ * unit_;
    for (int phase = 0; phase < x_.up; ++phase) {
      const Tap* taps = taps_.data();
      const Term<A>* end = list(taps + starts_[phase], taps + starts_[phase + 1], terms_.data());
      if (x_.up == 1) return add_up_abreast(end, pitch, target, length);
      add_up_abreast(end, pitch, Rows<A>{&phases_[phase * length], phases_size_}, length);
    }
    for (int i = 0; i < abreast_; ++i) {
      shuffle<false>(woven_.data(), &phases_[i * phases_size_], x_.up, phase_length_, unit_);
      convert(woven_.data(), target[i], int64_t(x_.outputs) * unit_);
    }
  }

  const Problem<T> problem_;
  const Axis x_;
  const int unit_, most_abreast_, first_pixel_;
  const int64_t phase_length_, pile_length_, dealt_size_, phases_size_;
  const int ring_length_;
  const int64_t ring_pitch_;
  const Buffer<A> padded_, dealt_, phases_, woven_, ring_;
  const Buffer<Term<A>> terms_;
  std::vector<Tap> taps_;
  std::vector<size_t> starts_;  // of each phase's taps
  int abreast_ = 0;
};

void upfirdn2d(const Context& context, const Tensor& input, const Tensor& filter,
               const Numbers& options, bool channels_last, const Tensor& output) {
  if (output.numel() == 0) return;
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, filter, options, channels_last, output);
    const int64_t height = problem.y.outputs;
    const int64_t bands = ceil_div(problem.planes, planes_abreast(problem));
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

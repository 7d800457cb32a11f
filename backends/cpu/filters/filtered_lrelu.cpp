// A thread takes a band of a map through every stage. A fine row is kept as one array for each
// phase of its columns, so that every filter is a weighted sum of dense arrays.
#include "common/filters/filtered_lrelu.h"

#include "cpu/core/memory.h"
#include "cpu/filters/weighted_sum.h"

namespace cvops::cpu {
namespace {

constexpr int kBandRows = 64, kBandColumns = 512;  // of the fine grid
constexpr int kMaxTerms = 144;

template <typename A>
class Band {
 public:
  explicit Band(const FilteredRelu<A>& p)
      : p_(p),
        phases_(std::max(p.input.filter.factor, p.down.factor)),
        rows_(std::min(kBandRows / p.down.factor, p.height)),
        columns_(std::min(kBandColumns / p.down.factor, p.width)),
        length_(ceil_div(ceil_div(fine(columns_), phases_), kLanes<A>) * kLanes<A>),
        stride_(phases_ * length_),
        pixels_(coarse_rows() * 2 * (length_ + kMargin)),
        wide_(coarse_rows() * stride_),
        fine_(fine(rows_) * stride_),
        grad_(fine(rows_) * stride_) {}

  int columns() const { return columns_; }

  void run(int64_t plane, int top, int left, bool is_backward, A* result) {
    const int rows = std::min(rows_, p_.height - top),
              columns = std::min(columns_, p_.width - left);
    const int down = p_.down.factor, count = fine(rows) * stride_;
    upsample(p_.input, plane, top * down, left * down, fine(rows), fine_.data());
    if (is_backward) upsample(p_.grad, plane, top * down, left * down, fine(rows), grad_.data());
    for (int i = 0; i < count; i += kLanes<A>) {
      const Vector<A> u = load(&fine_[i]);
      if (!is_backward) {
        store(&fine_[i], p_.activated(u));
      } else {
        const Vector<A> upstream = load(&grad_[i]);
        store(&fine_[i], p_.is_clamped(u) ? Vector<A>{} : u < 0 ? upstream * p_.slope : upstream);
      }
    }
    for (int row = 0; row < rows; ++row)
      downsample(&fine_[row * down * stride_],
                 result + (plane * p_.height + top + row) * p_.width + left, columns);
  }

 private:
  static constexpr int kMargin = 8;

  int fine(int count) const { return (count - 1) * p_.down.factor + p_.down.length(); }
  int coarse_rows() const { return fine(rows_) / 2 + kMargin; }

  void upsample(const Upsampling<A>& s, int64_t plane, int top, int left, int rows, A* target) {
    const int up = s.filter.factor, parts = phases_ / up, part = length_ + kMargin;
    const int first_y = s.phase_at(top, s.top, up).pixel,
              first_x = s.phase_at(left, s.left, up).pixel;
    const int lines = s.phase_at(top + rows - 1, s.top, up).pixel + kTapsAPhase - first_y;
    const A bias = s.bias ? s.bias[plane % p_.channels] : 0;
    std::fill_n(pixels_.data(), lines * parts * part, 0);
    const int begin = std::clamp(-first_x, 0, parts * part),
              end = std::clamp(s.width - first_x, 0, parts * part);
    for (int line = std::max(-first_y, 0); line < std::min(lines, s.height - first_y); ++line) {
      const A* source =
          static_cast<const A*>(s.maps) + (plane * s.height + first_y + line) * s.width + first_x;
      A* own = &pixels_[line * parts * part];
      if (parts == 1) {
        for (int x = begin; x < end; ++x) own[x] = source[x] + bias;
      } else {
        for (int x = begin; x < end; ++x) own[x % 2 * part + x / 2] = source[x] + bias;
      }
    }
    // Adds the terms along x of one line, for one phase.
    const auto along = [&](Term<A>* terms, int line, int phase, auto weight_of) {
      const auto [tap, pixel] = s.phase_at(left + phase, s.left, up);
      for (int m = 0, x = pixel - first_x; m < kTapsAPhase; ++m, ++x)
        *terms++ = {&pixels_[(line * parts + x % parts) * part + x / parts],
                    weight_of(tap + up * m)};
      return terms;
    };
    Term<A> terms[kTapsAPhase * kTapsAPhase] = {};
    for (int phase = 0; phase < phases_ && !s.filter.is_square; ++phase) {
      const Term<A>* last = along(terms, 0, phase, s.filter);
      for (int line = 0; line < lines; ++line)
        add_up(terms, last, line * parts * part, &wide_[line * stride_ + phase * length_], length_);
    }
    for (int first = 0; first < up; ++first) {
      const auto y = s.phase_at(top + first, s.top, up);
      for (int phase = 0; phase < (s.filter.is_square ? phases_ : 1); ++phase) {
        Term<A>* last = terms;
        for (int m = 0, line = y.pixel - first_y; m < kTapsAPhase; ++m, ++line) {
          if (s.filter.is_square) {
            last = along(last, line, phase,
                         [&](int x) { return s.filter(y.tap + up * m, x) * s.gain; });
          } else {
            *last++ = {&wide_[line * stride_], s.filter(y.tap + up * m) * s.gain};
          }
        }
        for (int row = first; row < rows; row += up) {
          add_up(terms, last, row / up * (s.filter.is_square ? parts * part : stride_),
                 target + row * stride_ + phase * length_, s.filter.is_square ? length_ : stride_);
        }
      }
    }
  }

  void downsample(const A* rows, A* target, int columns) {
    const ResamplingFilter<A>& f = p_.down;
    const int parts = phases_ / f.factor, bits = phases_ / 2;
    Term<A> terms[kMaxTerms];
    if (!f.is_square) {
      for (int y = 0; y < f.length(); ++y) terms[y] = {rows + y * stride_, f(y)};
      add_up(terms, terms + f.length(), 0, wide_.data(), stride_);
      rows = wide_.data();
    }
    for (int part = 0; part < parts; ++part) {
      Term<A>* last = terms;
      for (int y = 0; y < (f.is_square ? f.length() : 1); ++y) {
        for (int t = 0, x = part * f.factor; t < f.length(); ++t, ++x)
          *last++ = {rows + y * stride_ + (x & (phases_ - 1)) * length_ + (x >> bits),
                     f.is_square ? f(y, t) : f(t)};
      }
      add_up(terms, last, 0, parts == 1 ? target : &pixels_[part * length_],
             ceil_div(columns - part, parts));
    }
    for (int x = 0; x < columns && parts > 1; ++x) target[x] = pixels_[x % 2 * length_ + x / 2];
  }

  const FilteredRelu<A> p_;
  const int phases_, rows_, columns_, length_, stride_;
  const Buffer<A> pixels_, wide_, fine_, grad_;
};

// All dense, and of the working dtype.
CVOPS_KERNEL(filtered_lrelu, const Context& context, Arg<kWideFloat, 4> input,
             Arg<kSame, 1> filter_up, Arg<kSame, 1, 2> filter_down, OptionalArg<kSame, 1> bias,
             OptionalArg<kSame, 4> grad, Arg<kSame, 4> result, FilteredReluOptions options) {
  if (result.numel() == 0) return;
  with_working_type(input.dtype, [&](auto number) {
    using A = decltype(number);
    const auto p = FilteredRelu<A>::of(input, filter_up, filter_down, bias, grad, result, options);
    const int rows = kBandRows / p.down.factor;
    in_parallel(context, result.sizes[0] * p.channels, ceil_div(p.height, rows),
                100 * result.numel(), [&](WorkQueue& queue) {
      Band<A> band(p);
      queue.take([&](int64_t plane, int64_t first, int64_t last) {
        for (; first < last; ++first) {
          for (int left = 0; left < p.width; left += band.columns())
            band.run(plane, first * rows, left, bool(grad), result.data<A>());
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

// filtered_lrelu on the CPU. A thread takes one tile of a map through all the stages, so the
// upsampled values stay in its own scratch. An upsampled row is stored in polyphase form, as one
// array for each phase of its columns. That makes every filter a weighted sum of contiguous arrays,
// along which the SIMD lanes run.

// Without traps, GCC inverts `x < 0 ? 0 : x` into a comparison that takes NEON seven instructions.
#if defined(__aarch64__) && __GNUC__ >= 12
#pragma GCC optimize("trapping-math")
#endif

#include "common/filters/filtered_lrelu.h"

#include "cpu/core/memory.h"
#include "cpu/filters/weighted_sum.h"

namespace cvops::cpu {
namespace {

constexpr int kTileRows = 64, kTileColumns = 512;  // measured on the upsampled grid
constexpr int kMaxTerms = 144;

// A thread's scratch buffers, and the stages that fill them.
template <typename A>
class Tile {
 public:
  explicit Tile(const FilteredRelu<A>& p)
      : p_(p),
        phases_(std::max(p.input.filter.factor, p.down.factor)),
        rows_(std::min(kTileRows / p.down.factor, p.height)),
        columns_(std::min(kTileColumns / p.down.factor, p.width)),
        length_(ceil_div(ceil_div(upsampled_size(columns_), phases_), kLanes<A>) * kLanes<A>),
        stride_(phases_ * length_),
        pixels_(max_input_rows() * 2 * (length_ + kMargin)),
        intermediate_(max_input_rows() * stride_),
        upsampled_(upsampled_size(rows_) * stride_),
        grad_(upsampled_size(rows_) * stride_) {}

  int columns() const { return columns_; }

  // Computes the tile of `result` whose corner is (top, left).
  void run(int64_t plane, int top, int left, bool is_backward, A* result) {
    const int rows = std::min(rows_, p_.height - top),
              columns = std::min(columns_, p_.width - left);
    const int down = p_.down.factor, count = upsampled_size(rows) * stride_;
    upsample(p_.input, plane, top * down, left * down, upsampled_size(rows), upsampled_.data());
    if (is_backward)
      upsample(p_.grad, plane, top * down, left * down, upsampled_size(rows), grad_.data());
    for (int i = 0; i < count; i += kLanes<A>) {
      const Vector<A> u = load(&upsampled_[i]);
      if (!is_backward) {
        store(&upsampled_[i], p_.activated(u));
      } else {
        const Vector<A> upstream = load(&grad_[i]);
        store(&upsampled_[i], p_.is_clamped(u) ? Vector<A>{}
                              : u < 0          ? upstream * p_.slope
                                               : upstream);
      }
    }
    for (int row = 0; row < rows; ++row)
      downsample(&upsampled_[row * down * stride_],
                 result + (plane * p_.height + top + row) * p_.width + left, columns);
  }

 private:
  static constexpr int kMargin = 8;

  // Returns how many upsampled rows or columns are needed for `count` results.
  int upsampled_size(int count) const { return (count - 1) * p_.down.factor + p_.down.length(); }
  int max_input_rows() const { return upsampled_size(rows_) / 2 + kMargin; }

  // Fills `rows` rows of the upsampled grid from (top, left). It first copies the source pixels to
  // `pixels_`, with the bias added and zeros outside the map.
  void upsample(const Upsampling<A>& s, int64_t plane, int top, int left, int rows, A* target) {
    const int up = s.filter.factor, parts = phases_ / up, part = length_ + kMargin;
    const int first_y = s.phase_at(top, s.top, up).pixel,
              first_x = s.phase_at(left, s.left, up).pixel;
    const int input_rows = s.phase_at(top + rows - 1, s.top, up).pixel + kTapsPerPhase - first_y;
    const A bias = s.bias ? s.bias[plane % p_.channels] : 0;
    std::fill_n(pixels_.data(), input_rows * parts * part, 0);
    const int begin = std::clamp(-first_x, 0, parts * part),
              end = std::clamp(s.width - first_x, 0, parts * part);
    for (int input_row = std::max(-first_y, 0);
         input_row < std::min(input_rows, s.height - first_y); ++input_row) {
      const A* source = static_cast<const A*>(s.maps) +
                        (plane * s.height + first_y + input_row) * s.width + first_x;
      A* staged_row = &pixels_[input_row * parts * part];
      if (parts == 1) {
        for (int x = begin; x < end; ++x) staged_row[x] = source[x] + bias;
      } else {
        for (int x = begin; x < end; ++x) staged_row[x % 2 * part + x / 2] = source[x] + bias;
      }
    }
    // Appends the terms that filter one input row along x, for one phase.
    const auto append_row_terms = [&](Term<A>* terms, int input_row, int phase, auto weight_of) {
      const auto [tap, pixel] = s.phase_at(left + phase, s.left, up);
      for (int m = 0, x = pixel - first_x; m < kTapsPerPhase; ++m, ++x)
        *terms++ = {&pixels_[(input_row * parts + x % parts) * part + x / parts],
                    weight_of(tap + up * m)};
      return terms;
    };
    Term<A> terms[kTapsPerPhase * kTapsPerPhase] = {};
    for (int phase = 0; phase < phases_ && !s.filter.is_2d; ++phase) {
      const Term<A>* last = append_row_terms(terms, 0, phase, s.filter);
      for (int input_row = 0; input_row < input_rows; ++input_row)
        weighted_sum(terms, last, input_row * parts * part,
                     &intermediate_[input_row * stride_ + phase * length_], length_);
    }
    for (int first = 0; first < up; ++first) {
      const auto y = s.phase_at(top + first, s.top, up);
      for (int phase = 0; phase < (s.filter.is_2d ? phases_ : 1); ++phase) {
        Term<A>* last = terms;
        for (int m = 0, input_row = y.pixel - first_y; m < kTapsPerPhase; ++m, ++input_row) {
          if (s.filter.is_2d) {
            last = append_row_terms(last, input_row, phase,
                                    [&](int x) { return s.filter(y.tap + up * m, x) * s.gain; });
          } else {
            *last++ = {&intermediate_[input_row * stride_], s.filter(y.tap + up * m) * s.gain};
          }
        }
        for (int row = first; row < rows; row += up) {
          weighted_sum(terms, last, row / up * (s.filter.is_2d ? parts * part : stride_),
                       target + row * stride_ + phase * length_,
                       s.filter.is_2d ? length_ : stride_);
        }
      }
    }
  }

  // Computes one row of results from the upsampled rows that start at `rows`.
  void downsample(const A* rows, A* target, int columns) {
    const ResamplingFilter<A>& f = p_.down;
    const int parts = phases_ / f.factor, bits = phases_ / 2;
    Term<A> terms[kMaxTerms];
    if (!f.is_2d) {
      for (int y = 0; y < f.length(); ++y) terms[y] = {rows + y * stride_, f(y)};
      weighted_sum(terms, terms + f.length(), 0, intermediate_.data(), stride_);
      rows = intermediate_.data();
    }
    for (int part = 0; part < parts; ++part) {
      Term<A>* last = terms;
      for (int y = 0; y < (f.is_2d ? f.length() : 1); ++y) {
        for (int t = 0, x = part * f.factor; t < f.length(); ++t, ++x)
          *last++ = {rows + y * stride_ + (x & (phases_ - 1)) * length_ + (x >> bits),
                     f.is_2d ? f(y, t) : f(t)};
      }
      weighted_sum(terms, last, 0, parts == 1 ? target : &pixels_[part * length_],
                   ceil_div(columns - part, parts));
    }
    for (int x = 0; x < columns && parts > 1; ++x) target[x] = pixels_[x % 2 * length_ + x / 2];
  }

  const FilteredRelu<A> p_;
  const int phases_, rows_, columns_, length_, stride_;
  const Buffer<A> pixels_, intermediate_, upsampled_, grad_;
};

// `input` is (N, C, H, W) and `bias` is (C). `filter_up` is (12) or (24), and `filter_down` is (12)
// or (12, 12). Without `grad`, `result` is the output, (N, C, H', W'). With `grad`, which has the
// output's shape, `result` is the input's gradient. All tensors are contiguous.
CVOPS_KERNEL(filtered_lrelu, const Context& context, Arg<kFloat32Or64, 4> input,
             Arg<kSame, 1> filter_up, Arg<kSame, 1, 2> filter_down, OptionalArg<kSame, 1> bias,
             OptionalArg<kSame, 4> grad, Arg<kSame, 4> result, FilteredReluOptions options) {
  if (result.numel() == 0) return;
  dispatch_working_type(input.dtype, [&](auto number) {
    using A = decltype(number);
    const auto p =
        FilteredRelu<A>::create(input, filter_up, filter_down, bias, grad, result, options);
    const int rows = kTileRows / p.down.factor;
    parallel_region(context, result.sizes[0] * p.channels, ceil_div(p.height, rows),
                    100 * result.numel(), [&](WorkQueue& queue) {
      Tile<A> tile(p);
      queue.for_each_range([&](int64_t plane, int64_t first, int64_t last) {
        for (; first < last; ++first) {
          for (int left = 0; left < p.width; left += tile.columns())
            tile.run(plane, first * rows, left, bool(grad), result.data<A>());
        }
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

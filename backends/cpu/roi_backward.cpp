// The gradients of every RoI op. A thread owns a line of channels of one plane and adds up its
// gradient in a slab, so there are no atomics, and results do not depend on the number of threads.
#include <optional>

#include "cpu/roi_largest.h"
#include "cpu/roi_sheet.h"
#include "cpu/roi_slab.h"

namespace cvops::cpu {
namespace {

template <typename T, typename Boxes>
class Backward {
 public:
  using A = Working<T>;
  static constexpr int kLine = Line<A>::kChannels;
  static constexpr bool kAverages = Boxes::Bin::kAverages, kBySheets = kHasSheets<Boxes>;

  Backward(const Context& context, const Tensor& input, const Boxes& boxes, const Tensor& grad)
      : context_(context),
        boxes_(boxes),
        shape_(boxes.shape),
        input_(input, shape_),
        grad_(grad.data<T>()),
        slices_(Slice::per_plane<A>(shape_)),
        work_(shape_.bins() * (kWorkOfABin + 16 * shape_.channels)),
        schedule_(context, boxes) {}

  void of_input(const Tensor& grad_input) const {
    const roi::Planes<T> target(grad_input, shape_);
    // A thread's channels are one stretch of memory unless channels are last.
    if (target.column_stride != 1) prepare_output<T>(context_, grad_input);
    std::optional<TapTable<Tap<A>, Boxes>> table;
    if constexpr (kAverages && !kBySheets) table.emplace(context_, boxes_, slices_);
    for_all_slices(work_ + grad_input.numel(), [&](WorkQueue& queue) {
      const Slab<A> sums(shape_, schedule_.footprint);
      std::optional<Slab<A>> values;
      if (!kAverages) values.emplace(shape_, schedule_.footprint);
      std::vector<Tap<A>> scratch;
      Sheet<Boxes, Line<A>> sheet(boxes_);
      queue.take([&](int64_t number, int64_t, int64_t) {
        const Slice slice = Slice::numbered<A>(number, shape_);
        sums.clear(slice.plane);
        if (values) values->read(input_, slice);
        for_each_run(slice, [&](const Run& run, const Line<A>* grad) {
          if constexpr (kBySheets) {
            sheet.spread(run, grad, sums.lines());
          } else if constexpr (kAverages) {
            spread(run, grad, *table, scratch, sums.data());
          } else {
            send_to_winners(run, grad, slice.channels, values->data(), sums.data());
          }
        });
        sums.write(target, slice);
      });
    });
  }

  // `terms` is (slices, bins, 2), and gets each slice's share as (x, y).
  void of_offset(const Tensor& terms) const {
    std::optional<TapTable<SlopeTap<A>, Boxes>> table;
    if constexpr (!kBySheets) table.emplace(context_, boxes_, slices_);
    for_all_slices(work_, [&](WorkQueue& queue) {
      const Slab<A> values(shape_, schedule_.footprint);
      std::vector<SlopeTap<A>> scratch;
      Sheet<Boxes, Line<A>> sheet(boxes_);
      queue.take([&](int64_t number, int64_t, int64_t) {
        const Slice slice = Slice::numbered<A>(number, shape_);
        A* shares = terms.data<A>() + number % slices_ * shape_.bins() * 2;
        values.read(input_, slice);
        for_each_run(slice, [&](const Run& run, const Line<A>* grad) {
          A* of_run = shares + run.first_number(shape_) * 2;
          if constexpr (kBySheets) {
            sheet.sum_slopes(run, values.lines(), grad, of_run);
          } else {
            sum_slopes(run, grad, *table, scratch, values.data(), of_run);
          }
        });
      });
    });
  }

 private:
  template <typename Body>
  void for_all_slices(int64_t work, const Body& body) const {
    in_parallel(context_, int64_t(shape_.planes()) * slices_, 1, work, body);
  }

  // visit(run, a line of the result's gradient for each of its bins)
  template <typename Visit>
  void for_each_run(Slice slice, const Visit& visit) const {
    Line<A> lines[Run::kLongest];
    if (slice.channels < kLine) {
      std::fill_n(lines, std::min(shape_.bins_a_box(), Run::kLongest), Line<A>{});
    }
    for (const Run* run = schedule_.begin(slice.plane); run < schedule_.end(slice.plane); ++run) {
      const T* source =
          grad_ +
          (int64_t(run->box) * shape_.channels + slice.first_channel) * shape_.bins_a_box() +
          run->first;
      copy_transposed(source, shape_.bins_a_box(), reinterpret_cast<A*>(lines), kLine,
                      slice.channels, run->count);
      visit(*run, lines);
    }
  }

  CVOPS_NOINLINE void spread(const Run& run, const Line<A>* grad,
                             const TapTable<Tap<A>, Boxes>& table, std::vector<Tap<A>>& scratch,
                             A* sums) const {
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      const auto taps = table.of(run, i, row, column, scratch);
      const Line<A> line = grad[i];
      for (const Tap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        A* pixel = sums + int64_t(tap->pixel) * kLine;
        Line<A> sum = Line<A>::from(pixel);
        sum.add(line, tap->weight);
        sum.write_to(pixel);
      }
    });
  }

  // The winners are found again, which costs about as much as to store and load them.
  CVOPS_NOINLINE void send_to_winners(const Run& run, const Line<A>* grad, int channels,
                                      const A* values, A* sums) const {
    const Pixels<A> pixels{values, kLine, shape_.width};
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      const auto bin = boxes_.bin(run.box, row, column);
      Largest<Line<A>>::of(bin, pixels).send(bin, grad[i], channels, sums);
    });
  }

  CVOPS_NOINLINE void sum_slopes(const Run& run, const Line<A>* grad,
                                 const TapTable<SlopeTap<A>, Boxes>& table,
                                 std::vector<SlopeTap<A>>& scratch, const A* values,
                                 A* shares) const {
    const Pixels<A> pixels{values, kLine, shape_.width};
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      const auto taps = table.of(run, i, row, column, scratch);
      Line<A> by_x{}, by_y{};
      for (const SlopeTap<A>* tap = taps.begin; tap < taps.end; ++tap) {
        const Line<A> line = pixels[tap->pixel];
        by_x.add(line, tap->by_x), by_y.add(line, tap->by_y);
      }
      A totals[4] = {};
      const Vector<A> products[4] = {by_x.times(grad[i]), by_y.times(grad[i])};
      add_lane_sums<A>(products, totals);
      shares[2 * i] = totals[0], shares[2 * i + 1] = totals[1];
    });
  }

  const Context& context_;
  const Boxes& boxes_;
  const roi::Shape shape_;
  const roi::Planes<const T> input_;
  const T* const grad_;
  const int slices_;
  const int64_t work_;
  const Schedule schedule_;
};

void roi_backward(const Context& context, const Tensor& input, const Tensor& rois,
                  const Tensor& offset, const Numbers& options, const Tensor& grad,
                  const Tensor& grad_input, const Tensor& terms) {
  roi::with_boxes(input, rois, offset, options, [&](auto value, const auto& boxes) {
    using Boxes = std::decay_t<decltype(boxes)>;
    const Backward<decltype(value), Boxes> backward(context, input, boxes, grad);
    if (grad_input) backward.of_input(grad_input);
    if constexpr (Boxes::kMovable) {
      if (terms) backward.of_offset(terms);
    }
  });
}
CVOPS_KERNEL(roi_backward);

}  // namespace
}  // namespace cvops::cpu

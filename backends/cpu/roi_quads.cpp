// RoI ops on a few channels, as of an image or a mask, where the geometry takes most of the time.
// A thread copies four channels of a whole image, and keeps no list of bins or of taps.
#include <optional>

#include "cpu/roi_largest.h"
#include "cpu/roi_quad_map.h"
#include "cpu/roi_sheet.h"

namespace cvops::cpu {
namespace {

template <typename T, typename Boxes>
class ByQuads {
 public:
  ByQuads(const Context& context, const Tensor& input, const Boxes& boxes)
      : context_(context),
        boxes_(boxes),
        shape_(boxes.shape),
        input_(input, shape_),
        slices_(QuadSlice::per_image(shape_)),
        work_(shape_.bins() * kWorkOfABin * slices_ / 4 + input.numel()),
        of_images_(shape_.images) {
    for (int box = 0; box < shape_.boxes; ++box) {
      const int image = boxes.bin(box, 0, 0).plane;
      if (image < 0) throw std::invalid_argument("a box names no image");
      of_images_[image].push_back(box);
    }
  }

  // With fewer slices than threads, the boxes of a slice are shared out too.
  void pool(T* output) const {
    const int shares = context_.threads;
    in_parallel(context_, int64_t(shape_.images) * slices_, shares, work_, [&](WorkQueue& queue) {
      const QuadMap values(shape_);
      Sheet<Boxes, Quad> sheet(boxes_);
      queue.take([&](int64_t number, int64_t first, int64_t last) {
        const QuadSlice slice = QuadSlice::numbered(number, shape_);
        const int64_t count = of_images_[slice.image].size();
        first = first * count / shares, last = last * count / shares;
        if (first < last) values.read(input_, slice);
        for_each_run(slice.image, first, last, [&](const Run& run) {
          Quad results[Run::kLongest];
          if constexpr (kAverages) {
            sheet.pool(run, values.data(), results);
          } else {
            take_largest(run, values, results);
          }
          slice.bins_of(output, shape_, run.box, run.first).write(results, run.count);
        });
      });
    });
  }

  // A thread owns a slice of the gradient, so results do not depend on the number of threads.
  void of_input(const T* grad, const roi::Planes<T>& target) const {
    in_parallel(context_, int64_t(shape_.images) * slices_, 1, work_, [&](WorkQueue& queue) {
      const QuadMap sums(shape_);
      std::optional<QuadMap> values;
      if (!kAverages) values.emplace(shape_);
      Sheet<Boxes, Quad> sheet(boxes_);
      queue.take([&](int64_t number, int64_t, int64_t) {
        const QuadSlice slice = QuadSlice::numbered(number, shape_);
        sums.clear();
        if (values) values->read(input_, slice);
        for_each_gradient(grad, slice, [&](const Run& run, const Quad* grads) {
          if constexpr (kAverages) {
            sheet.spread(run, grads, sums.data());
          } else {
            send_to_winners(run, grads, slice.channels, *values, sums.data());
          }
        });
        sums.write(target, slice);
      });
    });
  }

  // `terms` is (slices, bins, 2), and gets each slice's share as (x, y).
  void of_offset(const T* grad, float* terms) const {
    in_parallel(context_, int64_t(shape_.images) * slices_, 1, work_, [&](WorkQueue& queue) {
      const QuadMap values(shape_);
      Sheet<Boxes, Quad> sheet(boxes_);
      queue.take([&](int64_t number, int64_t, int64_t) {
        const QuadSlice slice = QuadSlice::numbered(number, shape_);
        values.read(input_, slice);
        for_each_gradient(grad, slice, [&](const Run& run, const Quad* grads) {
          const int64_t first = number % slices_ * shape_.bins() + run.first_number(shape_);
          sheet.sum_slopes(run, values.data(), grads, terms + 2 * first);
        });
      });
    });
  }

 private:
  static constexpr bool kAverages = Boxes::Bin::kAverages;

  // For the image's boxes from `first` up to `last`.
  template <typename Visit>
  void for_each_run(int image, int64_t first, int64_t last, const Visit& visit) const {
    for (int64_t i = first; i < last; ++i) {
      for (int bin = 0; bin < shape_.bins_a_box(); bin += Run::kLongest) {
        visit(Run{image, of_images_[image][i], bin,
                  std::min(shape_.bins_a_box() - bin, Run::kLongest)});
      }
    }
  }

  // visit(run, a quad of the result's gradient for each of its bins)
  template <typename Visit>
  void for_each_gradient(const T* grad, QuadSlice slice, const Visit& visit) const {
    for_each_run(slice.image, 0, of_images_[slice.image].size(), [&](const Run& run) {
      Quad grads[Run::kLongest];
      slice.bins_of(grad, shape_, run.box, run.first).read(grads, run.count);
      visit(run, grads);
    });
  }

  CVOPS_NOINLINE void take_largest(const Run run, const QuadMap& values,
                                   Quad* __restrict results) const {
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      results[i] = Largest<Quad>::of(boxes_.bin(run.box, row, column), values).or_zeros();
    });
  }

  CVOPS_NOINLINE void send_to_winners(const Run run, const Quad* grads, int channels,
                                      const QuadMap& values, Quad* __restrict sums) const {
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      const auto bin = boxes_.bin(run.box, row, column);
      Largest<Quad>::of(bin, values).send(bin, grads[i], channels, reinterpret_cast<float*>(sums));
    });
  }

  const Context& context_;
  const Boxes& boxes_;
  const roi::Shape shape_;
  const roi::Planes<const T> input_;
  const int slices_;
  const int64_t work_;
  std::vector<std::vector<int>> of_images_;
};

// Calls body(a value of the map's type, its boxes, their ByQuads).
template <typename Body>
void with_quads(const Context& context, const Tensor& input, const Tensor& rois,
                const Tensor& offset, const Numbers& options, const Body& body) {
  roi::with_boxes(input, rois, offset, options, [&](auto value, const auto& boxes) {
    using T = decltype(value);
    using Boxes = std::decay_t<decltype(boxes)>;
    if constexpr (std::is_same_v<T, double> ||
                  std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
      throw std::invalid_argument("float64 and position-sensitive pooling go by lines");
    } else {
      body(value, boxes, ByQuads<T, Boxes>(context, input, boxes));
    }
  });
}

void roi_forward_by_quads(const Context& context, const Tensor& input, const Tensor& rois,
                          const Tensor& offset, const Numbers& options, const Tensor& output) {
  with_quads(context, input, rois, offset, options, [&](auto value, auto&, const auto& kernel) {
    prepare_output<decltype(value)>(context, output);
    kernel.pool(output.data<decltype(value)>());
  });
}
CVOPS_KERNEL(roi_forward_by_quads);

void roi_backward_by_quads(const Context& context, const Tensor& input, const Tensor& rois,
                           const Tensor& offset, const Numbers& options, const Tensor& grad,
                           const Tensor& grad_input, const Tensor& terms) {
  with_quads(context, input, rois, offset, options,
             [&](auto value, auto& boxes, const auto& kernel) {
    using T = decltype(value);
    if (grad_input) kernel.of_input(grad.data<T>(), {grad_input, boxes.shape});
    if constexpr (std::decay_t<decltype(boxes)>::kMovable) {
      if (terms) kernel.of_offset(grad.data<T>(), terms.data<float>());
    }
  });
}
CVOPS_KERNEL(roi_backward_by_quads);

}  // namespace
}  // namespace cvops::cpu

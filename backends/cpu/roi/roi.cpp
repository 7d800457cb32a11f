// Every RoI op and its gradients; common/roi/README.md is the map. A thread copies a slice of the
// input into a slab, and visits all its plane's bins. It owns the same slice of the gradient, so
// there are no atomics, and results do not depend on the number of threads.
#include <memory>
#include <optional>

#include "common/roi/offset_gradient.h"
#include "cpu/roi/largest.h"
#include "cpu/roi/sheet.h"
#include "cpu/roi/slab.h"

namespace cvops::cpu {
namespace {

// Up to this many channels, quads are faster than a line that is mostly empty.
constexpr int kFewChannels = 8;
// Of a channels-last map, as many as a thread pools at once.
constexpr int kChannelsInPlace = 256;

// What both passes settle before they start.
template <typename A>
class Pass {
 public:
  Pass(const Context& context, const Tensor& input, const roi::Problem& given)
      : context_(context),
        turns_(given.shape_of_turns().numel()),
        problem_(with_turns(given)),
        shape_(given.shape),
        input_(input, shape_),
        depth_(by_quads() ? Quad::kChannels : kLine),
        slices_(ceil_div(shape_.channels, depth_)),
        tasks_(int64_t(shape_.planes()) * slices_),
        work_(shape_.bins() * (kWorkOfABin + 16 * shape_.channels)),
        schedule_(context, problem_) {}

  void pool(const Tensor& output) const {
    if (!problem_.settings.is_level) prepare_output(context_, output);  // which writes in it
    const bool in_place = std::is_same_v<A, float> && input_.channel_stride == 1 &&
                          shape_.channels >= kLine &&
                          input_.row_stride == input_.column_stride * shape_.width;
    if (in_place) return pool_in_place(output);
    const auto pooling = choose_pooling({slices_, 0});
    tasks_ < context_.threads ? pool_from_shared_slabs(*pooling, output)
                              : pool_from_own_slabs(*pooling, output);
  }

  void differentiate(const Tensor& grad, const Tensor& grad_input,
                     const Tensor& grad_offset) const {
    const auto pooling = choose_pooling({grad_input ? slices_ : 0, grad_offset ? slices_ : 0});
    if (grad_input) of_input(*pooling, grad, grad_input);
    if (grad_offset) of_offset(*pooling, grad, grad_offset);
  }

 private:
  static constexpr int kLine = Line<A>::kChannels;

  struct alignas(kCacheLine) LinesOfARun {
    A values[Run::kLongest * kLine];
  };

  roi::Problem with_turns(roi::Problem problem) const {
    auto* turns = reinterpret_cast<roi::Turn<A>*>(turns_.data());
    for (int box = 0; problem.settings.kind == roi::Kind::rotated && box < problem.shape.boxes;
         ++box) {
      turns[box] = roi::Turn<A>(problem.rois.data<A>()[int64_t(box) * 6 + 5]);
    }
    problem.turns = turns;
    return problem;
  }

  bool by_quads() const {
    return std::is_same_v<A, float> && shape_.channels <= kFewChannels &&
           problem_.settings.kind != roi::Kind::position_sensitive;
  }

  std::unique_ptr<Pooling<A>> choose_pooling(Uses uses, bool in_place = false) const {
    Pooling<A>* chosen = nullptr;
    roi::with_boxes<A>(problem_, [&](const auto& boxes) {
      using Boxes = std::decay_t<decltype(boxes)>;
      const auto choose_for = [&](auto channels) {
        if constexpr (!Boxes::Bin::kAverages) {
          chosen = new ByWinners<Boxes, decltype(channels)>(boxes);
        } else if constexpr (kHasSheets<Boxes>) {
          if (!in_place) chosen = new BySheets<Boxes, decltype(channels)>(problem_);
        }
      };
      if constexpr (std::is_same_v<A, float>) {
        if (by_quads()) return choose_for(Quad{});
      }
      choose_for(Line<A>{});
    });
    return std::unique_ptr<Pooling<A>>(chosen ? chosen : new ByTaps<A>(context_, problem_, uses));
  }

  Slice slice(int64_t task) const { return Slice::numbered(task, shape_, depth_); }
  Slab<A> new_slab() const { return {shape_, schedule_.footprint, depth_}; }

  // ---- The result

  // A plane's runs come in as many shares as there are threads.
  void pool_shares(const Pooling<A>& pooling, const Slab<A>& slab, Slice slice, int64_t first,
                   int64_t last, const Tensor& output) const {
    const Run* runs = schedule_.begin(slice.plane);
    const int64_t count = schedule_.end(slice.plane) - runs;
    LinesOfARun results;
    for (int64_t i = first * count / context_.threads; i < last * count / context_.threads; ++i) {
      pooling.pool(runs[i], slab.data(), results.values);
      write(results.values, depth_, slice.bins_of(output, shape_, runs[i]), runs[i].count);
    }
  }

  void read_rows(const Slab<A>& slab, Slice slice, int first, int last) const {
    if (schedule_.begin(slice.plane) < schedule_.end(slice.plane))
      slab.read(input_, slice, first, last);
  }

  void pool_from_own_slabs(const Pooling<A>& pooling, const Tensor& output) const {
    in_parallel(context_, tasks_, context_.threads, work_, [&](WorkQueue& queue) {
      const Slab<A> slab = new_slab();
      queue.take([&](int64_t task, int64_t first, int64_t last) {
        read_rows(slab, slice(task), 0, shape_.height);
        pool_shares(pooling, slab, slice(task), first, last, output);
      });
    });
  }

  // With fewer slices than threads, each thread would copy a whole one for a few of its bins.
  void pool_from_shared_slabs(const Pooling<A>& pooling, const Tensor& output) const {
    std::vector<Slab<A>> slabs;
    for (int64_t task = 0; task < tasks_; ++task) slabs.push_back(new_slab());
    in_parallel(context_, tasks_, shape_.height, work_, [&](WorkQueue& queue) {
      queue.take([&](int64_t task, int first, int last) {
        read_rows(slabs[task], slice(task), first, last);
      });
    });
    in_parallel(context_, tasks_, context_.threads, work_, [&](WorkQueue& queue) {
      queue.take([&](int64_t task, int64_t first, int64_t last) {
        pool_shares(pooling, slabs[task], slice(task), first, last, output);
      });
    });
  }

  void pool_in_place(const Tensor& output) const {
    const auto pooling = choose_pooling({ceil_div(shape_.channels, kChannelsInPlace), 0}, true);
    const Run* runs = schedule_.begin(0);
    in_parallel(context_, schedule_.begin(shape_.planes()) - runs, 1, work_, [&](WorkQueue& queue) {
      const Buffer<A> results(std::min(shape_.bins_a_box(), Run::kLongest) * kChannelsInPlace);
      queue.take([&](int64_t i, int64_t, int64_t) {
        for (int next = 0; next < shape_.channels; next += kChannelsInPlace) {
          const int first = std::min(next, shape_.channels - kLine);
          const Slice slice{runs[i].plane, first,
                            std::min(shape_.channels - first, kChannelsInPlace)};
          pooling->pool_in_place(runs[i], slice.row_of(input_, 0, 0), results.data());
          write(results.data(), slice.channels, slice.bins_of(output, shape_, runs[i]),
                runs[i].count);
        }
      });
    });
  }

  // ---- The gradients

  // visit(run, a line of the result's gradient for each of its bins)
  template <typename Visit>
  void for_each_run(const Tensor& grad, Slice slice, const Visit& visit) const {
    LinesOfARun grads;
    for (const Run* run = schedule_.begin(slice.plane); run < schedule_.end(slice.plane); ++run) {
      read(slice.bins_of(grad, shape_, *run), grads.values, depth_, run->count);
      visit(*run, grads.values);
    }
  }

  void of_input(const Pooling<A>& pooling, const Tensor& grad, const Tensor& grad_input) const {
    const roi::Map target(grad_input, shape_);
    // A thread's channels are one stretch of memory unless channels are last.
    if (target.column_stride != 1) prepare_output(context_, grad_input);
    in_parallel(context_, tasks_, 1, work_ + grad_input.numel(), [&](WorkQueue& queue) {
      std::optional<Slab<A>> sums, values;
      queue.take([&](int64_t task, int64_t, int64_t) {
        const Slice own = slice(task);
        if (!sums) sums.emplace(new_slab());
        if (!values && !problem_.settings.averages()) values.emplace(new_slab());
        sums->clear(own.plane);
        if (values) read_rows(*values, own, 0, shape_.height);
        for_each_run(grad, own, [&](const Run& run, const A* grads) {
          pooling.spread(run, values ? values->data() : nullptr, grads, own.channels, sums->data());
        });
        sums->write(target, own);
      });
    });
  }

  void of_offset(const Pooling<A>& pooling, const Tensor& grad, const Tensor& grad_offset) const {
    const Buffer<A> room(int64_t(slices_) * shape_.bins() * 2);
    const Tensor terms = Tensor::dense(grad_offset.dtype, {slices_, shape_.bins(), 2}, room.data());
    in_parallel(context_, tasks_, 1, work_, [&](WorkQueue& queue) {
      std::optional<Slab<A>> values;
      queue.take([&](int64_t task, int64_t, int64_t) {
        if (!values) values.emplace(new_slab());
        read_rows(*values, slice(task), 0, shape_.height);
        A* of_slice = &room[task % slices_ * terms.strides[0]];
        for_each_run(grad, slice(task), [&](const Run& run, const A* grads) {
          pooling.sum_slopes(run, values->data(), grads, of_slice + 2 * run.first_number(shape_));
        });
      });
    });
    const roi::OffsetGradient<A> gradient(shape_, terms, grad_offset);
    in_parallel(context_, 1, gradient.size, 4 * terms.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t, int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) gradient.write(i);
      });
    });
  }

  const Context& context_;
  const Buffer<A> turns_;
  const roi::Problem problem_;
  const roi::Shape shape_;
  const roi::Map input_;
  const int depth_, slices_;
  const int64_t tasks_, work_;
  const Schedule schedule_;
};

CVOPS_KERNEL(roi_forward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> output, roi::Options options) {
  with_working_type(input.dtype, [&](auto number) {
    Pass<decltype(number)>(context, input, {input, rois, offset, options}).pool(output);
  });
}

CVOPS_KERNEL(roi_backward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> grad, OptionalArg<kSame, 4> grad_input,
             OptionalArg<kWorking, 4> grad_offset, roi::Options options) {
  with_working_type(input.dtype, [&](auto number) {
    const Pass<decltype(number)> pass(context, input, {input, rois, offset, options});
    pass.differentiate(grad, grad_input, grad_offset);
  });
}

}  // namespace
}  // namespace cvops::cpu

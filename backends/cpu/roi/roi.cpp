// The CPU's forward and backward kernels for every op in common/roi/boxes.h. See
// common/roi/README.md for an overview.
//
// A task is one slice of channels of one plane. A thread packs that slice into a channels-last
// buffer, and then pools every bin that reads the plane, with one channel in each SIMD lane. In the
// backward pass the thread owns the same slice of the input's gradient. So it needs no atomics, and
// the results do not depend on the number of threads.
#include <memory>
#include <optional>

#include "common/roi/offset_gradient.h"
#include "cpu/roi/max_pooling.h"
#include "cpu/roi/packed_slice.h"
#include "cpu/roi/vectorized_average.h"

namespace cvops::cpu {
namespace {

// Up to this many channels, FourChannels is faster than a ChannelVector that is mostly padding.
constexpr int kFewChannels = 8;
// How many channels a thread pools at once when it reads a channels-last map in place.
constexpr int kChannelsInPlace = 256;

// One forward or backward pass. The constructor does the planning that both need.
template <typename A>
class Pass {
 public:
  Pass(const Context& context, const Tensor& input, const roi::Problem& given)
      : context_(context),
        rotations_(given.shape_of_rotations().numel()),
        problem_(with_rotations(given)),
        shape_(given.shape),
        input_(input, shape_),
        slice_channels_(uses_four_channels() ? FourChannels::kChannels : kVectorChannels),
        slices_(ceil_div(shape_.channels, slice_channels_)),
        tasks_(int64_t(shape_.planes()) * slices_),
        work_(shape_.bins() * (kWorkPerBin + 16 * shape_.channels)),
        schedule_(context, problem_) {}

  void pool(const Tensor& output) const {
    // prefault_output writes to the output, which would destroy the results of other pyramid
    // levels.
    if (!problem_.settings.is_level) prefault_output(context_, output);
    const bool in_place = std::is_same_v<A, float> && input_.channel_stride == 1 &&
                          shape_.channels >= kVectorChannels &&
                          input_.row_stride == input_.column_stride * shape_.width;
    if (in_place) return pool_in_place(output);
    const auto pooling = choose_pooling({slices_, 0});
    tasks_ < context_.threads ? pool_from_shared_copies(*pooling, output)
                              : pool_from_private_copies(*pooling, output);
  }

  void differentiate(const Tensor& grad, const Tensor& grad_input,
                     const Tensor& grad_offset) const {
    const auto pooling = choose_pooling({grad_input ? slices_ : 0, grad_offset ? slices_ : 0});
    if (grad_input) input_gradient(*pooling, grad, grad_input);
    if (grad_offset) offset_gradient(*pooling, grad, grad_offset);
  }

 private:
  static constexpr int kVectorChannels = ChannelVector<A>::kChannels;

  struct alignas(kCacheLine) RangeVectors {
    A values[BinRange::kMaxBins * kVectorChannels];
  };

  roi::Problem with_rotations(roi::Problem problem) const {
    auto* rotations = reinterpret_cast<roi::Rotation<A>*>(rotations_.data());
    for (int box = 0; problem.settings.kind == roi::Kind::rotated && box < problem.shape.boxes;
         ++box) {
      rotations[box] = roi::Rotation<A>(problem.rois.data<A>()[int64_t(box) * 6 + 5]);
    }
    problem.rotations = rotations;
    return problem;
  }

  bool uses_four_channels() const {
    return std::is_same_v<A, float> && shape_.channels <= kFewChannels &&
           !problem_.settings.is_position_sensitive();
  }

  std::unique_ptr<Pooling<A>> choose_pooling(UseCounts uses, bool in_place = false) const {
    Pooling<A>* chosen = nullptr;
    roi::with_boxes<A>(problem_, [&](const auto& boxes) {
      using Boxes = std::decay_t<decltype(boxes)>;
      const auto choose_for = [&](auto channels) {
        if constexpr (!Boxes::Bin::kAverages) {
          chosen = new MaxPooling<Boxes, decltype(channels)>(boxes);
        } else if constexpr (kVectorizesBins<Boxes>) {
          if (!in_place) chosen = new VectorizedAveragePooling<Boxes, decltype(channels)>(problem_);
        }
      };
      if constexpr (std::is_same_v<A, float>) {
        if (uses_four_channels()) return choose_for(FourChannels{});
      }
      choose_for(ChannelVector<A>{});
    });
    return std::unique_ptr<Pooling<A>>(chosen ? chosen
                                              : new TapListPooling<A>(context_, problem_, uses));
  }

  ChannelSlice slice(int64_t task) const {
    return ChannelSlice::numbered(task, shape_, slice_channels_);
  }
  PackedSlice<A> new_packed_slice() const { return {shape_, schedule_.footprint, slice_channels_}; }

  // ---- The forward pass

  // A plane's ranges are divided into one chunk per thread. This pools chunks [first, last).
  void pool_chunks(const Pooling<A>& pooling, const PackedSlice<A>& packed, ChannelSlice slice,
                   int64_t first, int64_t last, const Tensor& output) const {
    const BinRange* ranges = schedule_.begin(slice.plane);
    const int64_t count = schedule_.end(slice.plane) - ranges;
    RangeVectors results;
    for (int64_t i = first * count / context_.threads; i < last * count / context_.threads; ++i) {
      pooling.pool(ranges[i], packed.data(), results.values);
      write(results.values, slice_channels_, slice.bins_of(output, shape_, ranges[i]),
            ranges[i].count);
    }
  }

  void read_rows(const PackedSlice<A>& packed, ChannelSlice slice, int first, int last) const {
    if (schedule_.begin(slice.plane) < schedule_.end(slice.plane))
      packed.read(input_, slice, first, last);
  }

  void pool_from_private_copies(const Pooling<A>& pooling, const Tensor& output) const {
    parallel_region(context_, tasks_, context_.threads, work_, [&](WorkQueue& queue) {
      const PackedSlice<A> packed = new_packed_slice();
      queue.for_each_range([&](int64_t task, int64_t first, int64_t last) {
        read_rows(packed, slice(task), 0, shape_.height);
        pool_chunks(pooling, packed, slice(task), first, last, output);
      });
    });
  }

  // With fewer slices than threads, each thread would pack a whole slice for only a few bins. So
  // the threads first pack all slices together, and then share them.
  void pool_from_shared_copies(const Pooling<A>& pooling, const Tensor& output) const {
    std::vector<PackedSlice<A>> packed_slices;
    for (int64_t task = 0; task < tasks_; ++task) packed_slices.push_back(new_packed_slice());
    parallel_region(context_, tasks_, shape_.height, work_, [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t task, int first, int last) {
        read_rows(packed_slices[task], slice(task), first, last);
      });
    });
    parallel_region(context_, tasks_, context_.threads, work_, [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t task, int64_t first, int64_t last) {
        pool_chunks(pooling, packed_slices[task], slice(task), first, last, output);
      });
    });
  }

  // A channels-last map needs no packing, so the threads divide the ranges among themselves.
  void pool_in_place(const Tensor& output) const {
    const auto pooling = choose_pooling({ceil_div(shape_.channels, kChannelsInPlace), 0}, true);
    const BinRange* ranges = schedule_.begin(0);
    parallel_region(context_, schedule_.begin(shape_.planes()) - ranges, 1, work_,
                    [&](WorkQueue& queue) {
      const Buffer<A> results(std::min(shape_.bins_per_box(), BinRange::kMaxBins) *
                              kChannelsInPlace);
      queue.for_each_range([&](int64_t i, int64_t, int64_t) {
        for (int next = 0; next < shape_.channels; next += kChannelsInPlace) {
          const int first = std::min(next, shape_.channels - kVectorChannels);
          const ChannelSlice slice{ranges[i].plane, first,
                                   std::min(shape_.channels - first, kChannelsInPlace)};
          pooling->pool_in_place(ranges[i], slice.row_of(input_, 0, 0), results.data());
          write(results.data(), slice.channels, slice.bins_of(output, shape_, ranges[i]),
                ranges[i].count);
        }
      });
    });
  }

  // ---- The backward pass

  // Calls visit(range, grads), where `grads` holds the output's gradient as one vector per bin.
  template <typename Visit>
  void for_each_range(const Tensor& grad, ChannelSlice slice, const Visit& visit) const {
    RangeVectors grads;
    for (const BinRange* range = schedule_.begin(slice.plane); range < schedule_.end(slice.plane);
         ++range) {
      read(slice.bins_of(grad, shape_, *range), grads.values, slice_channels_, range->count);
      visit(*range, grads.values);
    }
  }

  void input_gradient(const Pooling<A>& pooling, const Tensor& grad,
                      const Tensor& grad_input) const {
    const roi::FeatureMap target(grad_input, shape_);
    // Only in a channels-last gradient do the threads' writes interleave within the same pages.
    if (target.column_stride != 1) prefault_output(context_, grad_input);
    parallel_region(context_, tasks_, 1, work_ + grad_input.numel(), [&](WorkQueue& queue) {
      std::optional<PackedSlice<A>> sums, values;
      queue.for_each_range([&](int64_t task, int64_t, int64_t) {
        const ChannelSlice current = slice(task);
        if (!sums) sums.emplace(new_packed_slice());
        if (!values && !problem_.settings.averages()) values.emplace(new_packed_slice());
        sums->clear(current.plane);
        if (values) read_rows(*values, current, 0, shape_.height);
        for_each_range(grad, current, [&](const BinRange& range, const A* grads) {
          pooling.backward_input(range, values ? values->data() : nullptr, grads, current.channels,
                                 sums->data());
        });
        sums->write(target, current);
      });
    });
  }

  void offset_gradient(const Pooling<A>& pooling, const Tensor& grad,
                       const Tensor& grad_offset) const {
    const Buffer<A> scratch(int64_t(slices_) * shape_.bins() * 2);
    const Tensor terms =
        Tensor::dense(grad_offset.dtype, {slices_, shape_.bins(), 2}, scratch.data());
    parallel_region(context_, tasks_, 1, work_, [&](WorkQueue& queue) {
      std::optional<PackedSlice<A>> values;
      queue.for_each_range([&](int64_t task, int64_t, int64_t) {
        if (!values) values.emplace(new_packed_slice());
        read_rows(*values, slice(task), 0, shape_.height);
        A* slice_terms = &scratch[task % slices_ * terms.strides[0]];
        for_each_range(grad, slice(task), [&](const BinRange& range, const A* grads) {
          pooling.backward_offset(range, values->data(), grads,
                                  slice_terms + 2 * range.first_number(shape_));
        });
      });
    });
    const roi::OffsetGradient<A> gradient(shape_, terms, grad_offset);
    parallel_region(context_, 1, gradient.size, 4 * terms.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) gradient.write(i);
      });
    });
  }

  const Context& context_;
  const Buffer<A> rotations_;
  const roi::Problem problem_;
  const roi::Shape shape_;
  const roi::FeatureMap input_;
  const int slice_channels_, slices_;
  const int64_t tasks_, work_;
  const Schedule schedule_;
};

// `input` is (N, C, H, W), with any strides. The other tensors are contiguous: `rois` is (K, 5), or
// (K, 6) if rotated, `offset` is (K, 2 * classes, rows of parts, columns of parts), and `output` is
// (K, C / regions, ph, pw).
CVOPS_KERNEL(roi_forward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> output, roi::Options options) {
  dispatch_working_type(input.dtype, [&](auto number) {
    Pass<decltype(number)>(context, input, {input, rois, offset, options}).pool(output);
  });
}

// The first three tensors are as in roi_forward. `grad` has the output's shape and `grad_input` the
// input's, and each is contiguous or channels-last. With several classes, `grad` must be
// contiguous. `grad_offset` is laid out as `offset` is. The gradients need not be zeroed.
CVOPS_KERNEL(roi_backward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> grad, OptionalArg<kSame, 4> grad_input,
             OptionalArg<kWorking, 4> grad_offset, roi::Options options) {
  dispatch_working_type(input.dtype, [&](auto number) {
    const Pass<decltype(number)> pass(context, input, {input, rois, offset, options});
    pass.differentiate(grad, grad_input, grad_offset);
  });
}

}  // namespace
}  // namespace cvops::cpu

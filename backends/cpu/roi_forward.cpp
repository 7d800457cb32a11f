// The result of every RoI op. A thread takes a line of channels of one plane, moves the pixels in
// use into a slab with channels innermost, and pools all that plane's bins from it.
#include "cpu/roi_largest.h"
#include "cpu/roi_sheet.h"
#include "cpu/roi_slab.h"

namespace cvops::cpu {
namespace {

template <typename A, typename Source>
CVOPS_INLINE Line<A> weighted_sum(const Tap<A>* tap, const Tap<A>* end, const Source& pixels) {
  Line<A> even{}, odd{};
  for (; tap + 1 < end; tap += 2) {
    even.add(pixels[tap[0].pixel], tap[0].weight);
    odd.add(pixels[tap[1].pixel], tap[1].weight);
  }
  if (tap < end) even.add(pixels[tap->pixel], tap->weight);
  return even + odd;
}

template <typename T, typename Boxes>
class Forward {
 public:
  using A = Working<T>;
  static constexpr int kLine = Line<A>::kChannels;

  Forward(const Context& context, const Tensor& input, const Boxes& boxes, const Tensor& output)
      : context_(context),
        boxes_(boxes),
        shape_(boxes.shape),
        planes_(input, shape_),
        output_(output.data<T>()),
        in_place_(planes_.channel_stride == 1 && shape_.channels >= kLine &&
                  planes_.row_stride == planes_.column_stride * shape_.width),
        slices_(Slice::per_plane<A>(shape_)),
        work_(shape_.bins() * (kWorkOfABin + 16 * shape_.channels)),
        schedule_(context, boxes),
        taps_(table_for(context, boxes, uses_of_taps())) {}

  void run() const { in_place_ ? pool_in_place() : pool_from_slabs(); }

 private:
  // Of a channels-last map, as many as a thread pools at once.
  static constexpr int kChannelsInPlace = 256;

  struct Scratch {
    Scratch(const roi::Shape& shape, int channels)
        : results(std::min(shape.bins_a_box(), Run::kLongest) * channels) {}
    Buffer<A> results;
    std::vector<Tap<A>> taps;
  };

  int uses_of_taps() const {
    if (in_place_) return ceil_div(shape_.channels, kChannelsInPlace);
    return kHasSheets<Boxes> ? 0 : slices_;
  }

  static auto table_for(const Context& context, const Boxes& boxes, int uses) {
    if constexpr (Boxes::Bin::kAverages) {
      return TapTable<Tap<A>, Boxes>(context, boxes, uses);
    } else {
      return nullptr;
    }
  }

  void pool_from_slabs() const {
    // With fewer slices than threads, the bins of a slice are shared out too.
    const int shares = context_.threads;
    in_parallel(context_, int64_t(shape_.planes()) * slices_, shares, work_, [&](WorkQueue& queue) {
      const Slab<A> slab(shape_, schedule_.footprint);
      Scratch scratch(shape_, kLine);
      Sheet<Boxes, Line<A>> sheet(boxes_);
      queue.take([&](int64_t number, int64_t first, int64_t last) {
        const Slice slice = Slice::numbered<A>(number, shape_);
        const Run* runs = schedule_.begin(slice.plane);
        const int64_t count = schedule_.end(slice.plane) - runs;
        first = first * count / shares, last = last * count / shares;
        if (first < last) slab.read(planes_, slice);
        for (int64_t i = first; i < last; ++i) {
          if constexpr (kHasSheets<Boxes>) {
            A* results = scratch.results.data();
            sheet.pool(runs[i], slab.lines(), reinterpret_cast<Line<A>*>(results));
            write(runs[i], results, kLine, slice.first_channel, slice.channels);
          } else {
            pool<true>(runs[i], slab.data(), kLine, slice.first_channel, slice.channels, scratch);
          }
        }
      });
    });
  }

  void pool_in_place() const {
    const Run* runs = schedule_.begin(0);
    in_parallel(context_, schedule_.begin(shape_.planes()) - runs, 1, work_, [&](WorkQueue& queue) {
      Scratch scratch(shape_, kChannelsInPlace);
      queue.take([&](int64_t i, int64_t, int64_t) {
        for (int next = 0; next < shape_.channels; next += kChannelsInPlace) {
          const int first = std::min(next, shape_.channels - kLine);
          const int channels = std::min(shape_.channels - first, kChannelsInPlace);
          pool<false>(runs[i], planes_[runs[i].plane] + first, planes_.column_stride, first,
                      channels, scratch);
        }
      });
    });
  }

  template <bool OneLine, typename Stored>
  CVOPS_NOINLINE void pool(const Run& run, const Stored* source, int64_t stride, int first_channel,
                           int channels, Scratch& scratch) const {
    const int pitch = OneLine ? kLine : channels;
    A* results = scratch.results.data();
    run.for_each_bin(shape_, [&](int i, int row, int column) {
      const auto for_each_line = [&](const auto& pooled) {
        for (int next = 0; next < pitch; next += kLine) {
          const int first = std::min(next, pitch - kLine);  // the last may overlap the one before
          const Pixels<Stored> pixels{source + first, OneLine ? kLine : stride, shape_.width};
          pooled(pixels).write_to(results + i * pitch + first);
        }
      };
      if constexpr (Boxes::Bin::kAverages) {
        const auto taps = taps_.of(run, i, row, column, scratch.taps);
        for_each_line(
            [&](const auto& pixels) { return weighted_sum(taps.begin, taps.end, pixels); });
      } else {
        const auto bin = boxes_.bin(run.box, row, column);
        for_each_line(
            [&](const auto& pixels) { return Largest<Line<A>>::of(bin, pixels).or_zeros(); });
      }
    });
    write(run, results, pitch, first_channel, channels);
  }

  void write(const Run& run, const A* results, int pitch, int first_channel, int channels) const {
    T* target = output_ +
                (int64_t(run.box) * shape_.channels + first_channel) * shape_.bins_a_box() +
                run.first;
    copy_transposed(results, pitch, target, shape_.bins_a_box(), run.count, channels);
  }

  const Context& context_;
  const Boxes& boxes_;
  const roi::Shape shape_;
  const roi::Planes<const T> planes_;
  T* const output_;
  const bool in_place_;
  const int slices_;
  const int64_t work_;
  const Schedule schedule_;
  const std::conditional_t<Boxes::Bin::kAverages, TapTable<Tap<A>, Boxes>, std::nullptr_t> taps_;
};

void roi_forward(const Context& context, const Tensor& input, const Tensor& rois,
                 const Tensor& offset, const Numbers& options, const Tensor& output) {
  roi::with_boxes(input, rois, offset, options, [&](auto value, const auto& boxes) {
    using T = decltype(value);
    prepare_output<T>(context, output);
    Forward<T, std::decay_t<decltype(boxes)>>(context, input, boxes, output).run();
  });
}
CVOPS_KERNEL(roi_forward);

// Fills (boxes, 2), which the other kernels take for rotated boxes in place of offsets.
void roi_turns(const Context&, const Tensor& rois, const Tensor& turns) {
  with_float_type(rois.dtype, [&](auto value) {
    using A = Working<decltype(value)>;
    for (int64_t box = 0; box < rois.sizes[0]; ++box) {
      turns.data<roi::Turn<A>>()[box] = roi::Turn<A>(rois.data<A>()[box * 6 + 5]);
    }
  });
}
CVOPS_KERNEL(roi_turns);

}  // namespace
}  // namespace cvops::cpu

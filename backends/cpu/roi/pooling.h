// What the RoI kernels ask of a kind of bin, a run at a time.
#pragma once

#include "cpu/roi/packing.h"
#include "cpu/roi/schedule.h"

namespace cvops::cpu {

// Slabs, gradients and results have a line for each pixel or bin. All threads share one of these.
template <typename A>
class Pooling {
 public:
  virtual ~Pooling() = default;

  virtual void pool(const BinRange& range, const A* packed, A* results) const = 0;

  // From a channels-last plane with a line of channels or more, which is also the results' pitch.
  virtual void pool_in_place(const BinRange&, const StridedChannels&, A*) const {
    fail("it needs a slab");
  }

  // Adds to `sums` each pixel's share of the gradients. Only a maximum reads the slab.
  virtual void backward_input(const BinRange& range, const A* packed, const A* grads, int channels,
                              A* sums) const = 0;

  // `terms` gets each bin's derivatives by its offsets, as (x, y).
  virtual void backward_offset(const BinRange&, const A*, const A*, A*) const {
    fail("its bins are fixed");
  }
};

// Stores pooled(pixels) for each line of a plane's channels. The last may overlap the one before.
template <typename T, typename Pooled>
CVOPS_INLINE void for_each_vector(const StridedChannels& plane, int width, Working<T>* results,
                                  const Pooled& pooled) {
  using Channels = ChannelVector<Working<T>>;
  for (int next = 0; next < plane.channels; next += Channels::kChannels) {
    const int first = std::min(next, plane.channels - Channels::kChannels);
    pooled(Pixels<Channels, T>{plane.at<T>(first, 0), plane.stride, width})
        .write_to(results + first);
  }
}

}  // namespace cvops::cpu

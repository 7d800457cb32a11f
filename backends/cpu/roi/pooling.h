// The interface between the CPU's RoI driver (roi.cpp) and its three pooling strategies. A call
// handles a whole BinRange, which makes the cost of the virtual call negligible.
#pragma once

#include "cpu/roi/packing.h"
#include "cpu/roi/schedule.h"

namespace cvops::cpu {

// `packed` and `sums` hold one channel vector per pixel, and `results` and `grads` one per bin. All
// threads share one instance.
template <typename A>
class Pooling {
 public:
  virtual ~Pooling() = default;

  virtual void pool(const BinRange& range, const A* packed, A* results) const = 0;

  // Pools straight from a channels-last plane that has at least one vector of channels. Each bin's
  // results take as many values as the plane has channels.
  virtual void pool_in_place(const BinRange&, const StridedChannels&, A*) const {
    fail("this pooling needs a packed slice of the map");
  }

  // Adds the bins' contributions to the input's gradient, `sums`. Only max pooling reads `packed`.
  virtual void backward_input(const BinRange& range, const A* packed, const A* grads, int channels,
                              A* sums) const = 0;

  // Writes to `terms` each bin's gradient with respect to its offset, as (x, y).
  virtual void backward_offset(const BinRange&, const A*, const A*, A*) const {
    fail("its bins are fixed");
  }
};

// Stores pooled(pixels) for each vector of a plane's channels. The last vector may overlap the one
// before it, which avoids a scalar tail.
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

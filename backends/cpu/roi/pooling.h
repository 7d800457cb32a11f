// What the RoI kernels ask of a kind of bin, a run at a time.
#pragma once

#include "cpu/roi/schedule.h"
#include "cpu/roi/stored.h"

namespace cvops::cpu {

// Slabs, gradients and results have a line for each pixel or bin. All threads share one of these.
template <typename A>
class Pooling {
 public:
  virtual ~Pooling() = default;

  virtual void pool(const Run& run, const A* slab, A* results) const = 0;

  // From a channels-last plane with a line of channels or more, which is also the results' pitch.
  virtual void pool_in_place(const Run&, const Stored&, A*) const { fail("it needs a slab"); }

  // Adds to `sums` each pixel's share of the gradients. Only a maximum reads the slab.
  virtual void spread(const Run& run, const A* slab, const A* grads, int channels,
                      A* sums) const = 0;

  // `terms` gets each bin's derivatives by its offsets, as (x, y).
  virtual void sum_slopes(const Run&, const A*, const A*, A*) const { fail("its bins are fixed"); }
};

// Stores pooled(pixels) for each line of a plane's channels. The last may overlap the one before.
template <typename T, typename Pooled>
CVOPS_INLINE void for_each_line(const Stored& plane, int width, Working<T>* results,
                                const Pooled& pooled) {
  using Channels = Line<Working<T>>;
  for (int next = 0; next < plane.channels; next += Channels::kChannels) {
    const int first = std::min(next, plane.channels - Channels::kChannels);
    pooled(Pixels<Channels, T>{plane.at<T>(first, 0), plane.stride, width})
        .write_to(results + first);
  }
}

}  // namespace cvops::cpu

// Assigns boxes to the levels of a feature pyramid, for the CPU and CUDA. Every level gets a copy
// of all the boxes, in which those of other levels are masked. No size then depends on the data, so
// a GPU needs no synchronisation. A work item writes one box of one level's copy.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/indices.h"
#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

// A box's image index is NaN on every level but its own. A box with no valid level goes to level 0
// with NaN corners, so that its output is still written.
template <typename A>
void copy_to_levels(const Context& context, const A* rois, Indices given, A least_area,
                    const Tensor& copies) {
  const int64_t levels = copies.sizes[0], count = copies.sizes[1];
  for_each(context, levels, count,
           [=, all = copies.data<A>()] CVOPS_DEVICE(int64_t level, int64_t box) {
    const A* roi = rois + 5 * box;
    const A area = rounded_product(roi[3] - roi[1], roi[4] - roi[2]);
    int64_t box_level = given ? given[box] : area >= 0 ? 0 : -1;
    for (int above = 1; above < levels && !given; ++above)
      box_level += area >= least_area * A(1 << 2 * above);
    const bool exists = box_level >= 0 && box_level < levels;
    A* copy = all + 5 * (level * count + box);
    copy[0] = level != (exists ? box_level : 0) ? A(NAN) : roi[0] == roi[0] ? roi[0] : -1;
    for (int i = 1; i < 5; ++i) copy[i] = exists ? roi[i] : A(NAN);
  });
}

// All tensors are contiguous. `rois` is (K, 5), and the output `copies` is (levels, K, 5). `levels`
// is (K,). If it is absent, a box goes to the highest level i for which its area is at least
// least_area * 4^i, or else to level 0.
CVOPS_KERNEL(rois_by_level, const Context& context, Arg<kFloat32Or64, 2> rois,
             OptionalArg<kIndex, 1> levels, Arg<kSame, 3> copies, double least_area) {
  dispatch_working_type(rois.dtype, [&](auto number) {
    using A = decltype(number);
    copy_to_levels<A>(context, rois.data<A>(), Indices(levels), least_area, copies);
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND

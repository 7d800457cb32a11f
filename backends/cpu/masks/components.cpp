// Labels connected components on the CPU.
#include "cpu/core/portable.h"

// This header holds portable kernels, which need the names that the header above defines.
#include "common/masks/components.h"
#include "cpu/core/memory.h"

namespace cvops::cpu {
namespace {

void write_pixels(const Context& context, const Forest& forest, const Tensor& labels,
                  const Tensor& areas) {
  int *all_labels = labels.data<int>(), *all_areas = areas.data<int>();
  for_each(context, labels.sizes[0] * forest.height, forest.words, [=](int64_t row, int64_t word) {
    // Each run, and then the gap after it, is written as a whole word's length over what follows.
    // Stores of a fixed length are a few vectors, and need no branch.
    int label_buffer[2 * kWordBits], area_buffer[2 * kWordBits];
    const auto fill_from = [&](int first, Component component) {
      std::fill_n(label_buffer + first, kWordBits, component.label);
      std::fill_n(area_buffer + first, kWordBits, component.area);
    };
    fill_from(0, {0, 0});
    forest.for_each_run(row, word, [&](int node, int x, int length) {
      fill_from(x % kWordBits, forest.component_of(node));
      fill_from(x % kWordBits + length, {0, 0});
    });
    const int64_t offset = row * forest.width + word * kWordBits;
    std::copy_n(label_buffer, forest.pixels_in(word), all_labels + offset);
    std::copy_n(area_buffer, forest.pixels_in(word), all_areas + offset);
  });
}

// All three tensors are (B, H, W) and contiguous. A few masks at a time share one scratch buffer,
// since faulting in fresh memory for all of them would take as long as the labelling.
CVOPS_KERNEL(connected_components, const Context& context, Arg<kByte, 3> masks,
             Arg<kInt32, 3> labels, Arg<kInt32, 3> areas, bool joins_corners) {
  constexpr int64_t kPixelsPerPart = 1 << 21;
  if (masks.numel() == 0) return;
  const int64_t batch = masks.sizes[0];
  const int64_t step = std::clamp<int64_t>(kPixelsPerPart / (masks.numel() / batch), 1, batch);
  const Buffer<int> scratch(scratch_size(masks.narrow(0, 0, step)));
  for (int64_t first = 0; first < batch; first += step) {
    const auto part = [&](const Tensor& x) {
      return x.narrow(0, first, std::min(step, batch - first));
    };
    const Forest forest = find_components(context, part(masks), joins_corners, scratch.data());
    write_pixels(context, forest, part(labels), part(areas));
  }
}

}  // namespace
}  // namespace cvops::cpu

// Labels connected components on CUDA.
#include "cuda/core/portable.cuh"

// This header holds portable kernels, which need the names that the header above defines.
#include "common/masks/components.h"

namespace cvops::cuda {
namespace {

// All three tensors are (B, H, W) and contiguous. A thread writes a pixel, so the stores coalesce.
CVOPS_KERNEL(connected_components, const Context& context, Arg<kByte, 3> masks,
             Arg<kInt32, 3> labels, Arg<kInt32, 3> areas, bool joins_corners) {
  Tensor scratch = Tensor::dense(Dtype::int32, {scratch_size(masks)});
  context.allocate({&scratch});
  const Forest forest = find_components(context, masks, joins_corners, scratch.data<int>());
  int *all_labels = labels.data<int>(), *all_areas = areas.data<int>();
  for_each<4>(context, masks.sizes[0] * forest.height, forest.width,
              [=] __device__(int64_t row, int64_t column) {
    const int x = column;
    const bool is_set = forest.word_at(row, x / kWordBits) >> x % kWordBits & 1;
    const Component component = is_set ? forest.component_of(forest.node_at(row, x)) : Component{};
    all_labels[row * forest.width + x] = component.label;
    all_areas[row * forest.width + x] = component.area;
  });
}

}  // namespace
}  // namespace cvops::cuda

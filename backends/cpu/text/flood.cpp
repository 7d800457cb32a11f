// Grows labelled text regions by a breadth-first flood fill, as PSENet and PAN do. The order of the
// queue decides which label gets a contested pixel, so one thread does all the work.
#include <cmath>
#include <vector>

#include "common/core/kernel.h"

namespace cvops::cpu {
namespace {

// `labels`, `seeds` and `open` are (H, W), and `labels` is changed in place. The fill starts from
// the labelled pixels that are seeds, and spreads to their four neighbours where those are open and
// unlabelled. `rows_first` visits the pixels above and below before those to the left and right.
//
// If `embedding` (H, W, D) and `means` (labels, D) are given, a pixel joins a region only if its
// embedding is closer than `reach` to the region's mean, which is the row of `means` at its label.
// A region without such a row does not grow. All tensors are contiguous.
CVOPS_KERNEL(flood_labels, const Context& context, Arg<kInt32, 2> labels, Arg<kUint8, 2> seeds,
             Arg<kUint8, 2> open, OptionalArg<kFloat64, 3> embedding,
             OptionalArg<kFloat64, 2> means, double reach, bool rows_first) {
  const int64_t height = labels.sizes[0], width = labels.sizes[1], dimensions = embedding.sizes[2];
  const int first = rows_first ? 2 : 0;
  int* label = labels.data<int>();
  const auto is_near = [&](int64_t pixel, int region) {
    if (region >= means.sizes[0] || region < 0) return false;
    double sum = 0;
    for (int64_t i = 0; i < dimensions; ++i) {
      const double difference = embedding.data<double>()[pixel * dimensions + i] -
                                means.data<double>()[region * dimensions + i];
      sum += difference * difference;
    }
    return std::sqrt(sum) < reach;
  };
  std::vector<int64_t> queue;
  for (int64_t pixel = 0; pixel < labels.numel(); ++pixel) {
    if (label[pixel] && seeds.data<uint8_t>()[pixel]) queue.push_back(pixel);
  }
  for (size_t next = 0; next < queue.size(); ++next) {
    const int64_t pixel = queue[next], y = pixel / width, x = pixel % width;
    // The steps go left, right, up and down. One that would leave the image is 0, and so finds this
    // pixel, which is already labelled.
    const int64_t steps[] = {x > 0 ? -1 : 0, x + 1 < width, y > 0 ? -width : 0,
                             y + 1 < height ? width : 0};
    for (int i = 0; i < 4; ++i) {
      const int64_t other = pixel + steps[(first + i) % 4];
      if (label[other] || !open.data<uint8_t>()[other] || (means && !is_near(other, label[pixel])))
        continue;
      label[other] = label[pixel], queue.push_back(other);
    }
  }
}

}  // namespace
}  // namespace cvops::cpu

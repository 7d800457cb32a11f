// Shapes, layouts and views of tensors, for plans. Nothing here touches a tensor's memory.
#pragma once

#include "common/core/tensor.h"

namespace cvops {

// A list of sizes, written as {batch, channels} or taken from a tensor.
struct Sizes {
  int64_t items[Tensor::kMaxDims] = {};
  int length = 0;

  Sizes() = default;
  Sizes(std::initializer_list<int64_t> sizes);
  // The sizes of the axes from `first` up to, but without, `last` or the tensor's end.
  static Sizes of(const Tensor& tensor, int first = 0, int last = Tensor::kMaxDims);

  // Returns these sizes followed by those.
  Sizes operator+(const Sizes& more) const;
  // Stops at INT64_MAX instead of overflowing, so that it can be compared with a limit.
  int64_t product() const;
};

// Channels-last puts axis 1 innermost in memory, for any rank from 3.
enum class Layout { contiguous, channels_last };

// The dense layout nearest to that of a feature map, as `memory_format_of` in registry/tensors.py.
Layout layout_of(const Tensor& tensor);

// Whether the elements follow each other in that layout. The strides of axes of length 1 are free.
bool is_dense(const Tensor& tensor, Layout layout = Layout::contiguous);

// Describes a dense tensor at that address.
Tensor dense_view(void* address, Dtype dtype, const Sizes& sizes,
                  Layout layout = Layout::contiguous);

// These follow torch's methods of the same names, as does Tensor::narrow. `reshaped` needs a
// contiguous tensor. In `expanded`, new axes are added in front. An absent tensor stays absent.
Tensor reshaped(const Tensor& tensor, const Sizes& sizes);
Tensor permuted(const Tensor& tensor, const Sizes& axes);
Tensor expanded(const Tensor& tensor, const Sizes& sizes);
Tensor selected(const Tensor& tensor, int axis, int64_t index);
// `offset` is in elements, from the tensor's first.
Tensor as_strided(const Tensor& tensor, const Sizes& sizes, const Sizes& strides,
                  int64_t offset = 0);

}  // namespace cvops

#include "common/core/views.h"

namespace cvops {
namespace {

// Returns the axis that is the given number of places from the innermost one in memory.
int axis_from_inside(int place, int dims, Layout layout) {
  if (layout == Layout::contiguous || dims < 3) return dims - 1 - place;
  return place == 0 ? 1 : place == dims - 1 ? 0 : dims - place;
}

void append(Sizes& sizes, int64_t size) {
  if (sizes.length == Tensor::kMaxDims) reject("a tensor would have more than 8 axes");
  sizes.items[sizes.length++] = size;
}

}  // namespace

Sizes::Sizes(std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) append(*this, size);
}

Sizes Sizes::of(const Tensor& tensor, int first, int last) {
  Sizes sizes;
  for (int axis = first; axis < last && axis < tensor.dims; ++axis)
    append(sizes, tensor.sizes[axis]);
  return sizes;
}

Sizes Sizes::operator+(const Sizes& more) const {
  Sizes both = *this;
  for (int i = 0; i < more.length; ++i) append(both, more.items[i]);
  return both;
}

int64_t Sizes::product() const {
  int64_t product = 1;
  for (int i = 0; i < length; ++i) {
    if (__builtin_mul_overflow(product, items[i], &product)) product = INT64_MAX;
  }
  return product;
}

Layout layout_of(const Tensor& tensor) {
  const bool is_map = tensor.dims == 4 || tensor.dims == 5;
  return is_map && tensor.strides[1] == 1 && tensor.sizes[1] > 1 &&
                 Sizes::of(tensor, 2).product() > 1
             ? Layout::channels_last
             : Layout::contiguous;
}

bool is_dense(const Tensor& tensor, Layout layout) {
  if (tensor.numel() == 0) return true;
  int64_t stride = 1;
  for (int place = 0; place < tensor.dims; ++place) {
    const int axis = axis_from_inside(place, tensor.dims, layout);
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.sizes[axis];
  }
  return true;
}

Tensor dense_view(void* address, Dtype dtype, const Sizes& sizes, Layout layout) {
  Tensor tensor{address, dtype, sizes.length};
  uint64_t stride = 1;  // It can wrap around only in a tensor that has no elements.
  for (int place = 0; place < tensor.dims; ++place) {
    const int axis = axis_from_inside(place, tensor.dims, layout);
    tensor.sizes[axis] = sizes.items[axis], tensor.strides[axis] = stride & INT64_MAX;
    if (sizes.items[axis] > 1) stride *= sizes.items[axis];
  }
  return tensor;
}

Tensor reshaped(const Tensor& tensor, const Sizes& sizes) {
  if (!tensor) return tensor;
  if (!is_dense(tensor) || sizes.product() != tensor.numel())
    fail("cvops: a plan reshaped a tensor that is strided, or has another number of elements");
  return dense_view(tensor.address, tensor.dtype, sizes);
}

Tensor permuted(const Tensor& tensor, const Sizes& axes) {
  Tensor view = tensor;
  for (int axis = 0; axis < tensor.dims; ++axis) {
    view.sizes[axis] = tensor.sizes[axes.items[axis]];
    view.strides[axis] = tensor.strides[axes.items[axis]];
  }
  return view;
}

Tensor expanded(const Tensor& tensor, const Sizes& sizes) {
  Sizes strides = sizes;
  for (int axis = 0; axis < sizes.length; ++axis) {
    const int old = axis - (sizes.length - tensor.dims);
    const bool is_repeated = old < 0 || old >= tensor.dims || tensor.sizes[old] == 1;
    strides.items[axis] = is_repeated ? 0 : tensor.strides[old];
  }
  return as_strided(tensor, sizes, strides);
}

Tensor selected(const Tensor& tensor, int axis, int64_t index) {
  if (!tensor) return tensor;
  Tensor view = tensor.narrow(axis, index, 1);
  for (--view.dims; axis < view.dims; ++axis)
    view.sizes[axis] = view.sizes[axis + 1], view.strides[axis] = view.strides[axis + 1];
  return view;
}

Tensor as_strided(const Tensor& tensor, const Sizes& sizes, const Sizes& strides, int64_t offset) {
  if (!tensor) return tensor;
  Tensor view{tensor.data<char>() + offset * size_of(tensor.dtype), tensor.dtype, sizes.length};
  for (int axis = 0; axis < view.dims; ++axis)
    view.sizes[axis] = sizes.items[axis], view.strides[axis] = strides.items[axis];
  return view;
}

}  // namespace cvops

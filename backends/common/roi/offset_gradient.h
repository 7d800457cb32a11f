// The final reduction of the offsets' gradient, for the CPU and CUDA. An earlier step has written
// one term for each bin and chunk of channels. Here one thread sums all the terms of one element of
// the gradient, in a fixed order, so that the result is deterministic.
#pragma once

#include "common/roi/boxes.h"

namespace cvops::roi {

// `terms` is (chunks of channels, bins, 2), with x before y. `grad_offset` is (boxes, 2, rows of
// parts, columns of parts). A part is the area of a box that shares one offset, and sums the terms
// of the bins that lie in it, of which there may be none.
template <typename A>
class OffsetGradient {
 public:
  OffsetGradient(const Shape& shape, const Tensor& terms, const Tensor& grad_offset)
      : size(grad_offset.numel()),
        shape_(shape),
        terms_(terms.data<A>()),
        gradient_(grad_offset.data<A>()),
        chunks_(terms.sizes[0]),
        parts_down_(grad_offset.sizes[2]),
        parts_across_(grad_offset.sizes[3]) {}

  const int64_t size;

  CVOPS_INLINE void write(int64_t element) const {
    const int parts = parts_down_ * parts_across_, part = element % parts;
    const int64_t box = element / parts / 2, axis = element / parts % 2;
    const int down = part / parts_across_, across = part % parts_across_;
    const int rows = shape_.rows, columns = shape_.columns;
    A sum = 0;
    for (int row = ceil_div(down * rows, parts_down_); row * parts_down_ < (down + 1) * rows;
         ++row) {
      for (int column = ceil_div(across * columns, parts_across_);
           column * parts_across_ < (across + 1) * columns; ++column) {
        const A* term = terms_ + ((box * rows + row) * columns + column) * 2 + axis;
        for (int chunk = 0; chunk < chunks_; ++chunk)
          sum += term[2 * int64_t(chunk) * shape_.bins()];
      }
    }
    gradient_[element] = sum;
  }

 private:
  Shape shape_;
  const A* terms_;
  A* gradient_;
  int chunks_, parts_down_, parts_across_;
};

}  // namespace cvops::roi

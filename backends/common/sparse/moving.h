// Max pooling over a table, and the dense form, on both native backends.
#pragma once

#include <cmath>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

// With `grad`, the table is the reversed one and `maxima` the forward pass's result.
template <typename T>
void pool(const Context& context, const T* features, const Tensor& pairs, int64_t others,
          const T* maxima, const T* grad, const Tensor& result) {
  using A = Working<T>;
  const int64_t channels = result.sizes[1], taps = pairs.sizes[1];
  for_each(context, result.sizes[0], ceil_div(channels, kSpan),
           [=, table = pairs.data<const int>(), output = result.data<T>()] CVOPS_DEVICE(
               int64_t row, int64_t span) {
    const int64_t own = row * channels + span * kSpan, left = channels - span * kSpan;
    A values[kSpan];
    for_span(left, [&](int c) { values[c] = 0; });
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t other = table[row * taps + tap], place = other * channels + span * kSpan;
      if (other < 0 || other >= others) continue;
      if (grad) {
        for_span(left, [&](int c) {
          const A value = A(features[own + c]), upstream = A(grad[place + c]);
          values[c] += (value == A(maxima[place + c])) & (value < INFINITY) ? upstream : 0;
        });
      } else {
        for_span(left, [&](int c) {
          const A value = A(features[place + c]);
          values[c] = value > values[c] ? value : values[c];
        });
      }
    }
    for_span(left, [&](int c) { output[own + c] = T(values[c]); });
  });
}

void sparse_max_pool(const Context& context, const Tensor& features, const Tensor& table,
                     const Tensor& maxima, const Tensor& grad, const Tensor& result) {
  with_portable_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    pool<T>(context, features.data<T>(), table, (grad ? grad : features).sizes[0], maxima.data<T>(),
            grad.data<T>(), result);
  });
}
CVOPS_KERNEL(sparse_max_pool);

// Neighbouring calls take neighbouring rows, which are often neighbouring cells.
template <typename Word>
void copy_cells(const Context& context, const Tensor& features, const int64_t* keys,
                const unsigned* owners, const Tensor& grid, bool is_backward) {
  constexpr int kRows = 32, kChannels = 32 / sizeof(Word);
  const int64_t rows = features.sizes[0], channels = features.sizes[1], cells = grid.sizes[2];
  const int64_t scene_stride = grid.strides[0], channel_stride = grid.strides[1],
                cell_stride = grid.strides[2];
  for_each(context, ceil_div(rows, kRows), ceil_div(channels, kChannels) * kRows,
           [=, sparse = features.data<Word>(), dense = grid.data<Word>()] CVOPS_DEVICE(
               int64_t group, int64_t i) {
    const int64_t row = group * kRows + i % kRows, first = i / kRows * kChannels;
    if (row >= rows) return;
    const int64_t place = keys[row] >= 0 && owners[keys[row]] == row ? keys[row] : -1;
    const int64_t start =
        place < 0 ? 0 : place / cells * scene_stride + place % cells * cell_stride;
    Word values[kChannels] = {};
    for (int c = 0; c < kChannels; ++c) {
      if (place >= 0 && first + c < channels)
        values[c] = is_backward ? dense[start + (first + c) * channel_stride]
                                : sparse[row * channels + first + c];
    }
    for (int c = 0; c < kChannels; ++c) {
      if (first + c < channels && (is_backward || place >= 0))
        (is_backward ? sparse[row * channels + first + c]
                     : dense[start + (first + c) * channel_stride]) = values[c];
    }
  });
}

// Between rows (N, C) and a grid (B, C, cells) of any strides. A cell belongs to its lowest row.
void sparse_to_dense(const Context& context, const Tensor& features, const Tensor& indices,
                     const Tensor& grid, const Options& options) {
  const sparse::Geometry g(indices, options, false);
  const bool is_backward = options.flag("backward");
  if (features.sizes[1] == 0) return;
  Tensor all_keys = Tensor::dense(Dtype::int64, {g.rows});
  Tensor cells = Tensor::dense(Dtype::int32, {grid.sizes[0], grid.sizes[2]});
  context.allocate({&all_keys, &cells});
  int64_t* keys = all_keys.data<int64_t>();
  unsigned* owners = cells.data<unsigned>();
  fill_bytes(context, cells, 0xff);
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    keys[row] = g.key_of(g.site(row));
    if (keys[row] >= 0) lower_to(owners + keys[row], row, ~0u);
  });
  if (!is_backward) fill_bytes(context, grid, 0);
  const int size = size_of(features.dtype);
  (size == 2   ? copy_cells<uint16_t>
   : size == 4 ? copy_cells<uint32_t>
               : copy_cells<uint64_t>)(context, features, keys, owners, grid, is_backward);
}
CVOPS_KERNEL(sparse_to_dense);

}  // namespace
}  // namespace CVOPS_BACKEND

// psa_mask on the CPU. For each pair of rows y and y', the input holds a matrix indexed by (window
// column, x), and the result needs one indexed by (x, x'). One is a transpose and a shear of the
// other. The transpose is done in SIMD registers, into a small tile. The shear costs nothing,
// because it only adds one to the tile's row stride.
#include "common/rearrange/psa_mask.h"

#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu {
namespace {

using psa::Layout;

// A thread's scratch: a row for each of 32 consecutive x, with an element for each x' and margins
// on both sides for the shear.
template <typename T>
class Tile {
 public:
  using A = Working<T>;
  static constexpr int kRows = 32;

  explicit Tile(const Layout& layout)
      : layout_(layout), pitch_(layout.width + 2 * kRows), rows_(kRows * pitch_) {
    std::fill_n(rows_.data(), kRows * pitch_, A(0));
  }

  void forward(const T* windows, T* result, int64_t x) {
    const ColumnRange range = columns_at(x);
    const int64_t stride = layout_.positions(), width = layout_.width;
    if (layout_.window_columns < 2 * width - 1) std::fill_n(rows_.data(), kRows * pitch_, A(0));
    // No hardware prefetcher follows so many streams. In each of them, the data for the next tile
    // or the next y comes right after this tile's.
    for (int c = 0; c < range.columns; ++c)
      prefetch(windows + (range.first + c) * stride + x + range.x_count, kRows);
    copy_transposed(windows + range.first * stride + x, stride, range.sheared, pitch_ + 1,
                    range.columns, range.x_count);
    if (!layout_.distributes)
      return copy_transposed(row(0), pitch_, result + x, stride, range.x_count, width);
    for (int i = 0; i < range.x_count; ++i) convert(row(i), result + (x + i) * stride, width);
  }

  // The tile's margins stay zero. The caller must clear the window columns outside the range.
  void backward(T* windows, const T* result, int64_t x) {
    const ColumnRange range = columns_at(x);
    const int64_t stride = layout_.positions(), width = layout_.width;
    if (layout_.distributes) {
      for (int i = 0; i < range.x_count; ++i) convert(result + (x + i) * stride, row(i), width);
    } else {
      copy_transposed(result + x, stride, row(0), pitch_, width, range.x_count);
    }
    copy_transposed(range.sheared, pitch_ + 1, windows + range.first * stride + x, stride,
                    range.x_count, range.columns);
  }

 private:
  // The window columns that point inside the map from at least one x of the tile.
  struct ColumnRange {
    int64_t first;
    int columns, x_count;
    A* sheared;  // where the first column's value for the first x lies in the tile
  };

  ColumnRange columns_at(int64_t x) const {
    const int64_t x_count = std::min<int64_t>(kRows, layout_.width - x),
                  middle = layout_.middle_column();
    const int64_t first = std::max<int64_t>(0, middle - (x + x_count - 1));
    const int64_t end = std::min(layout_.window_columns, middle + layout_.width - x);
    return {first, int(end - first), int(x_count), row(0) + x + first - middle};
  }

  A* row(int i) const { return &rows_[i * pitch_ + kRows]; }

  const Layout& layout_;
  const int64_t pitch_;
  const Buffer<A> rows_;
};

// Calls body(tile, image, i) for each image and each i below `outers`. Each thread takes one
// contiguous range.
template <typename T, typename Body>
void for_each_outer(const Context& context, const Layout& layout, int64_t outers,
                    const Body& body) {
  const int64_t work = layout.images * layout.positions() * layout.positions();
  parallel_region(context, 1, layout.images * outers, work, [&](WorkQueue& queue) {
    Tile<T> tile(layout);
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) body(tile, i / outers, i % outers);
    });
  });
}

// `input` is (N, window rows * window columns, H, W) and `output` is (N, H * W, H, W), both
// contiguous. A task writes W consecutive channels of the output.
CVOPS_KERNEL(psa_mask_forward, const Context& context, Arg<kFloat, 4> input, Arg<kSame, 4> output,
             psa::LayoutOptions options) {
  const Layout layout(input, options);
  const int64_t window_rows = layout.window_rows;
  const bool distributes = layout.distributes;
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const int64_t height = layout.height, width = layout.width;
    for_each_outer<T>(context, layout, height, [&](Tile<T>& tile, int64_t image, int64_t outer) {
      if (window_rows < 2 * height - 1) {
        const int64_t size = width * layout.positions();
        std::fill_n(output.data<T>() + (image * height + outer) * size, size, T{});
      }
      for (int64_t inner = 0; inner < height; ++inner) {
        const int64_t y = distributes ? outer : inner, other_y = distributes ? inner : outer;
        const int64_t row = other_y - y + layout.middle_row();
        for (int64_t x = 0; x < width && row >= 0 && row < window_rows; x += tile.kRows) {
          tile.forward(input.data<T>() + layout.window_offset(image, row, y),
                       output.data<T>() + layout.result_offset(image, y, other_y), x);
        }
      }
    });
  });
}

// `grad_input` is (N, window rows * window columns, H, W) and `grad` is (N, H * W, H, W), both
// contiguous. A task writes the channels of one window row.
CVOPS_KERNEL(psa_mask_backward, const Context& context, Arg<kFloat, 4> grad_input,
             Arg<kSame, 4> grad, psa::LayoutOptions options) {
  const Layout layout(grad_input, options);
  dispatch_float_type(grad.dtype, [&](auto value) {
    using T = decltype(value);
    T* windows = grad_input.data<T>();
    for_each_outer<T>(context, layout, layout.window_rows,
                      [&](Tile<T>& tile, int64_t image, int64_t row) {
      std::fill_n(windows + layout.window_offset(image, row, 0),
                  layout.window_columns * layout.positions(), T{});
      for (int64_t y = 0; y < layout.height; ++y) {
        const int64_t other_y = y + row - layout.middle_row();
        for (int64_t x = 0; x < layout.width && other_y >= 0 && other_y < layout.height;
             x += tile.kRows) {
          tile.backward(windows + layout.window_offset(image, row, y),
                        grad.data<T>() + layout.result_offset(image, y, other_y), x);
        }
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

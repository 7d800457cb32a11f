// The CPU's parallel loops for portable kernels (see common/core/portable.h).
#pragma once

#include <cstring>
#include <numeric>

#include "cpu/core/parallel.h"

namespace cvops::cpu {

// Calls body(row, column) for each element of a (rows, width) grid. Each thread takes one
// contiguous range of equal length.
template <int = 1, typename Body>
void for_each(const Context& context, int64_t rows, int64_t width, const Body& body) {
  constexpr int kWorkPerCall = 64;
  parallel_region(context, 1, rows * width, rows * width * kWorkPerCall, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      // The compiler can see that no store aliases the captures of a local copy.
      const Body local_body = body;
      for (int64_t row = first / width, column = first % width; first < last; ++row, column = 0) {
        const int64_t end = std::min(width, column + last - first);
        first += end - column;
        for (; column < end; ++column) local_body(row, column);
      }
    });
  });
}

// Calls body(i) for each i below count.
template <typename Body>
void for_each(const Context& context, int64_t count, const Body& body) {
  for_each(context, 1, count, [body](int64_t, int64_t i) { body(i); });
}

// Like for_each, but for an expensive body, so that fewer iterations are enough to use threads.
template <typename Body>
void for_each_heavy(const Context& context, int64_t count, const Body& body) {
  constexpr int kWorkPerCall = 2048;
  parallel_region(context, 1, count, count * kWorkPerCall, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) body(i);
    });
  });
}

// Sets every byte of a contiguous tensor.
inline void fill_bytes(const Context& context, const Tensor& tensor, int byte) {
  parallel_region(context, 1, tensor.bytes(), tensor.bytes() / 8, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      std::memset(tensor.data<char>() + first, byte, last - first);
    });
  });
}

inline void inclusive_scan(const Context&, int* values, int64_t count) {
  std::partial_sum(values, values + count, values);
}

inline void copy_to_host(const Context&, void* target, const void* source, size_t bytes) {
  std::memcpy(target, source, bytes);
}

}  // namespace cvops::cpu

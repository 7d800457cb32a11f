// Kernels whose threads do not work together, written as lambdas.
#pragma once

#include <algorithm>

#include "cuda/core/divisor.cuh"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace each {

constexpr int kThreads = 256;
constexpr int64_t kLongRow = 1 << 30;

template <typename Body>
__global__ __launch_bounds__(kThreads) void for_each_1d(int64_t count, Body body) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

template <int Elements, typename Body>
__global__ __launch_bounds__(kThreads) void for_each_2d(int64_t rows, int64_t width,
                                                        FastDivisor divisor, Body body) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * Elements;
  const bool is_short = width < kLongRow;
  const int64_t first_row =
      is_short && first <= INT_MAX ? unsigned(first) / divisor : first / width;
  const auto visit = [&](int i, bool in_bounds) {
    const int64_t offset = first - first_row * width + i * kThreads + threadIdx.x;
    const unsigned row_offset = is_short ? unsigned(offset) / divisor : offset >= width;
    if (in_bounds || first_row + row_offset < rows)
      body(first_row + row_offset, offset - row_offset * width);
  };
  // With no branch between them, a thread's loads are in flight together.
  if (Elements > 1 && first + kThreads * Elements <= rows * width) {
#pragma unroll
    for (int i = 0; i < Elements; ++i) visit(i, true);
  } else {
    CVOPS_ROLLED for (int i = 0; i < Elements; ++i) visit(i, false);
  }
}

}  // namespace each

// Calls body(i) on the device.
template <typename Body>
void for_each(const Context& context, int64_t count, Body body) {
  launch(context, each::for_each_1d<Body>, {ceil_div(count, each::kThreads), each::kThreads}, count,
         body);
}

// The same for a long body with many branches. Few calls get few to a warp, on all multiprocessors.
template <typename Body>
void for_each_heavy(const Context& context, int64_t count, Body body) {
  constexpr int kWarpsWanted = 8;
  const int threads =
      std::clamp<int64_t>(ceil_div(count, kWarpsWanted * sm_count(context)), 1, 2 * kWarpSize);
  launch(context, each::for_each_1d<Body>, {ceil_div(count, threads), threads}, count, body);
}

// Calls body(row, column) on the device. Neighbouring threads have neighbouring columns.
template <int Elements = 1, typename Body>
void for_each(const Context& context, int64_t rows, int64_t width, Body body) {
  launch(context, each::for_each_2d<Elements, Body>,
         {ceil_div(rows * width, each::kThreads * Elements), each::kThreads}, rows, width,
         FastDivisor(width < each::kLongRow ? width : 1), body);
}

}  // namespace cvops::cuda

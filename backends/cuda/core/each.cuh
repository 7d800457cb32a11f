// Parallel loops over a device lambda, for kernels whose threads do not cooperate.
#pragma once

#include <algorithm>

#include "cuda/core/divisor.cuh"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace each {

constexpr int kThreads = 256;
constexpr int64_t kLongRow = 1 << 30;

// Each thread runs one iteration.
template <typename Body>
__global__ __launch_bounds__(kThreads) void for_each_1d(int64_t count, Body body) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

// Each thread runs `Elements` iterations that are kThreads apart in the flattened (rows, width)
// grid. Row and column come from a FastDivisor wherever the numbers fit in 31 bits.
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
  // A full block needs no bounds check between iterations, so a thread's loads are in flight
  // together.
  if (Elements > 1 && first + kThreads * Elements <= rows * width) {
#pragma unroll
    for (int i = 0; i < Elements; ++i) visit(i, true);
  } else {
    CVOPS_NO_UNROLL for (int i = 0; i < Elements; ++i) visit(i, false);
  }
}

}  // namespace each

// Calls body(i) on the device, for each i below count.
template <typename Body>
void for_each(const Context& context, int64_t count, Body body) {
  launch(context, each::for_each_1d<Body>, {ceil_div(count, each::kThreads), each::kThreads}, count,
         body);
}

// Like for_each, but for an expensive body with many branches. When there are few iterations the
// blocks are small, even smaller than a warp, which limits divergence and spreads the work over all
// SMs.
template <typename Body>
void for_each_heavy(const Context& context, int64_t count, Body body) {
  constexpr int kWarpsWanted = 8;
  const int threads =
      std::clamp<int64_t>(ceil_div(count, kWarpsWanted * sm_count(context)), 1, 2 * kWarpSize);
  launch(context, each::for_each_1d<Body>, {ceil_div(count, threads), threads}, count, body);
}

// Calls body(row, column) on the device. Consecutive threads have consecutive columns.
template <int Elements = 1, typename Body>
void for_each(const Context& context, int64_t rows, int64_t width, Body body) {
  launch(context, each::for_each_2d<Elements, Body>,
         {ceil_div(rows * width, each::kThreads * Elements), each::kThreads}, rows, width,
         FastDivisor(width < each::kLongRow ? width : 1), body);
}

}  // namespace cvops::cuda

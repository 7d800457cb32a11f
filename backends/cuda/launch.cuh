// Launching a kernel on the caller's stream.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "common/kernel.h"

namespace cvops::cuda {

constexpr int kWarp = 32;
constexpr int kSector = 32;  // the bytes that memory moves at once
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int multiprocessors(const Context& context) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device));
  return count;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int slices = 1;  // blockIdx.y counts these
};

template <typename... Parameters, typename... Values>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, Values... values) {
  if (grid.blocks == 0 || grid.slices == 0) return;
  if (grid.blocks > INT_MAX) throw std::runtime_error("the input needs more than 2^31 blocks");
  const auto stream = reinterpret_cast<cudaStream_t>(context.stream);
  kernel<<<dim3(grid.blocks, grid.slices), grid.threads, grid.shared_bytes, stream>>>(values...);
  check(cudaGetLastError());
}

}  // namespace cvops::cuda

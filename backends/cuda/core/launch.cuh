// Launching a kernel on the caller's stream.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "common/core/kernel.h"

namespace cvops::cuda {

constexpr int kWarpSize = 32;
constexpr int kSectorBytes = 32;  // the bytes that memory moves at once
constexpr unsigned kFullMask = 0xffffffff;
constexpr int kMaxGridY = 65535;
#if __CUDA_ARCH__ == 750
constexpr int kMaxThreadsPerSm = 1024;
#else
constexpr int kMaxThreadsPerSm = 1536;  // that a multiprocessor of any later GPU holds
#endif

void check(cudaError_t status);
int sm_count(const Context& context);

// Of a block. A kernel that takes more than the usual has no static shared memory.
constexpr size_t kDefaultSharedBytes = 48 * 1024;
int max_shared_bytes(const Context& context);

// Waits for the stream.
void copy_to_host(const Context& context, void* target, const void* source, size_t bytes);

inline cudaStream_t stream_of(const Context& context) {
  return reinterpret_cast<cudaStream_t>(context.stream);
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  // blockIdx.y counts these, up to kMaxGridY. A kernel that may get more calls slice_of_block().
  int slices = 1;
  bool is_cooperative = false;  // all blocks at once, so that they may wait for each other
  int cluster = 1;              // blocks that reach each other's shared memory, from sm_90 on
};

// Beyond kMaxGridY slices, the grid is rounded up, and this may be past the last.
__device__ __forceinline__ int slice_of_block() { return blockIdx.z * gridDim.y + blockIdx.y; }

template <typename... Parameters, typename... Values>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, Values... values) {
  if (grid.blocks == 0 || grid.slices == 0) return;
  if (grid.blocks > INT_MAX) fail("the input needs more than 2^31 blocks");
  const int layers = ceil_div(grid.slices, kMaxGridY);
  const dim3 blocks(grid.blocks, ceil_div(grid.slices, layers), layers);
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               max_shared_bytes(context)));
  }
  cudaLaunchAttribute attribute{cudaLaunchAttributeCooperative};
  attribute.val.cooperative = 1;
  if (grid.cluster > 1) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{blocks,
                                  dim3(grid.threads),
                                  grid.shared_bytes,
                                  stream_of(context),
                                  &attribute,
                                  grid.is_cooperative || grid.cluster > 1};
  check(cudaLaunchKernelEx(&config, kernel, values...));
}

}  // namespace cvops::cuda

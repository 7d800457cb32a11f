// Launches a kernel on the caller's stream.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "common/core/kernel.h"

namespace cvops::cuda {

constexpr int kWarpSize = 32;
constexpr int kSectorBytes = 32;  // the smallest unit that global memory transfers
constexpr unsigned kFullMask = 0xffffffff;
constexpr int kMaxGridY = 65535;
#if __CUDA_ARCH__ == 750
constexpr int kMaxThreadsPerSm = 1024;
#else
constexpr int kMaxThreadsPerSm = 1536;  // an SM of any later GPU holds at least this many
#endif

void check(cudaError_t status);
int sm_count(const Context& context);

// The shared memory that a block may use by default, and the most that it can opt in to. A kernel
// that uses more than the default must have no static shared memory.
constexpr size_t kDefaultSharedBytes = 48 * 1024;
int max_shared_bytes(const Context& context);
void allow_max_shared_bytes(const Context& context, const void* kernel);

// Copies from the device, and synchronises the stream.
void copy_to_host(const Context& context, void* target, const void* source, size_t bytes);

inline cudaStream_t stream_of(const Context& context) {
  return reinterpret_cast<cudaStream_t>(context.stream);
}

// A launch configuration. `blocks` is gridDim.x, and `shared_bytes` is the dynamic shared memory.
struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  // The grid's second dimension. It is gridDim.y up to kMaxGridY, and beyond that it spills into
  // gridDim.z. A kernel that may get so many slices reads its index from slice_of_block().
  int slices = 1;
  bool is_cooperative = false;  // a cooperative launch, which allows grid-wide barriers
  int cluster = 1;              // blocks per thread block cluster, from sm_90 on
};

// Returns this block's slice. Beyond kMaxGridY slices the grid is rounded up, so the caller must
// check that the slice exists.
__device__ __forceinline__ int slice_of_block() { return blockIdx.z * gridDim.y + blockIdx.y; }

template <typename... Parameters, typename... Values>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, Values... values) {
  if (grid.blocks == 0 || grid.slices == 0) return;
  if (grid.blocks > INT_MAX) fail("the input needs more than 2^31 blocks");
  const int layers = ceil_div(grid.slices, kMaxGridY);
  const dim3 blocks(grid.blocks, ceil_div(grid.slices, layers), layers);
  if (grid.shared_bytes > kDefaultSharedBytes)
    allow_max_shared_bytes(context, reinterpret_cast<const void*>(kernel));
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

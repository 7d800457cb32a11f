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

// These describe the device, or the GPU that it imitates (see imitation.h). A launcher must take
// its facts from them, and not from the runtime.
int sm_count(const Context& context);
// The shared memory that a block may use by default, and the most that it can opt in to. Both
// include the kernel's static shared memory.
constexpr size_t kDefaultSharedBytes = 48 * 1024;
int max_shared_bytes(const Context& context);
// The shared memory of an SM. From sm_80 on, the system takes 1 KiB of it for each resident block.
int shared_bytes_per_sm(const Context& context);
// The compute capability that the loaded code was compiled for, such as 86. It is a tenth of the
// kernels' __CUDA_ARCH__, and may be less than the device's.
int compiled_architecture(const Context& context);
// Whether the three TF32 products that stand for one of float32 are faster than plain FMA.
bool has_fast_tf32(const Context& context);

// launch() calls this. Others need it only before they ask for a kernel's occupancy.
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
  // These two are for try_launch().
  bool is_cooperative = false;  // a cooperative launch, which allows grid_sync()
  int cluster = 1;              // blocks per thread block cluster, from sm_90 on
};

// Returns this block's slice. Beyond kMaxGridY slices the grid is rounded up, so the caller must
// check that the slice exists.
__device__ __forceinline__ int slice_of_block() { return blockIdx.z * gridDim.y + blockIdx.y; }

// `arguments` points to each of the kernel's arguments. See try_launch().
bool launch_untyped(const Context& context, const void* kernel, const Grid& grid, void** arguments);

// Launches a kernel whose blocks must run at the same time, as a cooperative grid or as clusters.
// A partition of a GPU may have too few SMs for that, whatever sm_count() says. This then launches
// nothing and returns false, and the caller must reach its result in another way. A grid of one
// block is never refused, nor is one that is neither cooperative nor has clusters.
template <typename... Parameters, typename... Values>
[[nodiscard]] bool try_launch(const Context& context, void (*kernel)(Parameters...), Grid grid,
                              Values... values) {
  return [&](Parameters... arguments) {
    void* addresses[] = {&arguments..., nullptr};
    return launch_untyped(context, reinterpret_cast<const void*>(kernel), grid, addresses);
  }(values...);
}

// Launches a kernel whose blocks are independent.
template <typename... Parameters, typename... Values>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, Values... values) {
  if (!try_launch(context, kernel, grid, values...))
    fail("cvops: the GPU cannot run this kernel's blocks at the same time");
}

}  // namespace cvops::cuda

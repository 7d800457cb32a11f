// The CUDA library's constants, error handling, device queries and launches. Loading the library
// does not initialise CUDA.
#include <cuda.h>

#include <cstdio>
#include <map>
#include <set>

#include "cuda/core/device_guard.h"
#include "cuda/core/imitation.h"
#include "cuda/core/warpgroup.cuh"

namespace cvops {
namespace cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, or the next launch would report it again.
  char message[256];
  std::snprintf(message, sizeof(message), "cvops: CUDA error: %s", cudaGetErrorString(status));
  fail(message);
}

// A launcher asks several times for each call, so each thread keeps the last answer.
template <cudaDeviceAttr Attribute>
static int attribute_of(int device) {
  thread_local int known_device = -1, value;
  if (device != known_device) check(cudaDeviceGetAttribute(&value, Attribute, device));
  known_device = device;
  return value;
}

int sm_count(const Context& context) {
  if (imitation::gpu) return imitation::gpu->sms;
  return attribute_of<cudaDevAttrMultiProcessorCount>(context.device);
}

int max_shared_bytes(const Context& context) {
  if (imitation::gpu) return imitation::gpu->max_shared_bytes;
  return attribute_of<cudaDevAttrMaxSharedMemoryPerBlockOptin>(context.device);
}

int shared_bytes_per_sm(const Context& context) {
  if (imitation::gpu) return imitation::gpu->shared_bytes_per_sm;
  return attribute_of<cudaDevAttrMaxSharedMemoryPerMultiprocessor>(context.device);
}

static int compute_capability(const Context& context) {
  if (imitation::gpu) return imitation::gpu->capability;
  return 10 * attribute_of<cudaDevAttrComputeCapabilityMajor>(context.device) +
         attribute_of<cudaDevAttrComputeCapabilityMinor>(context.device);
}

// This kernel is never launched. It has static shared memory only when compiled with wgmma, so its
// attributes tell the host which binary the device has loaded.
__global__ void mark_warpgroups(int* sink) {
#if CVOPS_HAS_WARPGROUPS
  __shared__ volatile int mark[kWarpSize];
  mark[threadIdx.x] = threadIdx.x, *sink = mark[0];
#endif
}

static const cudaFuncAttributes& loaded_code(const Context& context) {
  thread_local std::map<int, cudaFuncAttributes> by_device;
  if (const auto known = by_device.find(context.device); known != by_device.end())
    return known->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, mark_warpgroups));
  return by_device[context.device] = attributes;
}

bool warpgroup::are_available(const Context& context) {
  return loaded_code(context).sharedSizeBytes > 0;
}

int compiled_architecture(const Context& context) { return loaded_code(context).ptxVersion; }

// The A100 and its successors multiply TF32 at about 8 times the rate of float32. GeForce cards,
// and the workstation and server cards with the same chips, do so at once or twice that rate.
bool has_fast_tf32(const Context& context) {
  const int capability = compute_capability(context);
  return compiled_architecture(context) >= 80 &&
         (capability == 80 || capability / 10 == 9 || capability / 10 == 10);
}

// The calls to the runtime take as long as a launch, so each thread makes them once. The runtime
// then refuses a launch that asks for more, which holds an imitated GPU to its limit too.
void allow_max_shared_bytes(const Context& context, const void* kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  if (allowed.count({context.device, kernel})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             max_shared_bytes(context) - int(attributes.sharedSizeBytes)));
  allowed.insert({context.device, kernel});
}

static bool is_refusal(cudaError_t status) {
  return status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize ||
         status == cudaErrorLaunchOutOfResources || status == cudaErrorNotSupported;
}

// The real SMs that the stream may use. The device's count includes those outside a green context.
static int sms_of_stream(const Context& context) {
#if CUDA_VERSION >= 12040
  static const auto get_context = from_driver<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  static const auto get_resource =
      from_driver<decltype(cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
  CUgreenCtx green = nullptr;
  CUdevResource resource{};
  if (get_context && get_context(stream_of(context), &green) == CUDA_SUCCESS && green &&
      get_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
    return resource.sm.smCount;
#endif
  return attribute_of<cudaDevAttrMultiProcessorCount>(context.device);
}

// A refused launch would invalidate a graph that is being captured, so then it must be foreseen. At
// other times it is quicker to try.
static bool would_spoil_a_graph(const Context& context, const void* kernel, const Grid& grid,
                                const cudaLaunchConfig_t& config) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(config.stream, &capture));
  if (capture != cudaStreamCaptureStatusActive) return false;
  int resident = 0;
  if (grid.cluster > 1) {
    check(cudaOccupancyMaxActiveClusters(&resident, kernel, &config));
    return resident == 0;
  }
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, grid.threads,
                                                      grid.shared_bytes));
  return grid.blocks * grid.slices > resident * sms_of_stream(context);
}

bool launch_untyped(const Context& context, const void* kernel, const Grid& grid,
                    void** arguments) {
  if (grid.blocks == 0 || grid.slices == 0) return true;
  if (grid.blocks > INT_MAX) fail("the input needs more than 2^31 blocks");
  if (grid.shared_bytes > kDefaultSharedBytes) allow_max_shared_bytes(context, kernel);
  const int layers = ceil_div(grid.slices, kMaxGridY);
  const dim3 blocks(grid.blocks, ceil_div(grid.slices, layers), layers);
  cudaLaunchConfig_t config{blocks, dim3(grid.threads), grid.shared_bytes, stream_of(context)};
  const int64_t blocks_together = grid.is_cooperative ? grid.blocks * grid.slices : grid.cluster;
  if (blocks_together <= 1) {
    check(cudaLaunchKernelExC(&config, kernel, arguments));
    return true;
  }
  if (imitation::partition_blocks && blocks_together > imitation::partition_blocks) return false;
  cudaLaunchAttribute attribute{cudaLaunchAttributeCooperative};
  attribute.val.cooperative = 1;
  if (grid.cluster > 1) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  config.attrs = &attribute, config.numAttrs = 1;
  if (would_spoil_a_graph(context, kernel, grid, config)) return false;
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (is_refusal(status)) {
    cudaGetLastError();  // This clears the error.
    return false;
  }
  check(status);
  return true;
}

void copy_to_host(const Context& context, void* target, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

namespace {

// Fails if the device cannot run this library. The result `architecture` is the compute capability
// that the loaded code was compiled for, such as 90. The kernel takes no tensors.
CVOPS_KERNEL(probe, const Context& context, int64_t& architecture) {
  if (const char* mistake = imitation::mistake()) fail(mistake);
  architecture = compiled_architecture(context);
  if (max_shared_bytes(context) >
      attribute_of<cudaDevAttrMaxSharedMemoryPerBlockOptin>(context.device))
    fail("cvops: CVOPS_IMITATE_GPU names a GPU with more shared memory than this one has");
}

CVOPS_CONSTANT(toolkit_major, __CUDACC_VER_MAJOR__);
CVOPS_CONSTANT(toolkit_minor, int64_t(__CUDACC_VER_MINOR__));
CVOPS_CONSTANT(architectures, CVOPS_ARCHITECTURES);
CVOPS_CONSTANT(imitated_gpu, imitation::gpu ? imitation::gpu->name : "");
CVOPS_CONSTANT(imitated_sms, int64_t(imitation::gpu ? imitation::gpu->sms : 0));
CVOPS_CONSTANT(imitated_shared_bytes,
               int64_t(imitation::gpu ? imitation::gpu->max_shared_bytes : 0));
CVOPS_CONSTANT(imitated_partition, int64_t(imitation::partition_blocks));

}  // namespace
}  // namespace cuda

DLDeviceType device_type() { return kDLCUDA; }
bool has_float64() { return kHasFloat64; }

void run(const Kernel& kernel, const Context& context, const Value* values) {
  const cuda::DeviceGuard guard(context.device);
  kernel.call(context, values);
}

}  // namespace cvops

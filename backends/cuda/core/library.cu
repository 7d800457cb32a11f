// The CUDA library's constants, error handling and device queries. Loading the library does not
// initialise CUDA.
#include <cstdio>
#include <map>
#include <set>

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
  return attribute_of<cudaDevAttrMultiProcessorCount>(context.device);
}

int max_shared_bytes(const Context& context) {
  return attribute_of<cudaDevAttrMaxSharedMemoryPerBlockOptin>(context.device);
}

// The call to the runtime takes as long as a launch, so each thread makes it once.
void allow_max_shared_bytes(const Context& context, const void* kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  if (allowed.count({context.device, kernel})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             max_shared_bytes(context)));
  allowed.insert({context.device, kernel});
}

void copy_to_host(const Context& context, void* target, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

namespace {

// Sets the current device and restores it. The current device belongs to the thread, so torch would
// see a change that was not undone.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (device_ != previous_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// This kernel is never launched. `probe` only reads its attributes.
__global__ void empty_kernel() {}

// Fails if the device cannot run this library. The result `architecture` is the compute capability
// that the loaded code was compiled for, such as 90. The kernel takes no tensors.
CVOPS_KERNEL(probe, const Context& context, int64_t& architecture) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, empty_kernel));
  architecture = attributes.ptxVersion;
}

CVOPS_CONSTANT(toolkit_major, __CUDACC_VER_MAJOR__);
CVOPS_CONSTANT(toolkit_minor, int64_t(__CUDACC_VER_MINOR__));
CVOPS_CONSTANT(architectures, CVOPS_ARCHITECTURES);

}  // namespace

// This kernel is never launched. It has static shared memory only when compiled with wgmma, so its
// attributes tell the host which binary the device has loaded.
__global__ void mark_warpgroups(int* sink) {
#if CVOPS_HAS_WARPGROUPS
  __shared__ volatile int mark[kWarpSize];
  mark[threadIdx.x] = threadIdx.x, *sink = mark[0];
#endif
}

bool warpgroup::are_available(const Context& context) {
  thread_local std::map<int, bool> by_device;
  if (const auto known = by_device.find(context.device); known != by_device.end())
    return known->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, mark_warpgroups));
  return by_device[context.device] = attributes.sharedSizeBytes > 0;
}

}  // namespace cuda

DLDeviceType device_type() { return kDLCUDA; }

void run(const Kernel& kernel, const Context& context, const Value* values) {
  const cuda::DeviceGuard guard(context.device);
  kernel.call(context, values);
}

}  // namespace cvops

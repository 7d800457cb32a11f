#include "cuda/runtime.h"

#include "cuda/launch.cuh"

namespace cvops::cuda {
namespace {

// The current device is the thread's, so torch would see a change that was not undone.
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

__global__ void probe() {}

}  // namespace

void run(const Kernel& kernel, const Context& context, const Arguments& arguments) {
  const DeviceGuard guard(context.device);
  try {
    kernel.call(context, arguments);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(kernel.name) + ": " + error.what());
  }
}

std::string device_problem(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::string toolkit() {
  return std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__);
}

std::string architectures() {
  std::string names;
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    names += (names.empty() ? "sm_" : ", sm_") + std::to_string(architecture / 10);
  }
  return names + "+PTX";
}

}  // namespace cvops::cuda

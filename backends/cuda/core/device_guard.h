// Makes a device current for one call.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

namespace cvops::cuda {

void check(cudaError_t status);

// Returns null if the driver is too old for the function. The library is not linked with the
// driver, so that it loads on a machine that has none.
template <typename Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

// Sets the current device, and restores the thread's context, since torch would see a change that
// was not undone. A thread may have had none, and cudaGetDevice() then says 0. Restoring that with
// cudaSetDevice() would start a context, which takes hundreds of MB, on a GPU that the program may
// never use. So the driver restores the context itself, or the lack of one.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int current;
    check(cudaGetDevice(&current));  // This fails if there is no driver.
    static const auto get_context = from_driver<int(void**)>("cuCtxGetCurrent");
    get_context(&previous_);
    has_switched_ = !previous_ || current != device;
    if (has_switched_) check(cudaSetDevice(device));
  }

  ~DeviceGuard() {
    static const auto set_context = from_driver<int(void*)>("cuCtxSetCurrent");
    if (has_switched_) set_context(previous_);
  }

 private:
  void* previous_ = nullptr;
  bool has_switched_;
};

}  // namespace cvops::cuda

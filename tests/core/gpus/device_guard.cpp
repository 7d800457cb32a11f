// Prints what DeviceGuard does to a machine with two GPUs, whose runtime and driver are simulated.
// As in CUDA 12 and later, cudaSetDevice() starts the device's context, and cudaGetDevice() does
// not. The same file is compiled as the driver, with -DDRIVER.
//
//   device_guard BEFORE DEVICE    BEFORE is the thread's device, or -1 if it has no context.
#include <cstdio>
#include <cstdlib>

extern int contexts[2];  // A context is the address of its entry, which is 1 once it has started.
extern int* current;

#ifdef DRIVER
int contexts[2], *current;
extern "C" int cuCtxGetCurrent(void** context) { return *context = current, 0; }
extern "C" int cuCtxSetCurrent(void* context) { return current = static_cast<int*>(context), 0; }
#else
using cudaError_t = int;
static int device_of_thread() { return current ? current - contexts : -1; }
static int cudaGetDevice(int* device) { return *device = current ? device_of_thread() : 0, 0; }
static int cudaSetDevice(int device) { return current = contexts + device, *current = 1, 0; }

#include "cuda/core/device_guard.h"

void cvops::cuda::check(cudaError_t) {}

int main(int, char** arguments) {
  if (const int before = std::atoi(arguments[1]); before >= 0) cudaSetDevice(before);
  {
    const cvops::cuda::DeviceGuard guard(std::atoi(arguments[2]));
    std::printf("%d ", device_of_thread());
  }
  std::printf("%d %d %d\n", device_of_thread(), contexts[0], contexts[1]);
}
#endif

// What module.cpp needs of the CUDA runtime, whose headers it does not see.
#pragma once

#include <string>

#include "common/kernel.h"

namespace cvops::cuda {

// Calls the kernel with the context's device current, and throws if a launch failed.
void run(const Kernel& kernel, const Context& context, const Arguments& arguments);

// Why this module's kernels cannot run on a device, or nothing.
std::string device_problem(int device);

std::string toolkit();
std::string architectures();

}  // namespace cvops::cuda

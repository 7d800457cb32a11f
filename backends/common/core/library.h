// What library.cpp does for the plans' own code in plan.cpp.
#pragma once

#include "common/core/kernel.h"

namespace cvops {

// Checks a call against the kernel's declaration, runs the kernel, and frees its scratch.
void launch_kernel(const char* name, const Context& context, const DLTensor* const* tensors,
                   int tensor_count, const CvopsOption* options, int option_count,
                   CvopsOutcome& outcome);

int64_t constant_named(const char* name);

}  // namespace cvops

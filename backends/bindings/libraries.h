// How the hosts for libtorch and ONNX Runtime find and call the kernel libraries. Those are in the
// folders cpu/ and cuda/, next to the folder of the host's own file. Errors are std::runtime_error.
#pragma once

#include "include/cvops_kernels.h"

namespace cvops::hosts {

// The library for the best instruction set that the processor has, or that CVOPS_CPU_ISA names.
const CvopsLibrary& cpu_library();
const CvopsLibrary& cuda_library();

// Returns null if the library has no public op of that name.
const CvopsOp* find_op(const CvopsLibrary& library, const char* name);

// The arguments of one call, in the form that `run` takes.
struct Arguments {
  const DLTensor* tensors[CVOPS_MAX_TENSORS];
  CvopsOption options[CVOPS_MAX_OPTIONS];
  int tensor_count = 0, option_count = 0;
};

// Runs an op. A CPU call that needs float64 is repeated in the baseline library, so the host may be
// asked for an output twice.
void run(const CvopsLibrary& library, const char* op, const CvopsHost& host,
         const Arguments& arguments);

// Loads a shared library, or finds it if the process has it already.
void* open_library(const char* name);
// Returns null if the library lacks the symbol.
void* find_symbol(void* library, const char* name);

}  // namespace cvops::hosts

// The CUDA module. Importing it does not start CUDA.
#include "common/bind.h"
#include "cuda/runtime.h"

PYBIND11_MODULE(CVOPS_MODULE, module) {
  cvops::bind_kernels(module, cvops::cuda::run);
  module.def("device_problem", cvops::cuda::device_problem);
  module.attr("toolkit") = cvops::cuda::toolkit();
  module.attr("architectures") = cvops::cuda::architectures();
}

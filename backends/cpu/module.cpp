// The CPU module, built once for each instruction set. Python asks the baseline which to load.
#include "common/bind.h"

namespace {

#if defined(__AVX512F__)
constexpr const char* kIsa = "avx512";
#elif defined(__AVX2__)
constexpr const char* kIsa = "avx2";
#else
constexpr const char* kIsa = "baseline";
#endif

#ifdef _OPENMP
constexpr bool kOpenMp = true;
#else
constexpr bool kOpenMp = false;
#endif

pybind11::list instruction_sets() {
  pybind11::list names;
  names.append("baseline");
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    names.append("avx512");
  }
#endif
  return names;
}

}  // namespace

PYBIND11_MODULE(CVOPS_MODULE, module) {
  cvops::bind_kernels(module,
                      [](const cvops::Kernel& kernel, const cvops::Context& context,
                         const cvops::Arguments& arguments) { kernel.call(context, arguments); });
  module.def("instruction_sets", instruction_sets);
  module.attr("isa") = kIsa;
  module.attr("openmp") = kOpenMp;
  module.attr("compiler") = __VERSION__;
}

// The CPU module, built once for each instruction set. Python asks the baseline which to load.
#include "common/core/kernel.h"

namespace cvops {
namespace {

#if defined(__AVX512F__)
CVOPS_CONSTANT(isa, "avx512");
#elif defined(__AVX2__)
CVOPS_CONSTANT(isa, "avx2");
#else
CVOPS_CONSTANT(isa, "baseline");
#endif

#ifdef _OPENMP
CVOPS_CONSTANT(openmp, int64_t(true));
#else
CVOPS_CONSTANT(openmp, int64_t(false));
#endif

const char* supported_sets() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    return "baseline avx2 avx512";
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "baseline avx2";
#endif
  return "baseline";
}

CVOPS_CONSTANT(instruction_sets, supported_sets());
CVOPS_CONSTANT(compiler, __VERSION__);

}  // namespace

int64_t run(const Kernel& kernel, const Context& context, const Tensor* tensors,
            const Options& options) {
  return kernel.call(context, tensors, options);
}

}  // namespace cvops

CVOPS_DEFINE_MODULE

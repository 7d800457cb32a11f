// The CPU library's constants and entry hooks. The library is built once for each instruction set.
// A host loads the baseline build first, and asks it which of the others the processor can run.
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

const char* supported_sets() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    return "baseline avx2 avx512";
  }
  // F16C is not tested, because every processor with AVX2 and FMA has it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "baseline avx2";
#endif
  return "baseline";
}

CVOPS_CONSTANT(instruction_sets, supported_sets());
CVOPS_CONSTANT(compiler, __VERSION__);

}  // namespace

DLDeviceType device_type() { return kDLCPU; }

void run(const Kernel& kernel, const Context& context, const Value* values) {
  kernel.call(context, values);
}

}  // namespace cvops

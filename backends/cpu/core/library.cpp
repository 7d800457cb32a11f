// The CPU library's constants and entry hooks. The library is built once for each instruction set.
// A host loads the baseline build first, and asks it which of the others the processor can run.
#ifdef __x86_64__
#include <cpuid.h>
#endif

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

#ifdef __x86_64__
// This asks the processor itself, since __builtin_cpu_supports is always false under PyPI's Clang.
const char* supported_sets() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  __cpuid(1, eax, ebx, ecx, edx);
  if (!has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return "baseline";
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return "baseline";

  // The operating system must also save the wider registers when it switches threads.
  constexpr unsigned kAvxState = 0x6, kAvx512State = 0xe0;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has(ebx, bit_AVX2) || !has(saved, kAvxState)) return "baseline";
  const bool has_avx512 = has(ebx, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ);
  return has_avx512 && has(saved, kAvx512State) ? "baseline avx2 avx512" : "baseline avx2";
}
#else
const char* supported_sets() { return "baseline"; }
#endif

CVOPS_CONSTANT(instruction_sets, supported_sets());
#ifdef __clang__
CVOPS_CONSTANT(compiler, __VERSION__);
#else
CVOPS_CONSTANT(compiler, "GCC " __VERSION__);
#endif

}  // namespace

DLDeviceType device_type() { return kDLCPU; }
bool has_float64() { return kHasFloat64; }

void run(const Kernel& kernel, const Context& context, const Value* values) {
  kernel.call(context, values);
}

}  // namespace cvops

// How a kernel declares itself to its library. There is no central list of kernels.
//
//   CVOPS_KERNEL(scale, const Context& context, Arg<kFloat, 2> input,
//                OptionalArg<kWorking, 1> gain, Arg<kSame, 2> output, int64_t power) {
//     ...
//   }
//
// That defines the function `scale`. A plan (plan.h) calls it as
// plan.launch("scale", {input, gain, output}, {{"power", 2}}), and Python as
// launch("scale", input, gain, output, power=2). Callers pass tensors by position and options by
// name, and every call is checked against the declaration before the function runs. The macro keeps
// the parameters as text, which is how their names are known.
//
// A kernel writes its output tensors in place, so the caller allocates and passes them. A parameter
// of type int64_t& is a "result": it is not passed, and launch() returns its value. parameters.h
// has the other types.
#pragma once

#include "common/core/parameters.h"

namespace cvops {

struct Context {
  int threads;       // on the CPU
  int device;        // on CUDA
  uintptr_t stream;  // on CUDA
  const CvopsHost* host;

  // Gives each of these tensors uninitialised memory until the kernel returns, from one block of
  // the host's allocator. It skips absent tensors, and those that already have memory.
  void allocate(std::initializer_list<Tensor*> tensors) const;
};

struct Kernel {
  const char* name;
  const char* declaration;  // the text of its parameters
  void (*declare)(Signature&);
  void (*call)(const Context&, const Value*);
};

// For static initialisers.
bool export_kernel(const Kernel& kernel);
bool export_constant(const char* name, int64_t value);
bool export_constant(const char* name, const char* text);

// Each backend defines these: where its tensors live, whether it computes in float64, and its way
// to call a kernel.
DLDeviceType device_type();
bool has_float64();
void run(const Kernel& kernel, const Context& context, const Value* values);

template <auto Function, typename First, typename... Parameters, size_t... I>
void call_with_values(const First& context, const Value* values, std::index_sequence<I...>) {
  int starts[sizeof...(I) + 1] = {};
  ((starts[I + 1] = starts[I] + ParameterTraits<Parameters>::kValues), ...);
  Function(context, ParameterTraits<Parameters>::read(values + starts[I])...);
}

// `First` is Context for a kernel, and Plan for an op.
template <auto Function, typename First, typename... Parameters>
Kernel describe(const char* name, const char* declaration, void (*)(const First&, Parameters...)) {
  return {name, declaration, [](Signature& signature) {
    (ParameterTraits<Parameters>::declare(signature), ...);
  }, [](const Context& context, const Value* values) {
    call_with_values<Function, First, Parameters...>(static_cast<const First&>(context), values,
                                                     std::index_sequence_for<Parameters...>{});
  }};
}

}  // namespace cvops

#define CVOPS_KERNEL(name, ...)                                                   \
  void name(__VA_ARGS__);                                                         \
  const bool name##_is_exported =                                                 \
      ::cvops::export_kernel(::cvops::describe<name>(#name, #__VA_ARGS__, name)); \
  void name(__VA_ARGS__)

// Defines a struct of options that several kernels share. A kernel that has it as a parameter takes
// each member as an option:
//
//   CVOPS_OPTIONS(WindowOptions, {
//     IntList<2> stride, padding;
//     bool flip;
//   });
#define CVOPS_OPTIONS(Name, ...) \
  struct Name __VA_ARGS__;       \
  [[maybe_unused]] constexpr const char* members_of(Name*) { return #__VA_ARGS__; }

// Defines an enum class whose enumerators a host passes as text.
#define CVOPS_CHOICES(Name, ...)   \
  enum class Name { __VA_ARGS__ }; \
  [[maybe_unused]] constexpr const char* choices_of(Name) { return #__VA_ARGS__; }

// Adds an integer or a string to the library's constants, so that no host writes it again.
#define CVOPS_CONSTANT(name, value) \
  const bool name##_is_exported = ::cvops::export_constant(#name, value)

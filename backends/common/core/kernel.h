// How a kernel makes itself known to its module, with no central list and no Python header:
//
//   void scale(const Context& context, const Tensor& input, const Tensor& output,
//              const Options& options);
//   CVOPS_KERNEL(scale);
//
// Python calls that as launch("scale", input, output, factor=2.0). A kernel may leave out the
// options, and may return an int64_t.
#pragma once

#include <cstddef>
#include <utility>

#include "common/core/tensor.h"

namespace cvops {

// Raised with any change to what crosses the boundary, here and in binaries.py.
constexpr int kInterfaceVersion = 4;

class Scratch;

struct Context {
  int threads;       // on the CPU
  int device;        // on CUDA
  uintptr_t stream;  // on CUDA
  Scratch* scratch;

  // Gives each of these tensors uninitialised memory until the kernel returns, from one block of
  // torch's allocator. It passes over None, and over those that have memory.
  void allocate(std::initializer_list<Tensor*> tensors) const;
};

// The launcher's keyword arguments.
class Options {
 public:
  static constexpr int kMostOptions = 20, kLongestList = 8;

  struct Entry {
    const char *name, *text;
    int length;
    double numbers[kLongestList];
  };

  // Of a list, the item at `index`.
  double number(const char* name, int index = 0) const;
  double number_or(const char* name, double otherwise) const;
  int64_t integer(const char* name, int index = 0) const { return number(name, index); }
  bool flag(const char* name) const { return number(name) != 0; }

  // A string's place among these.
  int choice(const char* name, std::initializer_list<const char*> choices) const;

  Entry& add();

 private:
  const Entry* find(const char* name) const;

  int count_ = 0;
  Entry entries_[kMostOptions];
};

struct Kernel {
  const char* name;
  int tensors;
  int64_t (*call)(const Context&, const Tensor*, const Options&);
};

// For static initialisers. A constant becomes an attribute of the Python module.
bool export_kernel(const Kernel& kernel);
bool export_constant(const char* name, int64_t value);
bool export_constant(const char* name, const char* text);

// Each backend's way to call a kernel.
int64_t run(const Kernel& kernel, const Context& context, const Tensor* tensors,
            const Options& options);

// For CVOPS_DEFINE_MODULE. All modules share its code, and differ in the name that Python looks
// for.
void* define_module();

template <typename Parameter>
Parameter argument_for(const Tensor* tensor, const Options& options) {
  if constexpr (std::is_same_v<Parameter, const Options&>) {
    return options;
  } else {
    return *tensor;
  }
}

template <auto Function, typename... Parameters, size_t... I>
constexpr Kernel describe(const char* name, std::index_sequence<I...>) {
  const auto call = [](const Context& context, const Tensor* tensors, const Options& options) {
    const auto invoke = [&] {
      return Function(context, argument_for<Parameters>(tensors + I, options)...);
    };
    if constexpr (std::is_void_v<decltype(invoke())>) {
      return invoke(), int64_t(0);
    } else {
      return invoke();
    }
  };
  return {name, (std::is_same_v<Parameters, const Tensor&> + ... + 0), call};
}

template <auto Function, typename Result, typename... Parameters>
constexpr Kernel describe(const char* name, Result (*)(const Context&, Parameters...)) {
  return describe<Function, Parameters...>(name, std::index_sequence_for<Parameters...>{});
}

}  // namespace cvops

#define CVOPS_KERNEL(function)        \
  const bool function##_is_exported = \
      ::cvops::export_kernel(::cvops::describe<function>(#function, function))

#define CVOPS_CONSTANT(name, value) \
  const bool name##_is_exported = ::cvops::export_constant(#name, value)

#define CVOPS_DEFINE_MODULE                                                     \
  extern "C" __attribute__((visibility("default"))) void* CVOPS_MODULE_INIT() { \
    return ::cvops::define_module();                                            \
  }

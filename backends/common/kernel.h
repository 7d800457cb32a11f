// How a kernel makes itself known to its module, with no central list and no pybind11:
//
//   void scale(const Context& context, const Tensor& input, double factor, const Tensor& output);
//   CVOPS_KERNEL(scale);
#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/tensor.h"

namespace cvops {

// Raised with any change to what crosses the boundary, here and in native.py.
constexpr int kInterfaceVersion = 3;

struct Context {
  int threads;       // on the CPU
  int device;        // on CUDA
  uintptr_t stream;  // on CUDA
};

using Numbers = std::vector<double>;
using Argument = std::variant<Tensor, bool, int64_t, double, Numbers>;
using Arguments = std::vector<Argument>;

struct Kernel {
  const char* name;
  void (*call)(const Context&, const Arguments&);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> registered;
  return registered;
}

template <typename... Parameters, size_t... I>
void call_unpacked(void (*function)(const Context&, Parameters...), const Context& context,
                   const Arguments& arguments, std::index_sequence<I...>) {
  if (arguments.size() != sizeof...(I) ||
      !(std::holds_alternative<std::decay_t<Parameters>>(arguments[I]) && ...)) {
    throw std::invalid_argument("the launcher's arguments are not the kernel's; rebuild cvops");
  }
  function(context, std::get<std::decay_t<Parameters>>(arguments[I])...);
}

template <typename... Parameters>
void call_unpacked(void (*function)(const Context&, Parameters...), const Context& context,
                   const Arguments& arguments) {
  call_unpacked(function, context, arguments, std::index_sequence_for<Parameters...>{});
}

template <auto Function>
bool register_kernel(const char* name) {
  kernels().push_back({name, [](const Context& context, const Arguments& arguments) {
    call_unpacked(Function, context, arguments);
  }});
  return true;
}

}  // namespace cvops

#define CVOPS_KERNEL(function) \
  const bool function##_is_registered = ::cvops::register_kernel<function>(#function)

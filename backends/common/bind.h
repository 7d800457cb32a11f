// Exposes the registered kernels to Python. Only each module.cpp includes this, and so pybind11.
#pragma once

#include <pybind11/pybind11.h>

#include "common/kernel.h"

namespace cvops {

namespace py = pybind11;

// From native.py's (address, dtype code, sizes, strides).
inline Tensor to_tensor(const py::tuple& view) {
  const py::tuple sizes = view[2], strides = view[3];
  if (sizes.size() > Tensor::kMaxDims) throw std::invalid_argument("too many dimensions");
  Tensor tensor;
  tensor.address = reinterpret_cast<void*>(view[0].cast<uintptr_t>());
  tensor.dtype = static_cast<Dtype>(view[1].cast<int>());
  tensor.dims = static_cast<int>(sizes.size());
  for (int i = 0; i < tensor.dims; ++i) {
    tensor.sizes[i] = sizes[i].cast<int64_t>();
    tensor.strides[i] = strides[i].cast<int64_t>();
  }
  return tensor;
}

inline Argument to_argument(py::handle object) {
  if (py::isinstance<py::tuple>(object)) return to_tensor(object.cast<py::tuple>());
  if (object.is_none()) return Tensor{};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  return object.cast<double>();
}

// Each kernel becomes name(threads, device, stream, arguments), which `run` calls without the GIL.
inline void bind_kernels(py::module_& module,
                         void (*run)(const Kernel&, const Context&, const Arguments&)) {
  module.attr("interface_version") = kInterfaceVersion;
  for (const Kernel& kernel : kernels()) {
    module.def(kernel.name, [=](int threads, int device, uintptr_t stream, const py::list& views) {
      Arguments arguments;
      arguments.reserve(views.size());
      for (py::handle view : views) arguments.push_back(to_argument(view));
      py::gil_scoped_release unlocked;
      run(kernel, {threads, device, stream}, arguments);
    });
  }
}

}  // namespace cvops

// Exposes the registered kernels to Python. Only each module.cpp includes this, and so pybind11.
#pragma once

#include <pybind11/pybind11.h>

#include "common/kernel.h"

namespace cvops {

namespace py = pybind11;

// Unchecked item access: pybind11's own would double the cost of a small call.
inline py::handle item(py::handle tuple, int i) { return PyTuple_GET_ITEM(tuple.ptr(), i); }

// From native.py's (address, dtype code, sizes, strides).
inline Tensor to_tensor(py::handle view) {
  const py::handle sizes = item(view, 2), strides = item(view, 3);
  Tensor tensor;
  tensor.dims = static_cast<int>(PyTuple_GET_SIZE(sizes.ptr()));
  if (tensor.dims > Tensor::kMaxDims) throw std::invalid_argument("too many dimensions");
  tensor.address = PyLong_AsVoidPtr(item(view, 0).ptr());
  tensor.dtype = static_cast<Dtype>(PyLong_AsLong(item(view, 1).ptr()));
  for (int i = 0; i < tensor.dims; ++i) {
    tensor.sizes[i] = PyLong_AsLongLong(item(sizes, i).ptr());
    tensor.strides[i] = PyLong_AsLongLong(item(strides, i).ptr());
  }
  return tensor;
}

inline Numbers to_numbers(py::handle list) {
  Numbers numbers(PyList_GET_SIZE(list.ptr()));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = PyFloat_AsDouble(PyList_GET_ITEM(list.ptr(), i));
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  return numbers;
}

inline Argument to_argument(py::handle object) {
  if (py::isinstance<py::tuple>(object)) return to_tensor(object);
  if (py::isinstance<py::list>(object)) return to_numbers(object);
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

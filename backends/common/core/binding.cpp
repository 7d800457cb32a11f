// The Python module around a backend's kernels; native.py is the other side. Tensors are read
// through DLPack or their Python attributes, so nothing here depends on a release of torch.
#include <Python.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <stdexcept>
#include <vector>

#include "common/core/dlpack.h"
#include "common/core/kernel.h"

namespace cvops {
namespace {

// ---- What the kernels' files export

struct Constant {
  const char *name, *text;
  int64_t value;
};

template <typename Item>
std::vector<Item>& exported() {
  static std::vector<Item> items;
  return items;
}

// ---- Reading Python's objects

// Thrown once Python's own exception is set.
struct PythonError {};

class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {
    if (!object) throw PythonError{};
  }
  Reference(const Reference&) = delete;
  ~Reference() { Py_DECREF(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

struct KnownDtype {
  const char* name;
  dlpack::Code code;
};

// In the order of Dtype.
constexpr KnownDtype kDtypes[] = {{"float64", dlpack::kFloat},  {"int64", dlpack::kInt},
                                  {"float32", dlpack::kFloat},  {"int32", dlpack::kInt},
                                  {"float16", dlpack::kFloat},  {"bfloat16", dlpack::kBFloat},
                                  {"int16", dlpack::kInt},      {"int8", dlpack::kInt},
                                  {"uint8", dlpack::kUnsigned}, {"bool", dlpack::kBool}};

template <typename Matches>
Dtype dtype_that(const Matches& matches) {
  for (size_t i = 0; i < std::size(kDtypes); ++i) {
    if (matches(i)) return Dtype(i);
  }
  reject("no kernel takes this dtype");
}

struct Names {
  PyObject* dtypes[std::size(kDtypes)];
  PyObject *data_ptr, *dtype, *shape, *stride;
  PyTypeObject* tensor;
} names;

void read_integers(PyObject* tuple, int64_t* integers) {
  if (PyTuple_GET_SIZE(tuple) > Tensor::kMaxDims) reject("too many dimensions");
  for (int i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    integers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
  }
}

Tensor from_attributes(PyObject* object) {
  const Reference dtype(PyObject_GetAttr(object, names.dtype));
  const Reference shape(PyObject_GetAttr(object, names.shape));
  const Reference address(PyObject_CallMethodNoArgs(object, names.data_ptr));
  Tensor tensor{PyLong_AsVoidPtr(address),
                dtype_that([&](int i) { return names.dtypes[i] == dtype; }),
                int(PyTuple_Size(shape))};
  read_integers(shape, tensor.sizes);
  read_integers(Reference(PyObject_CallMethodNoArgs(object, names.stride)), tensor.strides);
  return tensor;
}

// Recent torch has one, which takes a tenth of the time.
const dlpack::Exchange* exchange;

Tensor to_tensor(PyObject* object) {
  if (object == Py_None) return {};
  if (!exchange || !PyObject_TypeCheck(object, names.tensor)) return from_attributes(object);
  dlpack::View view;
  if (exchange->view_of(object, &view) != 0) throw PythonError{};
  if (view.dims > Tensor::kMaxDims) reject("too many dimensions");
  const Dtype dtype = dtype_that(
      [&](int i) { return kDtypes[i].code == view.code && 8 * size_of(Dtype(i)) == view.bits; });
  Tensor tensor{view.data + view.byte_offset, dtype, view.dims};
  std::copy_n(view.sizes, view.dims, tensor.sizes);
  std::copy_n(view.strides, view.dims, tensor.strides);
  if (tensor.numel() == 0) tensor.address = nullptr;  // as data_ptr() gives
  return tensor;
}

void find_exchange() {
  PyObject* capsule = PyDict_GetItemString(names.tensor->tp_dict, dlpack::Exchange::kAttribute);
  if (!PyCapsule_IsValid(capsule, dlpack::Exchange::kCapsule)) return;
  exchange =
      static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule, dlpack::Exchange::kCapsule));
  if (exchange->major != 1 || !exchange->view_of) exchange = nullptr;
}

void read_option(PyObject* name, PyObject* value, Options::Entry& entry) {
  entry.name = PyUnicode_AsUTF8(name);
  entry.text = PyUnicode_Check(value) ? PyUnicode_AsUTF8(value) : nullptr;
  const bool is_list = PyTuple_Check(value) || PyList_Check(value);
  entry.length = entry.text ? 0 : is_list ? PySequence_Fast_GET_SIZE(value) : 1;
  if (entry.length > Options::kLongestList) reject("an option has too many items");
  for (int i = 0; i < entry.length; ++i) {
    entry.numbers[i] = PyFloat_AsDouble(is_list ? PySequence_Fast_GET_ITEM(value, i) : value);
  }
}

}  // namespace

bool export_kernel(const Kernel& kernel) { return exported<Kernel>().push_back(kernel), true; }
bool export_constant(const char* name, int64_t value) {
  return exported<Constant>().push_back({name, nullptr, value}), true;
}
bool export_constant(const char* name, const char* text) {
  return exported<Constant>().push_back({name, text, 0}), true;
}

// ---- Calling a kernel

// While this lives the kernel runs without the GIL, which it takes back only to allocate.
class Scratch {
 public:
  // Blocks have the device and dtype of `like`.
  Scratch(PyObject* like, Dtype dtype) : like_(like), dtype_(dtype), thread_(PyEval_SaveThread()) {}

  ~Scratch() {
    PyEval_RestoreThread(thread_);
    for (PyObject* block : blocks_) Py_DECREF(block);
  }

  char* allocate(int64_t bytes) {
    blocks_.reserve(blocks_.size() + 1);
    const long long elements = ceil_div(bytes, size_of(dtype_));
    PyEval_RestoreThread(thread_);
    PyObject* block = PyObject_CallMethod(like_, "new_empty", "L", elements);
    PyObject* address = block ? PyObject_CallMethodNoArgs(block, names.data_ptr) : nullptr;
    void* start = address ? PyLong_AsVoidPtr(address) : nullptr;
    Py_XDECREF(address);
    thread_ = PyEval_SaveThread();
    if (block) blocks_.push_back(block);
    if (!start) throw PythonError{};
    return static_cast<char*>(start);
  }

 private:
  PyObject* like_;
  Dtype dtype_;
  PyThreadState* thread_;
  std::vector<PyObject*> blocks_;
};

void Context::allocate(std::initializer_list<Tensor*> tensors) const {
  constexpr int64_t kAlignment = 256;
  const auto room = [](const Tensor* tensor) {
    return tensor->address ? 0 : ceil_div(tensor->bytes(), kAlignment) * kAlignment;
  };
  int64_t total = 0;
  for (const Tensor* tensor : tensors) total += room(tensor);
  char* next = total ? scratch->allocate(total) : nullptr;
  for (Tensor* tensor : tensors) {
    if (const int64_t bytes = room(tensor)) tensor->address = std::exchange(next, next + bytes);
  }
}

namespace {

const Kernel& kernel_named(const char* name, Py_ssize_t tensors) {
  for (const Kernel& kernel : exported<Kernel>()) {
    if (std::strcmp(kernel.name, name) == 0 && kernel.tensors == tensors) return kernel;
  }
  reject("the launcher's arguments are no kernel's; rebuild cvops");
}

// launch(kernel's name, threads, device, stream, tuple of tensors, dict of options)
PyObject* launch(PyObject*, PyObject* arguments) try {
  constexpr int kMostTensors = 16;
  const char* name;
  int threads, device;
  unsigned long long stream;
  PyObject *objects, *keywords, *key, *value;
  if (!PyArg_ParseTuple(arguments, "siiKO!O!", &name, &threads, &device, &stream, &PyTuple_Type,
                        &objects, &PyDict_Type, &keywords)) {
    return nullptr;
  }
  const Kernel& kernel = kernel_named(name, PyTuple_GET_SIZE(objects));
  if (kernel.tensors > kMostTensors) reject("too many tensors");
  Tensor tensors[kMostTensors];
  for (int i = 0; i < kernel.tensors; ++i) tensors[i] = to_tensor(PyTuple_GET_ITEM(objects, i));
  Options options;
  for (Py_ssize_t i = 0; PyDict_Next(keywords, &i, &key, &value);) {
    read_option(key, value, options.add());
  }
  if (PyErr_Occurred()) return nullptr;
  int64_t result;
  {
    Scratch scratch(kernel.tensors ? PyTuple_GET_ITEM(objects, 0) : Py_None, tensors[0].dtype);
    result = run(kernel, {threads, device, uintptr_t(stream), &scratch}, tensors, options);
  }
  return PyLong_FromLongLong(result);
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::invalid_argument& error) {
  return PyErr_Format(PyExc_ValueError, "%s", error.what());
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

int fill(PyObject* module) {
  PyObject* torch = PyImport_ImportModule("torch");
  if (!torch) return -1;
  for (size_t i = 0; i < std::size(kDtypes); ++i) {
    names.dtypes[i] = PyObject_GetAttrString(torch, kDtypes[i].name);
  }
  names.tensor = reinterpret_cast<PyTypeObject*>(PyObject_GetAttrString(torch, "Tensor"));
  Py_DECREF(torch);
  if (!names.tensor) return -1;
  find_exchange();
  names.data_ptr = PyUnicode_InternFromString("data_ptr");
  names.dtype = PyUnicode_InternFromString("dtype");
  names.shape = PyUnicode_InternFromString("shape");
  names.stride = PyUnicode_InternFromString("stride");
  for (const auto& [name, text, value] : exported<Constant>()) {
    text ? PyModule_AddStringConstant(module, name, text)
         : PyModule_AddIntConstant(module, name, value);
  }
  return PyErr_Occurred() ? -1 : 0;
}

CVOPS_CONSTANT(interface_version, kInterfaceVersion);

PyMethodDef methods[] = {{"launch", launch, METH_VARARGS, nullptr}, {}};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cvops", nullptr, 0, methods, slots};

}  // namespace

void* define_module() { return PyModuleDef_Init(&definition); }

}  // namespace cvops

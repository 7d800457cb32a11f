// Python's host of the kernel libraries, and the only file that depends on a version of Python.
// It reads tensors through DLPack or their attributes, so it depends on no release of torch.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <stdexcept>
#include <vector>

#include "include/cvops_kernels.h"

namespace py = pybind11;

namespace {

// ---- Threads, from the OpenMP runtime that openmp.py found

// GNU's runtime has the first entry point. LLVM's and Intel's have the other three.
struct OpenMp {
  void (*gomp_parallel)(void (*task)(void*), void* argument, unsigned threads, unsigned flags);
  int32_t (*kmpc_global_thread_num)(const void* location);
  void (*kmpc_push_num_threads)(const void* location, int32_t caller, int32_t threads);
  void (*kmpc_fork_call)(const void* location, int32_t count, void* task, ...);
};

std::atomic<const OpenMp*> openmp{nullptr};

void borrow_threads(uintptr_t gomp_parallel, uintptr_t kmpc_global_thread_num,
                    uintptr_t kmpc_push_num_threads, uintptr_t kmpc_fork_call) {
  // An earlier one is not freed, as a kernel on another thread may be using it.
  openmp =
      new OpenMp{reinterpret_cast<decltype(OpenMp::gomp_parallel)>(gomp_parallel),
                 reinterpret_cast<decltype(OpenMp::kmpc_global_thread_num)>(kmpc_global_thread_num),
                 reinterpret_cast<decltype(OpenMp::kmpc_push_num_threads)>(kmpc_push_num_threads),
                 reinterpret_cast<decltype(OpenMp::kmpc_fork_call)>(kmpc_fork_call)};
}

void run_kmpc_task(int32_t*, int32_t*, void (*task)(void*), void* argument) { task(argument); }

// These are the calls that a compiler makes of `#pragma omp parallel num_threads(threads)`.
void run_on_threads(void*, int32_t threads, void (*task)(void*), void* argument) {
  const OpenMp& runtime = *openmp;
  if (runtime.gomp_parallel) return runtime.gomp_parallel(task, argument, threads, 0);
  static const struct {
    int32_t reserved = 0, flags = 2, more_reserved[2] = {};
    const char* source = ";cvops;run_on_threads;0;0;;";
  } location;  // the runtime's ident_t
  runtime.kmpc_push_num_threads(&location, runtime.kmpc_global_thread_num(&location), threads);
  runtime.kmpc_fork_call(&location, 2, reinterpret_cast<void*>(run_kmpc_task), task, argument);
}

// ---- Tensors

// A DLTensor, with room for its shape and strides if it cannot borrow them.
struct View : DLTensor {
  int64_t own_shape[CVOPS_MAX_RANK], own_strides[CVOPS_MAX_RANK];
};

py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

// pybind11's own way would first make a bound method, which doubles the cost.
py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class TensorReader {
 public:
  explicit TensorReader(const py::module_& torch) : tensor_type_(torch.attr("Tensor")) {
    const auto add = [&](const char* name, uint8_t code, uint8_t bits) {
      dtypes_.emplace_back(torch.attr(name), DLDataType{code, bits, 1});
    };
    add("float32", kDLFloat, 32), add("float16", kDLFloat, 16), add("bfloat16", kDLBfloat, 16);
    add("float64", kDLFloat, 64), add("int32", kDLInt, 32), add("int64", kDLInt, 64);
    add("int16", kDLInt, 16), add("int8", kDLInt, 8), add("uint8", kDLUInt, 8);
    add("bool", kDLBool, 8);

    const py::object capsule = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
    const auto* exchange = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPI>();
    if (exchange->header.version.major != DLPACK_MAJOR_VERSION) return;
    view_by_dlpack_ = exchange->dltensor_from_py_object_no_sync;
    allocate_by_dlpack = exchange->managed_tensor_allocator;
  }

  DLPackManagedTensorAllocator allocate_by_dlpack = nullptr;

  void read(py::handle tensor, View& view) const {
    auto* type = reinterpret_cast<PyTypeObject*>(tensor_type_.ptr());
    if (!view_by_dlpack_ || !PyObject_TypeCheck(tensor.ptr(), type))
      return read_attributes(tensor, view);
    if (view_by_dlpack_(tensor.ptr(), static_cast<DLTensor*>(&view)) != 0)
      throw py::error_already_set();
  }

  void* address_of(py::handle tensor) const {
    return PyLong_AsVoidPtr(call_method(tensor, data_ptr_).ptr());
  }

 private:
  // For a torch that lacks DLPack's exchange interface. This takes ten times as long.
  void read_attributes(py::handle tensor, View& view) const {
    const py::object dtype = tensor.attr(dtype_);
    const py::tuple shape = tensor.attr(shape_), strides = call_method(tensor, stride_);
    const int device = PyLong_AsLong(call_method(tensor, get_device_).ptr());
    const auto known = std::find_if(dtypes_.begin(), dtypes_.end(),
                                    [&](const auto& each) { return each.first.is(dtype); });
    view.data = address_of(tensor), view.byte_offset = 0;
    view.device = device < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device};
    view.dtype = known == dtypes_.end() ? DLDataType{kDLOpaqueHandle, 0, 1} : known->second;
    view.ndim = shape.size(), view.shape = view.own_shape, view.strides = view.own_strides;
    for (int axis = 0; axis < std::min<int>(view.ndim, CVOPS_MAX_RANK); ++axis) {
      view.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      view.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis));
    }
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  py::object tensor_type_;
  std::vector<std::pair<py::object, DLDataType>> dtypes_;
  DLPackDLTensorFromPyObjectNoSync view_by_dlpack_ = nullptr;
  py::object data_ptr_ = interned("data_ptr"), dtype_ = interned("dtype"),
             shape_ = interned("shape"), stride_ = interned("stride"),
             get_device_ = interned("get_device");
};

// ---- Options

// The string keeps the result alive.
const char* text_of(py::handle string) {
  const char* text = PyUnicode_AsUTF8(string.ptr());
  if (!text) throw py::error_already_set();
  return text;
}

// Returns whether the item is an int that fits.
bool read_integer(PyObject* item, int64_t& integer) {
  int overflows = 0;
  if (PyLong_Check(item)) integer = PyLong_AsLongLongAndOverflow(item, &overflows);
  return PyLong_Check(item) && !overflows;
}

void read_option(const char* kernel, py::handle name, py::handle value, CvopsOption& option) {
  option.name = text_of(name), option.length = 1;
  if (PyUnicode_Check(value.ptr())) {
    option.type = CVOPS_TEXT, option.value.text = text_of(value);
    return;
  }
  const bool is_list = PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
  PyObject* const* items = is_list ? PySequence_Fast_ITEMS(value.ptr()) : &value.ptr();
  if (is_list) option.length = PySequence_Fast_GET_SIZE(value.ptr());
  const int length = std::min<int>(option.length, CVOPS_MAX_LIST_LENGTH);  // more is refused later
  int integers = 0;
  while (integers < length && read_integer(items[integers], option.value.integers[integers]))
    ++integers;
  option.type = PyBool_Check(value.ptr()) ? CVOPS_FLAG
                : integers == length      ? CVOPS_INTEGERS
                                          : CVOPS_NUMBERS;
  for (int i = 0; i < length && option.type == CVOPS_NUMBERS; ++i) {
    option.value.numbers[i] = PyFloat_AsDouble(items[i]);
    if (!PyErr_Occurred()) continue;
    PyErr_Clear();
    throw py::value_error(py::str("{}: {} is {!r}; expected a flag, text, or one or more numbers")
                              .format(kernel, name, value));
  }
}

// ---- Calling a kernel

// Tensors from torch's allocator, which live until the kernel returns.
struct Scratch {
  const TensorReader& reader;
  py::handle like;  // gives them their device and dtype
  size_t item_bytes;
  DLDevice device;
  std::vector<py::object> blocks;
  std::vector<std::unique_ptr<DLManagedTensorVersioned, void (*)(DLManagedTensorVersioned*)>>
      gpu_blocks;
  std::exception_ptr failure;  // such as torch's OutOfMemoryError, which is raised as it is

  static void* allocate(void* user, size_t bytes) {
    Scratch& self = *static_cast<Scratch*>(user);
    // A GPU's small kernels wait for the host, so their scratch avoids Python. If that fails,
    // `new_empty` fails too, and raises torch's own error.
    if (self.device.device_type == kDLCUDA && self.reader.allocate_by_dlpack) {
      int64_t size = bytes;
      DLTensor prototype{nullptr, self.device, 1, {kDLUInt, 8, 1}, &size};
      DLManagedTensorVersioned* block;
      const auto ignore_error = [](void*, const char*, const char*) {};
      if (self.reader.allocate_by_dlpack(&prototype, &block, nullptr, ignore_error) == 0) {
        self.gpu_blocks.emplace_back(block, block->deleter);
        return static_cast<char*>(block->dl_tensor.data) + block->dl_tensor.byte_offset;
      }
    }
    const py::gil_scoped_acquire gil;
    try {
      const size_t items = (bytes + self.item_bytes - 1) / self.item_bytes;
      return self.reader.address_of(self.blocks.emplace_back(self.like.attr("new_empty")(items)));
    } catch (const std::exception&) {
      self.failure = std::current_exception();
      return nullptr;
    }
  }
};

class Library {
 public:
  // `entry` is the address of a loaded library's cvops_library().
  explicit Library(uintptr_t entry)
      : library_(reinterpret_cast<decltype(&cvops_library)>(entry)()),
        reader_(py::module_::import("torch")) {}

  const char* interface_version() const { return library_->interface_version; }

  py::dict constants() const {
    py::dict all;
    for (int i = 0; i < library_->constant_count; ++i) {
      const auto [name, text, integer] = library_->constants[i];
      all[name] = text ? py::object(py::str(text)) : py::int_(integer);
    }
    return all;
  }

  py::tuple launch(const py::str& name, int threads, int device, uintptr_t stream,
                   const py::tuple& tensors, const py::dict& keywords) const {
    const char* kernel = text_of(name);
    if (tensors.size() > CVOPS_MAX_TENSORS || keywords.size() > CVOPS_MAX_OPTIONS)
      throw py::value_error(py::str("{}: got too many tensors or options").format(name));
    View views[CVOPS_MAX_TENSORS];
    const DLTensor* given[CVOPS_MAX_TENSORS] = {};
    int tensor_count = 0, option_count = 0;
    for (const py::handle tensor : tensors) {
      const int i = tensor_count++;
      if (!tensor.is_none()) reader_.read(tensor, views[i]), given[i] = &views[i];
    }
    CvopsOption options[CVOPS_MAX_OPTIONS];
    for (const auto [key, value] : keywords)
      read_option(kernel, key, value, options[option_count++]);

    Scratch scratch{reader_};
    if (given[0]) {
      scratch.like = *tensors.begin(), scratch.item_bytes = given[0]->dtype.bits / 8;
      scratch.device = given[0]->device;
    }
    const CvopsHost host{&scratch,
                         Scratch::allocate,
                         openmp ? run_on_threads : nullptr,
                         threads,
                         device,
                         reinterpret_cast<void*>(stream)};
    CvopsOutcome outcome;
    CvopsStatus status;
    {
      const py::gil_scoped_release released;
      status =
          library_->launch(kernel, &host, given, tensor_count, options, option_count, &outcome);
    }

    if (scratch.failure) std::rethrow_exception(scratch.failure);
    if (status == CVOPS_INVALID_ARGUMENT) throw py::value_error(outcome.message);
    if (status == CVOPS_OUT_OF_MEMORY) throw std::bad_alloc();
    if (status != CVOPS_OK) throw std::runtime_error(outcome.message);
    py::tuple results(outcome.result_count);
    for (int i = 0; i < outcome.result_count; ++i) results[i] = outcome.results[i];
    return results;
  }

 private:
  const CvopsLibrary* library_;
  TensorReader reader_;
};

}  // namespace

PYBIND11_MODULE(_host, module, py::mod_gil_not_used()) {
  module.attr("interface_version") = CVOPS_INTERFACE_VERSION;
  module.def("borrow_threads", borrow_threads, py::arg("gomp_parallel") = 0,
             py::arg("kmpc_global_thread_num") = 0, py::arg("kmpc_push_num_threads") = 0,
             py::arg("kmpc_fork_call") = 0);
  module.def("use_one_thread", [] { openmp = nullptr; });
  py::class_<Library>(module, "Library", py::module_local())
      .def(py::init<uintptr_t>())
      .def("interface_version", &Library::interface_version)
      .def("constants", &Library::constants)
      .def("launch", &Library::launch);
}

// Python's host of the kernel libraries, and the only file that depends on a version of Python.
// It reads tensors through DLPack or their attributes, so it depends on no release of torch.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <exception>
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

  py::handle torch_dtype(DLDataType type) const {
    return std::find_if(dtypes_.begin(), dtypes_.end(), [&](const auto& each) {
      return each.second.code == type.code && each.second.bits == type.bits;
    })->first;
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

void read_option(const char* kernel, const char* name, py::handle value, CvopsOption& option) {
  option.name = name, option.length = 1;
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

// ---- Calling a library

py::tuple tuple_of(const int64_t* items, int count) {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(items[i]));
  return tuple;
}

// For torch.from_dlpack, which copies the shape and strides, and borrows the memory.
py::capsule capsule_of(const DLTensor& view) {
  const auto destroy = [](DLManagedTensor* managed) { delete managed; };
  return py::capsule(new DLManagedTensor{view, nullptr, destroy}, "dltensor");
}

// The functions of callbacks.py, and what reads tensors.
struct Torch {
  explicit Torch(const py::module_& callbacks)
      : reader(py::module_::import("torch")),
        new_output(callbacks.attr("new_output")),
        multiply(callbacks.attr("multiply")),
        settings{callbacks.attr("allows_tf32"), callbacks.attr("is_deterministic")} {}

  TensorReader reader;
  py::object new_output, multiply, settings[2];  // the last in the order of CvopsSetting
};

// One call's arguments, and the callbacks that serve it with torch's tensors.
class Call {
 public:
  explicit Call(const Torch& torch) : torch_(torch) {}

  void add_tensor(py::handle tensor) {
    const int i = tensor_count_++;
    tensors_[i] = tensor.is_none() ? nullptr : &views_[i];
    if (tensors_[i]) torch_.reader.read(tensor, views_[i]);
    if (i == 0) first_ = tensor;
  }

  CvopsOption& add_option() { return options_[option_count_++]; }

  // Returns false if the call must be repeated in the library that has float64.
  bool make(CvopsCall* function, const char* name, int threads, int device, uintptr_t stream) {
    const CvopsHost host{this,
                         allocate,
                         release,
                         allocate_output,
                         multiply,
                         setting,
                         openmp ? run_on_threads : nullptr,
                         threads,
                         device,
                         reinterpret_cast<void*>(stream)};
    CvopsStatus status;
    {
      const py::gil_scoped_release released;
      status = function(name, &host, tensors_, tensor_count_, options_, option_count_, &outcome);
    }
    if (failure_) std::rethrow_exception(failure_);
    if (status == CVOPS_INVALID_ARGUMENT) throw py::value_error(outcome.message);
    if (status == CVOPS_OUT_OF_MEMORY) throw std::bad_alloc();
    if (status == CVOPS_FAILED) throw std::runtime_error(outcome.message);
    return status == CVOPS_OK;
  }

  CvopsOutcome outcome;
  py::object outputs[CVOPS_MAX_OUTPUTS];

 private:
  // Scratch memory, which is held by one of the two.
  struct Block {
    DLManagedTensorVersioned* managed;
    PyObject* tensor;
  };

  // Runs a callback's Python. Its exception, such as torch's OutOfMemoryError, is raised as it is
  // once the library has returned.
  template <typename Body>
  static int with_python(void* user, const Body& body) {
    Call& self = *static_cast<Call*>(user);
    const py::gil_scoped_acquire gil;
    try {
      body(self);
      return 0;
    } catch (const std::exception&) {
      self.failure_ = std::current_exception();
      return -1;
    }
  }

  static void* allocate(void* user, size_t bytes) {
    Call& self = *static_cast<Call*>(user);
    const DLTensor& first = *self.tensors_[0];
    // A GPU's small kernels wait for the host, so their scratch avoids Python. If that fails,
    // `new_empty` fails too, and raises torch's own error.
    if (first.device.device_type == kDLCUDA && self.torch_.reader.allocate_by_dlpack) {
      int64_t size = bytes;
      DLTensor prototype{nullptr, first.device, 1, {kDLUInt, 8, 1}, &size};
      DLManagedTensorVersioned* block;
      const auto ignore_error = [](void*, const char*, const char*) {};
      if (self.torch_.reader.allocate_by_dlpack(&prototype, &block, nullptr, ignore_error) == 0) {
        self.blocks_.push_back({block, nullptr});
        return static_cast<char*>(block->dl_tensor.data) + block->dl_tensor.byte_offset;
      }
    }
    void* address = nullptr;
    with_python(user, [&](Call& self) {
      const size_t item_bytes = first.dtype.bits / 8;
      py::object block = self.first_.attr("new_empty")((bytes + item_bytes - 1) / item_bytes);
      address = self.torch_.reader.address_of(block);
      self.blocks_.push_back({nullptr, block.release().ptr()});
    });
    return address;
  }

  static void release(void* user, void*) {
    Call& self = *static_cast<Call*>(user);
    const Block block = self.blocks_.back();
    self.blocks_.pop_back();
    if (block.managed) return block.managed->deleter(block.managed);
    with_python(user, [&](Call&) { Py_DECREF(block.tensor); });
  }

  // DLPack's allocator would be quicker, but a tensor from it cannot be resized, and ignores
  // `record_stream`.
  static int allocate_output(void* user, int32_t index, DLTensor* output) {
    return with_python(user, [&](Call& self) {
      const TensorReader& reader = self.torch_.reader;
      self.outputs[index] =
          self.torch_.new_output(self.first_, tuple_of(output->shape, output->ndim),
                                 reader.torch_dtype(output->dtype), output->strides != nullptr);
      output->data = reader.address_of(self.outputs[index]);
    });
  }

  static int multiply(void* user, const DLTensor* left, const DLTensor* right,
                      const DLTensor* product) {
    return with_python(user, [&](Call& self) {
      self.torch_.multiply(capsule_of(*left), capsule_of(*right), capsule_of(*product));
    });
  }

  static int setting(void* user, CvopsSetting setting) {
    bool is_on = false;
    with_python(user, [&](Call& self) { is_on = self.torch_.settings[setting]().cast<bool>(); });
    return is_on;
  }

  const Torch& torch_;
  py::handle first_;  // gives new tensors their device
  View views_[CVOPS_MAX_TENSORS];
  const DLTensor* tensors_[CVOPS_MAX_TENSORS];
  CvopsOption options_[CVOPS_MAX_OPTIONS];
  int tensor_count_ = 0, option_count_ = 0;
  std::vector<Block> blocks_;
  std::exception_ptr failure_;
};

class Library {
 public:
  // `entry` is the address of a loaded library's cvops_library().
  explicit Library(uintptr_t entry)
      : library_(reinterpret_cast<decltype(&cvops_library)>(entry)()),
        torch_(py::module_::import("cvops.backends.bindings.callbacks")) {}

  const char* interface_version() const { return library_->interface_version; }

  py::dict constants() const {
    py::dict all;
    for (int i = 0; i < library_->constant_count; ++i) {
      const auto [name, text, integer] = library_->constants[i];
      all[name] = text ? py::object(py::str(text)) : py::int_(integer);
    }
    return all;
  }

  // Returns (name, [(name, type), ...], output names, is_private) for each op, with torch's types.
  py::list ops() const {
    constexpr const char* kTypes[] = {"bool", "int", "float", "str"};
    py::list all;
    for (const CvopsOp* op = library_->ops; op < library_->ops + library_->op_count; ++op) {
      py::list parameters, outputs;
      for (int i = 0; i < op->parameter_count; ++i) {
        const CvopsParameter& each = op->parameters[i];
        const std::string type = each.is_tensor ? "Tensor" : kTypes[each.type];
        parameters.append(py::make_tuple(each.name, type + (each.is_list       ? "[]"
                                                            : each.is_optional ? "?"
                                                                               : "")));
      }
      for (int i = 0; i < op->output_count; ++i) outputs.append(op->output_names[i]);
      all.append(py::make_tuple(op->name, parameters, outputs, bool(op->is_private)));
    }
    return all;
  }

  py::object run(int index, int threads, int device, uintptr_t stream,
                 const py::tuple& arguments) const {
    if (index < 0 || index >= library_->op_count) throw py::index_error();
    const CvopsOp& op = library_->ops[index];
    if (int(arguments.size()) != op.parameter_count) {
      throw py::value_error(py::str("{}: got {} arguments; expected {}")
                                .format(op.name, arguments.size(), op.parameter_count));
    }
    Call call(torch_);
    const CvopsParameter* parameter = op.parameters;
    for (const py::handle argument : arguments) {
      if (parameter->is_tensor) {
        call.add_tensor(argument);
      } else if (parameter->is_optional && argument.is_none()) {
        call.add_option() = {parameter->name, parameter->type, 0};
      } else {
        read_option(op.name, parameter->name, argument, call.add_option());
      }
      ++parameter;
    }
    if (!call.make(library_->run, op.name, threads, device, stream))
      return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    const auto output = [&](int i) {
      return call.outputs[i] ? std::move(call.outputs[i]) : py::object(py::none());
    };
    if (op.output_count == 1) return output(0);
    py::tuple outputs(op.output_count);
    for (int i = 0; i < op.output_count; ++i) outputs[i] = output(i);
    return outputs;
  }

  py::tuple launch(const py::str& name, int threads, int device, uintptr_t stream,
                   const py::tuple& tensors, const py::dict& keywords) const {
    const char* kernel = text_of(name);
    if (tensors.size() > CVOPS_MAX_TENSORS || keywords.size() > CVOPS_MAX_OPTIONS)
      throw py::value_error(py::str("{}: got too many tensors or options").format(name));
    Call call(torch_);
    for (const py::handle tensor : tensors) call.add_tensor(tensor);
    for (const auto [key, value] : keywords)
      read_option(kernel, text_of(key), value, call.add_option());
    if (!call.make(library_->launch, kernel, threads, device, stream))
      throw py::value_error(call.outcome.message);
    return tuple_of(call.outcome.results, call.outcome.result_count);
  }

 private:
  const CvopsLibrary* library_;
  Torch torch_;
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
      .def("ops", &Library::ops)
      .def("run", &Library::run)
      .def("launch", &Library::launch);
}

// libtorch's host of the kernel libraries. Loading it defines the operators cvops::_NAME_forward,
// which are what an AOTInductor package calls, so that a program with no Python can run one.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "bindings/torch_abi.h"

namespace cvops::hosts::torch {
namespace {

void check(Error error, const char* action) {
  if (error) throw std::runtime_error(std::string("cvops: torch could not ") + action);
}

// ---- Tensors

struct TensorDeleter {
  void operator()(Tensor tensor) const { core().delete_tensor_object(tensor); }
};
using OwnedTensor = std::unique_ptr<TensorHandle, TensorDeleter>;

// The view borrows the tensor's sizes and strides. A dtype or a device that no kernel takes stays
// in it as such, so that the library's refusal names the argument.
DLTensor view_of(const OwnedTensor& owned) {
  const Core& torch = core();
  const Tensor tensor = owned.get();
  DLTensor view{nullptr, {}, 0, {kDLOpaqueHandle, 0, 1}};
  int32_t dtype = 0, device_type = 0, device = 0;
  int64_t dims = 0;
  check(torch.get_dtype(tensor, &dtype) || torch.get_device_type(tensor, &device_type) ||
            torch.get_device_index(tensor, &device) || torch.get_dim(tensor, &dims) ||
            torch.get_sizes(tensor, &view.shape) || torch.get_strides(tensor, &view.strides) ||
            torch.get_data_ptr(tensor, &view.data),
        "read an argument; expected a dense tensor");
  view.ndim = dims;
  view.device = device_type == torch.cuda
                    ? DLDevice{kDLCUDA, device}
                    : DLDevice{device_type == torch.cpu ? kDLCPU : kDLExtDev, 0};
  for (const auto& each : torch.dtypes) {
    if (each.number == dtype) view.dtype = each.type;
  }
  return view;
}

int32_t torch_dtype(DLDataType type) {
  for (const auto& each : core().dtypes) {
    if (each.type.code == type.code && each.type.bits == type.bits) return each.number;
  }
  return -1;
}

// Returns null if torch has no memory for it.
OwnedTensor new_tensor(const DLTensor& wanted, int32_t dtype) {
  std::vector<int64_t> strides(wanted.ndim + 1, 1);
  for (int axis = wanted.ndim - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * std::max<int64_t>(wanted.shape[axis], 1);
  const bool is_cuda = wanted.device.device_type == kDLCUDA;
  Tensor tensor = nullptr;
  core().empty_strided(wanted.ndim, wanted.shape, wanted.strides ? wanted.strides : strides.data(),
                       dtype, is_cuda ? core().cuda : core().cpu,
                       is_cuda ? wanted.device.device_id : -1, &tensor);
  return OwnedTensor(tensor);
}

OwnedTensor new_tensor(const DLTensor& wanted) {
  return new_tensor(wanted, torch_dtype(wanted.dtype));
}

OwnedTensor copied_to(DLDevice device, const OwnedTensor& source) {
  DLTensor wanted = view_of(source);
  wanted.device = device, wanted.strides = nullptr;
  int32_t dtype;  // It may be one that the view cannot name.
  core().get_dtype(source.get(), &dtype);
  OwnedTensor target = new_tensor(wanted, dtype);
  check(!target || core().copy_(target.get(), source.get(), false),
        "copy a tensor between devices");
  return target;
}

// ---- One call

class Call {
 public:
  // Takes over the arguments on the stack. Nothing in here throws for a bad argument, since those
  // after it would then be lost.
  Call(const CvopsOp& op, const Value* stack) : op_(op) {
    for (int i = 0; i < op.parameter_count; ++i) take(op.parameters[i], stack[i]);
    backend_ = take_text(stack[op.parameter_count]);
  }

  void run_onto(Value* stack) {
    const DLDevice device = view_of(inputs_[0]).device;
    const bool is_cuda = device.device_type == kDLCUDA;
    if (backend_ != "auto" && backend_ != (is_cuda ? "cuda" : "cpu")) {
      throw std::runtime_error(op_.name + (": the " + backend_) +
                               " backend was asked for, which needs Python or another device");
    }
    if (!is_cuda || find_op(cuda_library(), op_.name)) {
      run_on(device);
    } else {  // A sequential op, such as soft_nms, has kernels only for the CPU.
      for (OwnedTensor& input : inputs_) input = input ? copied_to(kCpu, input) : nullptr;
      run_on(kCpu);
      for (OwnedTensor& output : outputs_) output = output ? copied_to(device, output) : nullptr;
    }
    for (int i = 0; i < op_.output_count; ++i)
      stack[i] = reinterpret_cast<Value>(outputs_[i].release());
  }

 private:
  static constexpr DLDevice kCpu{kDLCPU, 0};

  static std::string take_text(Value value) {
    const char* data = "";
    core().string_c_str(reinterpret_cast<String>(value), &data);
    std::string text = data;
    core().delete_string(reinterpret_cast<String>(value));
    return text;
  }

  static Value take_optional(Value value) {
    Value* const box = reinterpret_cast<Value*>(value);
    const Value content = *box;
    core().delete_stable_ivalue ? void(core().delete_stable_ivalue(box)) : delete box;
    return content;
  }

  void take(const CvopsParameter& parameter, Value value) {
    const bool is_absent = parameter.is_optional && !value;
    if (parameter.is_optional && value) value = take_optional(value);
    if (parameter.is_tensor)
      return inputs_[arguments_.tensor_count++].reset(reinterpret_cast<Tensor>(value));

    const int index = arguments_.option_count++;
    CvopsOption& option = arguments_.options[index] = {parameter.name, parameter.type, !is_absent};
    // An integer and a number both arrive as their 64 bits.
    if (parameter.is_list) {
      const List list = reinterpret_cast<List>(value);
      size_t length = 0;
      core().list_size(list, &length);
      option.length = std::min<size_t>(length, INT32_MAX);  // The library refuses a long one.
      for (size_t i = 0; i < length && i < CVOPS_MAX_LIST_LENGTH; ++i) {
        core().list_get_item(list, i, &value);
        std::memcpy(&option.value.integers[i], &value, sizeof(value));
      }
      core().delete_list(list);
    } else if (parameter.type == CVOPS_TEXT) {
      option.value.text = (texts_[index] = take_text(value)).c_str();
    } else {
      if (parameter.type == CVOPS_FLAG) value = uint8_t(value) != 0;
      std::memcpy(&option.value, &value, sizeof(value));
    }
  }

  void run_on(DLDevice device) {
    DLTensor views[CVOPS_MAX_TENSORS];
    for (int i = 0; i < arguments_.tensor_count; ++i) {
      bool is_defined = false;  // An undefined tensor is C++'s usual way to leave one out.
      if (inputs_[i]) core().is_defined(inputs_[i].get(), &is_defined);
      arguments_.tensors[i] = is_defined ? &(views[i] = view_of(inputs_[i])) : nullptr;
    }
    device_ = device;
    // The stable interface cannot read torch's settings, so `setting` stays null.
    CvopsHost host{this, allocate, release, allocate_output, multiply, nullptr, run_on_threads};
    uint32_t threads = 1;
    core().get_num_threads(&threads);
    host.threads = threads, host.device = device.device_id;
    const bool is_cuda = device.device_type == kDLCUDA;
    if (is_cuda)
      check(cuda().get_current_cuda_stream(host.device, &host.stream), "find its CUDA stream");
    run(is_cuda ? cuda_library() : cpu_library(), op_.name, host, arguments_);
  }

  static void* allocate(void* user, size_t bytes) {
    Call& self = *static_cast<Call*>(user);
    int64_t size = bytes;
    OwnedTensor block = new_tensor({nullptr, self.device_, 1, {kDLUInt, 8, 1}, &size});
    void* data = nullptr;
    if (block) core().get_data_ptr(self.scratch_.emplace_back(std::move(block)).get(), &data);
    return data;
  }

  static void release(void* user, void*) { static_cast<Call*>(user)->scratch_.pop_back(); }

  static int allocate_output(void* user, int32_t index, DLTensor* wanted) {
    const OwnedTensor& output = static_cast<Call*>(user)->outputs_[index] = new_tensor(*wanted);
    return !output || core().get_data_ptr(output.get(), &wanted->data);
  }

  static int multiply(void*, const DLTensor* left, const DLTensor* right, const DLTensor* product) {
    const auto borrow = [](const DLTensor* view) {
      Tensor tensor = nullptr;
      core().create_tensor_from_blob(view->data, view->ndim, view->shape, view->strides, 0,
                                     torch_dtype(view->dtype), core().cuda, view->device.device_id,
                                     &tensor);
      return OwnedTensor(tensor);
    };
    const OwnedTensor tensors[] = {borrow(product), borrow(left), borrow(right)};
    return !tensors[0] || !tensors[1] || !tensors[2] ||
           cuda().bmm_out(tensors[0].get(), tensors[1].get(), tensors[2].get());
  }

  static void run_on_threads(void*, int32_t threads, void (*task)(void*), void* argument) {
    std::pair job(task, argument);
    core().parallel_for(0, threads, 1, [](int64_t, int64_t, void* erased) {
      const auto [task, argument] = *static_cast<decltype(job)*>(erased);
      task(argument);
    }, &job);
  }

  const CvopsOp& op_;
  Arguments arguments_;
  std::string texts_[CVOPS_MAX_OPTIONS], backend_;
  OwnedTensor inputs_[CVOPS_MAX_TENSORS], outputs_[CVOPS_MAX_OUTPUTS];
  std::vector<OwnedTensor> scratch_;
  DLDevice device_;
};

// ---- Defining the operators

void call(int index, Value* stack) {
  char message[CVOPS_MESSAGE_SIZE];
  const CvopsOp& op = cpu_library().ops[index];
  try {
    return Call(op, stack).run_onto(stack);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof(message), "%s", error.what());
  }
  // torch throws, since its C++ library may be another than this file's, and not know its
  // exceptions.
  core().check(false, op.name, __FILE__, __LINE__, message);
}

// A boxed kernel is a plain function with no argument for its op, so each op needs its own.
constexpr int kMostOps = 192;

template <int... Index>
constexpr std::array<BoxedKernel*, kMostOps> boxed_kernels(std::integer_sequence<int, Index...>) {
  return {[](Value* stack, uint64_t, uint64_t) { call(Index, stack); }...};
}

// Every integer is a SymInt, so that Python can trace any of them if it finds this schema defined.
std::string signature_of(const CvopsOp& op) {
  constexpr const char* kTypes[] = {"bool", "SymInt", "float", "str"};
  std::string text = "(";
  for (const CvopsParameter* each = op.parameters; each < op.parameters + op.parameter_count;
       ++each) {
    text += each->is_tensor ? "Tensor" : kTypes[each->type];
    text += std::string(each->is_list ? "[] " : each->is_optional ? "? " : " ") + each->name + ", ";
  }
  text += "str backend) -> (Tensor";
  for (int i = 1; i < op.output_count; ++i) text += ", Tensor";
  return text + ")";
}

// Returns false if the operator exists already. The stable interface has no other way to ask.
bool try_to_define(Library schemas, const std::string& schema) {
  constexpr int kOnlyFatalErrors = 3;
  int unused = 0;
  int& log_level = core().log_level ? *core().log_level : unused;
  const int previous = std::exchange(log_level, kOnlyFatalErrors);
  const Error error = core().library_def(schemas, schema.c_str());
  log_level = previous;
  return !error;
}

void define_operators() {
  constexpr auto kKernels = boxed_kernels(std::make_integer_sequence<int, kMostOps>{});
  const CvopsLibrary& library = cpu_library();
  check(library.op_count > kMostOps, "be given so many ops");
  // These are never deleted, since that would remove the operators.
  Library schemas, kernels;
  check(core().library_init_fragment("cvops", __FILE__, __LINE__, &schemas) ||
            core().library_init_impl("cvops", "CompositeExplicitAutograd", __FILE__, __LINE__,
                                     &kernels),
        "open the namespace cvops");
  for (int i = 0; i < library.op_count; ++i) {
    const CvopsOp& op = library.ops[i];
    if (op.is_private) continue;
    const std::string name = std::string("_") + op.name + "_forward";
    // torch refuses a second definition. Then Python's cvops, or another copy of this library, was
    // loaded earlier and serves all of the ops. registry/opaque.py handles the other order.
    if (!try_to_define(schemas, name + signature_of(op))) return;
    check(core().library_impl(kernels, name.c_str(), kKernels[i], kAbiVersion),
          "register a kernel");
  }
}

// An exception would end the process here, since it cannot pass through the system's loader.
const struct OnLoad {
  OnLoad() {
    try {
      define_operators();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\ncvops: its operators are not defined\n", error.what());
    }
  }
} on_load;

}  // namespace
}  // namespace cvops::hosts::torch

// ONNX Runtime's host of the CPU's kernel libraries. It registers each public op as a node in the
// domain "cvops". docs/reference/nodes.md says how a node carries the op's arguments, and
// backends/onnx/nodes.py writes them.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// ONNX Runtime's header uses this annotation of Microsoft's, which older MinGW headers lack.
#if defined(__MINGW32__)
#include <specstrings.h>
#ifndef _Frees_ptr_opt_
#define _Frees_ptr_opt_
#endif
#endif

#include "bindings/libraries.h"
#include "bindings/third_party/onnxruntime/onnxruntime_c_api.h"

namespace cvops::hosts::onnxruntime {
namespace {

// ONNX Runtime 1.18 is the first release that takes the dtypes of a node's outputs from the graph.
constexpr uint32_t kApiVersion = 18;

// ---- Errors

// Discards the status of a call that may fail.
bool succeeds(const OrtApi& ort, OrtStatus* status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

void check(const OrtApi& ort, OrtStatus* status) {
  if (!status) return;
  const std::string message = ort.GetErrorMessage(status);
  ort.ReleaseStatus(status);
  throw std::runtime_error(message);
}

[[noreturn]] void refuse(const CvopsOp& op, const std::string& complaint) {
  throw std::runtime_error(op.name + (": " + complaint));
}

// The runtime's C++ library may be another than this file's, so no exception may reach it.
template <typename Body>
OrtStatus* status_of(const OrtApi& ort, const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return ort.CreateStatus(ORT_FAIL, error.what());
  }
}

// ---- Tensors

struct KnownDtype {
  ONNXTensorElementDataType element;
  DLDataType type;
  const char* name;
};

constexpr KnownDtype kDtypes[] = {
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, {kDLFloat, 32, 1}, "float32"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, {kDLFloat, 64, 1}, "float64"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, {kDLFloat, 16, 1}, "float16"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, {kDLBfloat, 16, 1}, "bfloat16"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, {kDLInt, 64, 1}, "int64"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, {kDLInt, 32, 1}, "int32"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, {kDLInt, 16, 1}, "int16"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, {kDLInt, 8, 1}, "int8"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, {kDLUInt, 8, 1}, "uint8"},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, {kDLBool, 8, 1}, "bool"}};

bool operator==(DLDataType a, DLDataType b) { return a.code == b.code && a.bits == b.bits; }

std::string name_of(DLDataType type) {
  for (const KnownDtype& each : kDtypes) {
    if (each.type == type) return each.name;
  }
  return "another dtype";
}

size_t bytes_of(const DLTensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

// A DLTensor with room for its shape. ONNX Runtime's tensors are contiguous, so it has no strides.
struct View : DLTensor {
  int64_t own_shape[CVOPS_MAX_RANK];

  // A dtype or a rank that no kernel takes stays as such, so that the library's refusal names the
  // argument.
  void read(const OrtApi& ort, const OrtValue* value) {
    OrtTensorTypeAndShapeInfo* info;
    check(ort, ort.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(ort.ReleaseTensorTypeAndShapeInfo)>
        owner(info, ort.ReleaseTensorTypeAndShapeInfo);
    ONNXTensorElementDataType element;
    size_t rank;
    check(ort, ort.GetTensorElementType(info, &element));
    check(ort, ort.GetDimensionsCount(info, &rank));
    check(ort, ort.GetDimensions(info, own_shape, std::min<size_t>(rank, CVOPS_MAX_RANK)));
    static_cast<DLTensor&>(*this) = {
        nullptr, {kDLCPU, 0}, int32_t(rank), {kDLOpaqueHandle, 0, 1}, own_shape};
    check(ort, ort.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    for (const KnownDtype& each : kDtypes) {
      if (each.element == element) dtype = each.type;
    }
  }
};

// ---- Threads

// The size of a session's thread pool, which the runtime does not tell. The number of cores would
// not do, since some kernels repeat work for each thread that they are told of.
class PoolSize {
 public:
  // A session's nodes share one. Its logger is the only handle on the session that a node has.
  static std::shared_ptr<PoolSize> of_session(const OrtApi& ort, const OrtKernelInfo* info) {
    static std::mutex mutex;
    static std::map<const OrtLogger*, std::weak_ptr<PoolSize>> sessions;
    const OrtLogger* logger = nullptr;
    if (!succeeds(ort, ort.KernelInfo_GetLogger(info, &logger)))
      return std::make_shared<PoolSize>();
    const std::lock_guard lock(mutex);
    for (auto each = sessions.begin(); each != sessions.end();)
      each = each->second.expired() ? sessions.erase(each) : std::next(each);
    std::shared_ptr<PoolSize> size = sessions[logger].lock();
    if (!size) sessions[logger] = size = std::make_shared<PoolSize>();
    return size;
  }

  // A count misses the threads that are busy, so calls 1, 2, 4, 8 and so on count again.
  int32_t get(const OrtApi& ort, const OrtKernelContext* context) {
    static const int32_t cores = std::max(std::thread::hardware_concurrency(), 1u);
    const uint64_t call = ++calls_;
    if (threads_ < cores && (call & (call - 1)) == 0) {
      const int32_t counted = count(ort, context, cores);
      if (counted > threads_) threads_ = counted;
    }
    return threads_;
  }

 private:
  // Holds each thread that arrives, until a millisecond passes in which no other one does.
  static int32_t count(const OrtApi& ort, const OrtKernelContext* context, int32_t cores) {
    struct Roll {
      int32_t cores;
      std::atomic<int32_t> present{0};
      std::atomic<bool> is_closed{false};
    } roll{cores};
    const auto attend = [](void* erased, size_t) {
      using Clock = std::chrono::steady_clock;
      Roll& roll = *static_cast<Roll*>(erased);
      if (roll.is_closed) return;
      const int32_t place = ++roll.present;
      const auto deadline = Clock::now() + std::chrono::milliseconds(1);
      for (; !roll.is_closed; std::this_thread::yield()) {
        const bool is_last = place == roll.present && Clock::now() > deadline;
        if (is_last || place == roll.cores) roll.is_closed = true;
      }
    };
    check(ort, ort.KernelContext_ParallelFor(context, attend, cores, 0, &roll));
    return roll.present;
  }

  std::atomic<uint64_t> calls_{0};
  std::atomic<int32_t> threads_{1};
};

// ---- Options

// A node's inputs are the op's tensors, and then the options that a graph may compute.
std::vector<const CvopsParameter*> inputs_of(const CvopsOp& op) {
  std::vector<const CvopsParameter*> tensors, options;
  for (const auto* each = op.parameters; each < op.parameters + op.parameter_count; ++each) {
    if (each->is_tensor) {
      tensors.push_back(each);
    } else if (each->type == CVOPS_INTEGERS || each->type == CVOPS_NUMBERS) {
      options.push_back(each);
    }
  }
  tensors.insert(tensors.end(), options.begin(), options.end());
  return tensors;
}

// The library refuses a list that is too long, by its length alone.
void set_items(CvopsOption& option, const void* items, size_t count) {
  option.length = std::min<size_t>(count, INT32_MAX);
  if (count) std::memcpy(&option.value, items, 8 * std::min<size_t>(count, CVOPS_MAX_LIST_LENGTH));
}

// Numbers are written as text, since a float attribute would round them to 32 bits.
bool parse_numbers(std::string text, CvopsOption& option) {
  if (text == "none") text.clear();
  // strtod expects the decimal point of the program's locale.
  std::replace(text.begin(), text.end(), '.', *std::localeconv()->decimal_point);
  std::vector<double> numbers;
  for (char *next = text.data(), *end; *next; next = end) {
    numbers.push_back(std::strtod(next, &end));
    if (end == next || (*end && *end != ' ')) return false;
  }
  set_items(option, numbers.data(), numbers.size());
  return true;
}

// One node of a graph. Any number of threads may run it at once.
struct Node {
  Node(const OrtApi& ort, const CvopsOp& op, const OrtKernelInfo* info)
      : ort(ort), op(op), inputs(inputs_of(op)), pool_size(PoolSize::of_session(ort, info)) {
    size_t output_count;
    check(ort, ort.KernelInfo_GetOutputCount(info, &output_count));
    if (output_count != size_t(op.output_count)) {
      refuse(op, "the node has " + std::to_string(output_count) + " outputs; expected " +
                     std::to_string(op.output_count));
    }
    for (const auto* each = op.parameters; each < op.parameters + op.parameter_count; ++each) {
      if (each->is_tensor) continue;
      const bool has_attribute = read_attribute(info, *each), is_input = has_input(info, *each);
      if (has_attribute && is_input)
        refuse(op, each->name + std::string(" is both an attribute and an input; expected one"));
      if (has_attribute || is_input) continue;
      const bool is_text = each->type == CVOPS_TEXT || each->type == CVOPS_NUMBERS;
      refuse(op, std::string("the node has no attribute ") + each->name + " of type " +
                     (is_text ? "string" : (each->is_list ? "ints" : "int")));
    }
  }

  const OrtApi& ort;
  const CvopsOp& op;
  const std::vector<const CvopsParameter*> inputs;
  const std::shared_ptr<PoolSize> pool_size;
  Arguments attributes;  // the options that are the same in every call

 private:
  bool has_input(const OrtKernelInfo* info, const CvopsParameter& parameter) const {
    const size_t place = std::find(inputs.begin(), inputs.end(), &parameter) - inputs.begin();
    size_t size = 0;  // It counts the null at the end, and an absent input has an empty name.
    return succeeds(ort, ort.KernelInfo_GetInputName(info, place, nullptr, &size)) && size > 1;
  }

  // Returns false if the node has no attribute of that name and of the right type.
  bool read_attribute(const OrtKernelInfo* info, const CvopsParameter& parameter) {
    const char* name = parameter.name;
    CvopsOption option{name, parameter.type, 1};
    size_t size = 0;
    if (parameter.type == CVOPS_TEXT || parameter.type == CVOPS_NUMBERS) {
      if (!succeeds(ort, ort.KernelInfoGetAttribute_string(info, name, nullptr, &size)))
        return false;
      std::string& text = texts_[attributes.option_count].assign(size, '\0');
      check(ort, ort.KernelInfoGetAttribute_string(info, name, text.data(), &size));
      text.pop_back();
      option.value.text = text.c_str();
      if (parameter.type == CVOPS_NUMBERS && !parse_numbers(text, option))
        refuse(op, name + (" is '" + text + "'; expected numbers with spaces between them"));
    } else if (parameter.is_list) {
      // An attribute of another type reads as an empty list.
      if (!succeeds(ort, ort.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) ||
          !size)
        return false;
      std::vector<int64_t> items(size);
      check(ort, ort.KernelInfoGetAttributeArray_int64(info, name, items.data(), &size));
      set_items(option, items.data(), size);
    } else if (!succeeds(ort,
                         ort.KernelInfoGetAttribute_int64(info, name, option.value.integers))) {
      return false;
    }
    attributes.options[attributes.option_count++] = option;
    return true;
  }

  std::string texts_[CVOPS_MAX_OPTIONS];
};

// ---- One call

class Call {
 public:
  Call(const Node& node, OrtKernelContext* context)
      : node_(node), ort_(node.ort), context_(context), arguments_(node.attributes) {}
  Call(const Call&) = delete;

  ~Call() {
    for (const StandIn& output : stand_ins_) {
      if (output.block) allocator_->Free(allocator_, output.block);
    }
    if (allocator_) ort_.ReleaseAllocator(allocator_);
  }

  void run() {
    read_inputs();
    find_allocator();
    const int32_t threads = node_.pool_size->get(ort_, context_);
    const CvopsHost host{this,    allocate, release,        allocate_output,
                         nullptr, nullptr,  run_on_threads, threads};
    try {
      hosts::run(cpu_library(), node_.op.name, host, arguments_);
    } catch (const std::runtime_error&) {
      if (!failure_.empty()) refuse(node_.op, failure_);
      throw;
    }
    for (const StandIn& output : stand_ins_) {
      if (output.target) std::memcpy(output.target, aligned(output.block), output.bytes);
    }
  }

 private:
  static constexpr uintptr_t kAlignment = 64;

  // Memory in place of an output that has no name, or that the program has bound to an address
  // that the kernels cannot take.
  struct StandIn {
    void *block, *target;
    size_t bytes;
  };

  static void* aligned(void* block) {
    return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(block) + kAlignment - 1) &
                                   ~(kAlignment - 1));
  }

  void read_inputs() {
    size_t count;
    check(ort_, ort_.KernelContext_GetInputCount(context_, &count));
    for (size_t place = 0; place < node_.inputs.size(); ++place) {
      const CvopsParameter& parameter = *node_.inputs[place];
      const OrtValue* value = nullptr;
      if (place < count) check(ort_, ort_.KernelContext_GetInput(context_, place, &value));
      if (parameter.is_tensor) {
        if (value) views_[place].read(ort_, value);
        arguments_.tensors[arguments_.tensor_count++] = value ? &views_[place] : nullptr;
      } else if (value) {
        read_option(parameter, value);
      }
    }
  }

  void read_option(const CvopsParameter& parameter, const OrtValue* value) {
    View view;
    view.read(ort_, value);
    const DLDataType expected{uint8_t(parameter.type == CVOPS_INTEGERS ? kDLInt : kDLFloat), 64, 1};
    if (!(view.dtype == expected) || view.ndim > 1)
      refuse(node_.op, parameter.name + (" must be a scalar or a vector of " + name_of(expected)));
    CvopsOption& option = arguments_.options[arguments_.option_count++];
    option = {parameter.name, parameter.type};
    set_items(option, view.data, view.ndim ? view.shape[0] : 1);
  }

  // The session's arena spares scratch the page faults of new memory.
  void find_allocator() {
    OrtMemoryInfo* memory;
    check(ort_, ort_.CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    OrtStatus* status = ort_.KernelContext_GetAllocator(context_, memory, &allocator_);
    ort_.ReleaseMemoryInfo(memory);
    check(ort_, status);
  }

  // The block has room for `bytes` after it is aligned. The arena throws if it has no memory.
  void* new_block(size_t bytes) noexcept try {
    return allocator_->Alloc(allocator_, bytes + kAlignment);
  } catch (...) {
    return nullptr;
  }

  static void* allocate(void* user, size_t bytes) {
    Call& self = *static_cast<Call*>(user);
    void*& block = self.scratch_.emplace_back();
    if ((block = self.new_block(bytes))) return aligned(block);
    self.scratch_.pop_back();
    return nullptr;
  }

  static void release(void* user, void*) {
    Call& self = *static_cast<Call*>(user);
    self.allocator_->Free(self.allocator_, self.scratch_.back());
    self.scratch_.pop_back();
  }

  static int allocate_output(void* user, int32_t index, DLTensor* wanted) {
    Call& self = *static_cast<Call*>(user);
    try {
      wanted->data = self.new_output(index, *wanted);
      return 0;
    } catch (const std::exception& error) {
      self.failure_ = error.what();
      return -1;
    }
  }

  void* new_output(int index, const DLTensor& wanted) {
    if (wanted.strides) throw std::runtime_error("the plan wants an output that is not contiguous");
    OrtValue* value = nullptr;
    check(ort_, ort_.KernelContext_GetOutput(context_, index, wanted.shape, wanted.ndim, &value));
    View output{};
    if (value) output.read(ort_, value);
    // The runtime takes the dtype from the graph, so a wrong one there would overflow the output.
    if (value && !(output.dtype == wanted.dtype)) {
      throw std::runtime_error(std::string("the graph declares ") + node_.op.output_names[index] +
                               " as " + name_of(output.dtype) + "; expected " +
                               name_of(wanted.dtype));
    }
    const size_t bytes = bytes_of(wanted);
    if (bytes == 0 || (value && output.data == aligned(output.data))) return output.data;
    StandIn& stand_in = stand_ins_[index];
    if (!stand_in.block) stand_in = {new_block(bytes), output.data, bytes};
    if (!stand_in.block) throw std::runtime_error("there is no memory for an output");
    return aligned(stand_in.block);
  }

  static void run_on_threads(void* user, int32_t threads, void (*task)(void*), void* argument) {
    const Call& self = *static_cast<Call*>(user);
    std::pair job(task, argument);
    const auto work = [](void* erased, size_t) {
      const auto [task, argument] = *static_cast<decltype(job)*>(erased);
      task(argument);
    };
    if (!succeeds(self.ort_,
                  self.ort_.KernelContext_ParallelFor(self.context_, work, threads, 0, &job)))
      work(&job, 0);
  }

  const Node& node_;
  const OrtApi& ort_;
  OrtKernelContext* const context_;
  OrtAllocator* allocator_ = nullptr;
  Arguments arguments_;
  View views_[CVOPS_MAX_TENSORS];
  std::vector<void*> scratch_;
  StandIn stand_ins_[CVOPS_MAX_OUTPUTS] = {};
  std::string failure_;  // why an output could not be created
};

// ---- Registering the ops

// The schema leaves every dtype open, since the plans check them. The runtime would then guess that
// each output has the dtype of the last input, unless the outputs are declared as one variadic list
// of mixed dtypes. For such a list it takes the dtypes that the graph declares.
struct CustomOp : OrtCustomOp {
  explicit CustomOp(const CvopsOp& op) : OrtCustomOp{kApiVersion}, op(op), inputs(inputs_of(op)) {
    using Base = const OrtCustomOp*;
    GetName = [](Base base) { return of(base).op.name; };
    GetExecutionProviderType = [](Base) { return "CPUExecutionProvider"; };

    GetInputTypeCount = [](Base base) { return of(base).inputs.size(); };
    GetInputType = [](Base, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    GetInputMemoryType = [](Base, size_t) { return OrtMemTypeDefault; };
    GetInputCharacteristic = [](Base base, size_t place) {
      const CvopsParameter& input = *of(base).inputs[place];
      return input.is_tensor && !input.is_optional ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Base) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Base) { return 0; };

    GetOutputTypeCount = [](Base) { return size_t(1); };
    GetOutputType = GetInputType;
    GetOutputCharacteristic = [](Base, size_t) { return INPUT_OUTPUT_VARIADIC; };

    CreateKernelV2 = [](Base base, const OrtApi* ort, const OrtKernelInfo* info, void** node) {
      return status_of(*ort, [&] { *node = new Node(*ort, of(base).op, info); });
    };
    KernelComputeV2 = [](void* erased, OrtKernelContext* context) {
      const Node& node = *static_cast<const Node*>(erased);
      return status_of(node.ort, [&] { Call(node, context).run(); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  static const CustomOp& of(const OrtCustomOp* base) { return *static_cast<const CustomOp*>(base); }

  const CvopsOp& op;
  std::vector<const CvopsParameter*> inputs;
};

const std::vector<CustomOp>& custom_ops() {
  static const std::vector<CustomOp> all = [] {
    const CvopsLibrary& library = cpu_library();
    std::vector<CustomOp> ops;
    for (const CvopsOp* op = library.ops; op < library.ops + library.op_count; ++op) {
      if (!op->is_private) ops.emplace_back(*op);
    }
    return ops;
  }();
  return all;
}

// A domain must outlive its sessions, so each copy of the runtime in the process keeps one for
// good.
OrtCustomOpDomain* domain_for(const OrtApi& ort) {
  static std::mutex mutex;
  static std::map<const OrtApi*, OrtCustomOpDomain*> domains;
  const std::vector<CustomOp>& ops = custom_ops();
  const std::lock_guard lock(mutex);
  OrtCustomOpDomain*& domain = domains[&ort];
  if (domain) return domain;
  check(ort, ort.CreateCustomOpDomain("cvops", &domain));
  for (const CustomOp& op : ops) check(ort, ort.CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

#ifdef _WIN32
#define CVOPS_EXPORT __declspec(dllexport)
#else
#define CVOPS_EXPORT __attribute__((visibility("default")))
#endif

// ONNX Runtime calls this when a program registers the library.
extern "C" CVOPS_EXPORT OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                                  const OrtApiBase* base) {
  const OrtApi* ort = base->GetApi(kApiVersion);
  if (!ort)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "cvops needs ONNX Runtime 1.18 or later");
  return status_of(*ort, [&] { check(*ort, ort->AddCustomOpDomain(options, domain_for(*ort))); });
}

}  // namespace cvops::hosts::onnxruntime

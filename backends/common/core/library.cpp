// The C interface of include/cvops_kernels.h, around whichever ops and kernels are linked with this
// file.
#include "common/core/library.h"

#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>
#include <unordered_map>

#include "common/core/plan.h"
#include "common/core/signature.h"

namespace cvops {
namespace {

// An op's plan, and the memory that its entry in the library's list points to.
struct Op {
  Signature signature;
  std::vector<CvopsParameter> parameters;
  std::string outputs[CVOPS_MAX_OUTPUTS];
  const char* output_names[CVOPS_MAX_OUTPUTS];
  CvopsOp entry;
};

struct Exports {
  std::unordered_map<std::string_view, Signature> kernels;
  std::unordered_map<std::string_view, const Op*> ops;
  std::vector<CvopsOp> op_list;
  std::vector<CvopsConstant> constants;
};

// This is a function since other files' static initialisers may run before this file's.
Exports& exports() {
  static Exports& all = *new Exports;
  return all;  // It is never destroyed, as another thread may be in a kernel at exit.
}

// The host of one call, with the blocks of scratch that the call still holds.
struct Lender : CvopsHost {
  mutable std::vector<void*> blocks;

  static std::vector<void*>& blocks_of(const Context& context) {
    return static_cast<const Lender*>(context.host)->blocks;
  }

  Context context() const {
    return {run_on_threads && threads > 1 ? threads : 1, device,
            reinterpret_cast<uintptr_t>(stream), this};
  }
};

struct NeedsFloat64 {};

CvopsStatus report(CvopsStatus status, const char* message, CvopsOutcome* outcome) {
  std::snprintf(outcome->message, sizeof(outcome->message), "%s", message);
  return status;
}

// Turns the exception that is being handled into a status.
CvopsStatus report_exception(CvopsOutcome* outcome) try { throw; } catch (const NeedsFloat64&) {
  return report(CVOPS_NEEDS_FLOAT64, "this library has no float64 kernels", outcome);
} catch (const std::bad_alloc&) {
  return report(CVOPS_OUT_OF_MEMORY, "there is no memory for an output or for scratch", outcome);
} catch (const std::invalid_argument& error) {
  return report(CVOPS_INVALID_ARGUMENT, error.what(), outcome);
} catch (const std::exception& error) {
  return report(CVOPS_FAILED, error.what(), outcome);
}

CvopsStatus launch(const char* name, const CvopsHost* host, const DLTensor* const* tensors,
                   int32_t tensor_count, const CvopsOption* options, int32_t option_count,
                   CvopsOutcome* outcome) try {
  const Lender lender{*host};
  launch_kernel(name, lender.context(), tensors, tensor_count, options, option_count, *outcome);
  return CVOPS_OK;
} catch (...) {
  return report_exception(outcome);
}

CvopsStatus run_op(const char* name, const CvopsHost* host, const DLTensor* const* tensors,
                   int32_t tensor_count, const CvopsOption* options, int32_t option_count,
                   CvopsOutcome* outcome) try {
  const auto found = exports().ops.find(name);
  if (found == exports().ops.end()) reject((std::string("there is no op ") + name).c_str());
  const Op& op = *found->second;
  Arguments arguments;
  op.signature.bind_tensors(tensors, tensor_count, host->device, arguments);
  op.signature.bind_options(options, option_count, arguments);
  outcome->result_count = 0;
  // A kernel would ask too, but by then the plan has allocated and copied.
  if (arguments.tensors[0].dtype == Dtype::float64 && !has_float64()) ask_for_float64();
  const Lender lender{*host};
  const Plan plan(lender.context(), op.entry);
  const ScratchScope scope(plan);
  run(op.signature.kernel(), plan, arguments.values);
  plan.require_all_outputs();
  return CVOPS_OK;
} catch (...) {
  return report_exception(outcome);
}

}  // namespace

void reject(const char* message) { throw std::invalid_argument(message); }
void fail(const char* message) { throw std::runtime_error(message); }
void ask_for_float64() { throw NeedsFloat64{}; }

bool export_kernel(const Kernel& kernel) {
  return exports().kernels.emplace(kernel.name, kernel).second;
}

bool export_op(const Kernel& plan, const char* outputs, bool is_private) {
  Op& op = *new Op{Signature(plan)};
  op.parameters = op.signature.parameters();
  int count = 0;
  for (std::string_view names(outputs + 1, std::strlen(outputs) - 2); !names.empty(); ++count) {
    if (count == CVOPS_MAX_OUTPUTS) fail("cvops: an op declares too many outputs");
    op.output_names[count] = op.outputs[count].assign(take_name(names)).c_str();
  }
  op.entry = {
      plan.name, op.parameters.data(), int32_t(op.parameters.size()), op.output_names, count,
      is_private};
  exports().op_list.push_back(op.entry);
  return exports().ops.emplace(plan.name, &op).second;
}

bool export_constant(const char* name, int64_t value) {
  exports().constants.push_back({name, nullptr, value});
  return true;
}

bool export_constant(const char* name, const char* text) {
  exports().constants.push_back({name, text, 0});
  return true;
}

int64_t constant_named(const char* name) {
  for (const CvopsConstant& constant : exports().constants) {
    if (!std::strcmp(constant.name, name)) return constant.integer;
  }
  fail((std::string("cvops: there is no constant ") + name).c_str());
}

void launch_kernel(const char* name, const Context& context, const DLTensor* const* tensors,
                   int tensor_count, const CvopsOption* options, int option_count,
                   CvopsOutcome& outcome) {
  const auto found = exports().kernels.find(name);
  if (found == exports().kernels.end()) reject((std::string("there is no kernel ") + name).c_str());
  const Signature& signature = found->second;
  Arguments arguments;
  signature.bind_tensors(tensors, tensor_count, context.device, arguments);
  signature.bind_options(options, option_count, arguments);
  signature.bind_results(outcome, arguments);
  const ScratchScope scope(context);
  run(signature.kernel(), context, arguments.values);
}

void Context::allocate(std::initializer_list<Tensor*> tensors) const {
  constexpr int64_t kAlignment = 256;
  const auto room = [](const Tensor* tensor) {
    return tensor->address ? 0 : ceil_div(tensor->bytes(), kAlignment) * kAlignment;
  };
  int64_t total = 0;
  for (const Tensor* tensor : tensors) total += room(tensor);
  if (total == 0) return;
  // The list grows first, so that no block is lost if it cannot.
  void*& block = Lender::blocks_of(*this).emplace_back();
  char* next = static_cast<char*>(block = host->allocate(host->user, total));
  if (!next) throw std::bad_alloc();
  for (Tensor* tensor : tensors) {
    if (const int64_t bytes = room(tensor)) tensor->address = std::exchange(next, next + bytes);
  }
}

ScratchScope::ScratchScope(const Context& context)
    : context_(context), earlier_blocks_(Lender::blocks_of(context).size()) {}

ScratchScope::~ScratchScope() {
  for (auto& blocks = Lender::blocks_of(context_); blocks.size() > earlier_blocks_;
       blocks.pop_back()) {
    if (blocks.back()) context_.host->release(context_.host->user, blocks.back());
  }
}

}  // namespace cvops

#ifdef _WIN32
#define CVOPS_EXPORT __declspec(dllexport)
#else
#define CVOPS_EXPORT __attribute__((visibility("default")))
#endif

extern "C" CVOPS_EXPORT const CvopsLibrary* cvops_library() {
  const cvops::Exports& all = cvops::exports();
  static const CvopsLibrary library{CVOPS_INTERFACE_VERSION, CVOPS_ABI_VERSION,
                                    all.constants.data(),    int32_t(all.constants.size()),
                                    all.op_list.data(),      int32_t(all.op_list.size()),
                                    cvops::run_op,           cvops::launch};
  return &library;
}

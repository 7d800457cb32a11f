// The C interface of include/cvops_kernels.h, around whichever kernels are linked with this file.
#include <cstdio>
#include <new>
#include <stdexcept>
#include <unordered_map>

#include "common/core/signature.h"

namespace cvops {
namespace {

// These are functions since other files' static initialisers may run before this file's.
std::unordered_map<std::string_view, Signature>& signatures() {
  static auto& by_name = *new std::unordered_map<std::string_view, Signature>;
  return by_name;  // It is never destroyed, as another thread may be in a kernel at exit.
}

std::vector<CvopsConstant>& constants() {
  static std::vector<CvopsConstant> all;
  return all;
}

CvopsStatus report(CvopsStatus status, const char* message, CvopsOutcome* outcome) {
  std::snprintf(outcome->message, sizeof(outcome->message), "%s", message);
  return status;
}

CvopsStatus launch(const char* kernel, const CvopsHost* host, const DLTensor* const* tensors,
                   int32_t tensor_count, const CvopsOption* options, int32_t option_count,
                   CvopsOutcome* outcome) try {
  const auto found = signatures().find(kernel);
  if (found == signatures().end()) reject((std::string("there is no kernel ") + kernel).c_str());
  const Signature& signature = found->second;
  Arguments arguments;
  signature.bind_tensors(tensors, tensor_count, host->device, arguments);
  signature.bind_options(options, option_count, arguments);
  signature.bind_results(*outcome, arguments);
  const int threads = host->run_on_threads && host->threads > 1 ? host->threads : 1;
  const Context context{threads, host->device, reinterpret_cast<uintptr_t>(host->stream), host};
  run(signature.kernel(), context, arguments.values);
  return CVOPS_OK;
} catch (const std::bad_alloc&) {
  return report(CVOPS_OUT_OF_MEMORY, "a kernel found no memory for its scratch", outcome);
} catch (const std::invalid_argument& error) {
  return report(CVOPS_INVALID_ARGUMENT, error.what(), outcome);
} catch (const std::exception& error) {
  return report(CVOPS_FAILED, error.what(), outcome);
}

}  // namespace

void reject(const char* message) { throw std::invalid_argument(message); }
void fail(const char* message) { throw std::runtime_error(message); }

bool export_kernel(const Kernel& kernel) {
  return signatures().emplace(kernel.name, kernel).second;
}

bool export_constant(const char* name, int64_t value) {
  constants().push_back({name, nullptr, value});
  return true;
}

bool export_constant(const char* name, const char* text) {
  constants().push_back({name, text, 0});
  return true;
}

void Context::allocate(std::initializer_list<Tensor*> tensors) const {
  constexpr int64_t kAlignment = 256;
  const auto room = [](const Tensor* tensor) {
    return tensor->address ? 0 : ceil_div(tensor->bytes(), kAlignment) * kAlignment;
  };
  int64_t total = 0;
  for (const Tensor* tensor : tensors) total += room(tensor);
  if (total == 0) return;
  char* next = static_cast<char*>(host->allocate(host->user, total));
  if (!next) throw std::bad_alloc();
  for (Tensor* tensor : tensors) {
    if (const int64_t bytes = room(tensor)) tensor->address = std::exchange(next, next + bytes);
  }
}

}  // namespace cvops

#ifdef _WIN32
#define CVOPS_EXPORT __declspec(dllexport)
#else
#define CVOPS_EXPORT __attribute__((visibility("default")))
#endif

extern "C" CVOPS_EXPORT const CvopsLibrary* cvops_library() {
  static const CvopsLibrary library{CVOPS_INTERFACE_VERSION, cvops::constants().data(),
                                    int32_t(cvops::constants().size()), cvops::launch};
  return &library;
}

#include "bindings/libraries.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace cvops::hosts {

#ifdef _WIN32
void* open_library(const char* name) {
  wchar_t wide[4 * MAX_PATH];
  MultiByteToWideChar(CP_UTF8, 0, name, -1, wide, 4 * MAX_PATH);
  if (HMODULE library = LoadLibraryW(wide)) return library;
  throw std::runtime_error(std::string("cvops: cannot load ") + name + ": error " +
                           std::to_string(GetLastError()));
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

static std::string own_path() {
  HMODULE self;
  wchar_t wide[4 * MAX_PATH];
  char path[12 * MAX_PATH];
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, reinterpret_cast<LPCWSTR>(own_path),
                     &self);
  GetModuleFileNameW(self, wide, 4 * MAX_PATH);
  WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, sizeof(path), nullptr, nullptr);
  return path;
}

constexpr const char *kSuffix = ".dll", *kSeparator = "\\";
#else
void* open_library(const char* name) {
  if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  throw std::runtime_error(std::string("cvops: ") + dlerror());
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

static std::string own_path() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(own_path), &self);
  char* const resolved = realpath(self.dli_fname, nullptr);
  const std::string path = resolved ? resolved : self.dli_fname;
  std::free(resolved);
  return path;
}

constexpr const char *kSuffix = ".so", *kSeparator = "/";
#endif

namespace {

const CvopsLibrary& load(const char* folder, const std::string& name) {
  // The first call resolves it, so that a later change of the working directory does no harm.
  static const std::string own = own_path();
  const std::string path = own.substr(0, own.rfind(kSeparator) + 1) + ".." + kSeparator + folder +
                           kSeparator + "libcvops_" + name + kSuffix;
  const auto entry = reinterpret_cast<decltype(&cvops_library)>(
      find_symbol(open_library(path.c_str()), "cvops_library"));
  if (!entry || std::strcmp(entry()->interface_version, CVOPS_INTERFACE_VERSION))
    throw std::runtime_error("cvops: " + path + " is from another version of cvops than " + own);
  return *entry();
}

const CvopsLibrary& baseline_library() {
  static const CvopsLibrary& library = load("cpu", "baseline");
  return library;
}

std::string instruction_set() {
  const CvopsConstant* constant = baseline_library().constants;
  while (std::strcmp(constant->name, "instruction_sets")) ++constant;
  const std::string available = constant->text;  // separated by spaces, with the best one last
  const char* wanted = std::getenv("CVOPS_CPU_ISA");
  if (!wanted || !*wanted) return available.substr(available.rfind(' ') + 1);
  if ((' ' + available + ' ').find(' ' + std::string(wanted) + ' ') != available.npos)
    return wanted;
  throw std::runtime_error(std::string("CVOPS_CPU_ISA is '") + wanted +
                           "'; unset it, or choose from " + available);
}

}  // namespace

const CvopsLibrary& cpu_library() {
  static const CvopsLibrary& library = load("cpu", instruction_set());
  return library;
}

const CvopsLibrary& cuda_library() {
  static const CvopsLibrary& library = load("cuda", "cuda");
  return library;
}

const CvopsOp* find_op(const CvopsLibrary& library, const char* name) {
  for (const CvopsOp* op = library.ops; op < library.ops + library.op_count; ++op) {
    if (!op->is_private && !std::strcmp(op->name, name)) return op;
  }
  return nullptr;
}

void run(const CvopsLibrary& library, const char* op, const CvopsHost& host,
         const Arguments& arguments) {
  CvopsOutcome outcome;
  const auto run_in = [&](const CvopsLibrary& each) {
    return each.run(op, &host, arguments.tensors, arguments.tensor_count, arguments.options,
                    arguments.option_count, &outcome);
  };
  CvopsStatus status = run_in(library);
  if (status == CVOPS_NEEDS_FLOAT64) status = run_in(baseline_library());
  if (status != CVOPS_OK) throw std::runtime_error(outcome.message);
}

}  // namespace cvops::hosts

// The part of libtorch's stable C interface, as of torch 2.10, that torch.cpp calls. The functions
// are looked up when the library is loaded, so building it needs neither torch's headers nor its
// libraries. torch documents them in torch/csrc/stable/c/shim.h and aoti_torch/c/shim.h.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "bindings/libraries.h"

namespace cvops::hosts::torch {

// An argument or result on the dispatcher's stack: a number's bits, or a handle that the stack
// owns. An optional one is 0 or the address of another.
using Value = uint64_t;
using BoxedKernel = void(Value* stack, uint64_t inputs, uint64_t outputs);
using Error = int32_t;  // 0 for success
using Tensor = struct TensorHandle*;
using List = struct ListHandle*;
using String = struct StringHandle*;
using Library = struct LibraryHandle*;

// It tells torch how the values on the stack are encoded.
constexpr uint64_t kAbiVersion = 0x020a000000000000;

#if defined(_WIN32)
constexpr const char *kCpuFile = "torch_cpu.dll", *kCudaFile = "torch_cuda.dll";
#elif defined(__APPLE__)
constexpr const char *kCpuFile = "@rpath/libtorch_cpu.dylib",
                     *kCudaFile = "@rpath/libtorch_cuda.dylib";
#else
constexpr const char *kCpuFile = "libtorch_cpu.so", *kCudaFile = "libtorch_cuda.so";
#endif

// The functions of one of libtorch's files.
class Functions {
 protected:
  explicit Functions(const char* file) : file_(open_library(file)) {}

  template <typename Symbol>
  Symbol* optional(const char* name) const {
    return reinterpret_cast<Symbol*>(find_symbol(file_, name));
  }

  template <typename Function>
  Function* required(const char* name) const {
    if (Function* function = optional<Function>(name)) return function;
    throw std::runtime_error(std::string("cvops: this libtorch lacks ") + name +
                             "; expected torch 2.10 or later");
  }

 private:
  void* file_;
};

#define CVOPS_TORCH_FUNCTION(prefix, name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = required<__VA_ARGS__>(#prefix "_" #name)

struct Core : Functions {
  Core() : Functions(kCpuFile) {}

  CVOPS_TORCH_FUNCTION(aoti_torch, library_init_fragment,
                       Error(const char* space, const char* file, uint32_t line, Library*));
  CVOPS_TORCH_FUNCTION(aoti_torch, library_init_impl,
                       Error(const char* space, const char* key, const char* file, uint32_t line,
                             Library*));
  CVOPS_TORCH_FUNCTION(aoti_torch, library_def, Error(Library, const char* schema));
  CVOPS_TORCH_FUNCTION(torch, library_impl,
                       Error(Library, const char* name, BoxedKernel*, uint64_t abi_version));
  // This throws torch's own exception unless `holds`.
  CVOPS_TORCH_FUNCTION(aoti_torch, check,
                       void(bool holds, const char* function, const char* file, uint32_t line,
                            const char* message));

  CVOPS_TORCH_FUNCTION(aoti_torch, get_data_ptr, Error(Tensor, void**));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_dim, Error(Tensor, int64_t*));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_sizes, Error(Tensor, int64_t**));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_strides, Error(Tensor, int64_t**));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_dtype, Error(Tensor, int32_t*));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_device_type, Error(Tensor, int32_t*));
  CVOPS_TORCH_FUNCTION(aoti_torch, get_device_index, Error(Tensor, int32_t*));
  CVOPS_TORCH_FUNCTION(aoti_torch, is_defined, Error(Tensor, bool*));
  CVOPS_TORCH_FUNCTION(aoti_torch, empty_strided,
                       Error(int64_t dims, const int64_t* sizes, const int64_t* strides,
                             int32_t dtype, int32_t device_type, int32_t device, Tensor*));
  CVOPS_TORCH_FUNCTION(aoti_torch, create_tensor_from_blob,
                       Error(void* data, int64_t dims, const int64_t* sizes, const int64_t* strides,
                             int64_t offset, int32_t dtype, int32_t device_type, int32_t device,
                             Tensor*));
  CVOPS_TORCH_FUNCTION(aoti_torch, copy_,
                       Error(Tensor target, Tensor source, int32_t non_blocking));
  CVOPS_TORCH_FUNCTION(aoti_torch, delete_tensor_object, Error(Tensor));

  CVOPS_TORCH_FUNCTION(torch, list_size, Error(List, size_t*));
  CVOPS_TORCH_FUNCTION(torch, list_get_item, Error(List, size_t index, Value*));
  CVOPS_TORCH_FUNCTION(torch, delete_list, Error(List));
  CVOPS_TORCH_FUNCTION(torch, string_c_str, Error(String, const char**));
  CVOPS_TORCH_FUNCTION(torch, delete_string, Error(String));
  // Before torch 2.13 there is no such function, and an optional's value is freed by `delete`.
  Error (*delete_stable_ivalue)(Value*) = optional<Error(Value*)>("torch_delete_stable_ivalue");
  // This variable is no part of the stable interface, and may be absent. It only keeps older
  // releases from logging a backtrace for an error that is expected.
  int* log_level = optional<int>("FLAGS_caffe2_log_level");

  CVOPS_TORCH_FUNCTION(torch, get_num_threads, Error(uint32_t*));
  CVOPS_TORCH_FUNCTION(torch, parallel_for,
                       Error(int64_t begin, int64_t end, int64_t grain,
                             void (*)(int64_t, int64_t, void*), void*));

  // torch's numbers for device types and dtypes are no part of the stable interface, so it is
  // asked.
  int32_t number_of(const char* function) const { return required<int32_t()>(function)(); }
  const int32_t cpu = number_of("aoti_torch_device_type_cpu"),
                cuda = number_of("aoti_torch_device_type_cuda");
  const struct {
    int32_t number;
    DLDataType type;
  } dtypes[10] = {{number_of("aoti_torch_dtype_float32"), {kDLFloat, 32, 1}},
                  {number_of("aoti_torch_dtype_float16"), {kDLFloat, 16, 1}},
                  {number_of("aoti_torch_dtype_bfloat16"), {kDLBfloat, 16, 1}},
                  {number_of("aoti_torch_dtype_float64"), {kDLFloat, 64, 1}},
                  {number_of("aoti_torch_dtype_int32"), {kDLInt, 32, 1}},
                  {number_of("aoti_torch_dtype_int64"), {kDLInt, 64, 1}},
                  {number_of("aoti_torch_dtype_int16"), {kDLInt, 16, 1}},
                  {number_of("aoti_torch_dtype_int8"), {kDLInt, 8, 1}},
                  {number_of("aoti_torch_dtype_uint8"), {kDLUInt, 8, 1}},
                  {number_of("aoti_torch_dtype_bool"), {kDLBool, 8, 1}}};
};

struct Cuda : Functions {
  Cuda() : Functions(kCudaFile) {}

  CVOPS_TORCH_FUNCTION(aoti_torch, get_current_cuda_stream, Error(int32_t device, void** stream));
  CVOPS_TORCH_FUNCTION(aoti_torch_cuda, bmm_out, Error(Tensor product, Tensor left, Tensor right));
};

#undef CVOPS_TORCH_FUNCTION

inline const Core& core() {
  static const Core functions;
  return functions;
}

inline const Cuda& cuda() {
  static const Cuda functions;
  return functions;
}

}  // namespace cvops::hosts::torch

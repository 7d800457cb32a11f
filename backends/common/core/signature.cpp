#include "common/core/signature.h"

#include <algorithm>
#include <iterator>

namespace cvops {
namespace {

using Kind = Parameter::Kind;

struct KnownDtype {
  const char* name;
  DLDataTypeCode code;
};

// In the order of Dtype.
constexpr KnownDtype kDtypes[kDtypeCount] = {
    {"float64", kDLFloat}, {"int64", kDLInt},       {"float32", kDLFloat}, {"int32", kDLInt},
    {"float16", kDLFloat}, {"bfloat16", kDLBfloat}, {"int16", kDLInt},     {"int8", kDLInt},
    {"uint8", kDLUInt},    {"bool", kDLBool}};

// Returns its place in Dtype, or -1.
int find_dtype(DLDataType type) {
  for (int i = 0; i < kDtypeCount && type.lanes == 1; ++i) {
    if (kDtypes[i].code == type.code && 8 * size_of(Dtype(i)) == type.bits) return i;
  }
  return -1;
}

bool has_bit(unsigned bits, int place) { return place >= 0 && place < 32 && bits >> place & 1; }

// Joins name_of(i) for each bit i, as in "2 or 3".
template <typename NameOf>
std::string alternatives(unsigned bits, int count, const NameOf& name_of) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    if (has_bit(bits, i)) text += (text.empty() ? "" : " or ") + std::string(name_of(i));
  }
  return text;
}

std::string lengths_in(unsigned bits, int longest) {
  return alternatives(bits, longest + 1, [](int i) { return std::to_string(i); });
}

template <typename Parameters>
std::string names_of(const Parameters& parameters) {
  std::string text;
  for (const auto& each : parameters) text += (text.empty() ? "" : ", ") + each.name;
  return text.empty() ? "none" : text;
}

bool is_on(DLDevice given, int device) {
  if (device_type() == kDLCPU)
    return given.device_type == kDLCPU || given.device_type == kDLCUDAHost;
  return given.device_type == kDLCUDAManaged ||
         (given.device_type == kDLCUDA && given.device_id == device);
}

CvopsOptionType option_type(Kind kind) {
  return kind == Kind::flag       ? CVOPS_FLAG
         : kind == Kind::integers ? CVOPS_INTEGERS
         : kind == Kind::numbers  ? CVOPS_NUMBERS
                                  : CVOPS_TEXT;
}

}  // namespace

const char* name_of(Dtype dtype) { return kDtypes[int(dtype)].name; }

DLTensor as_dlpack(const Tensor& tensor, int device) {
  const DLDataType dtype{uint8_t(kDtypes[int(tensor.dtype)].code),
                         uint8_t(8 * size_of(tensor.dtype)), 1};
  return {tensor.address,
          {device_type(), device},
          tensor.dims,
          dtype,
          const_cast<int64_t*>(tensor.sizes),
          const_cast<int64_t*>(tensor.strides),
          0};
}

// ---- Declaring

Signature::Signature(const Kernel& kernel) : kernel_(kernel), unread_names_(kernel.declaration) {
  take_name(unread_names_);  // the context's
  kernel.declare(*this);
}

void add_parameter(Signature& signature, const Parameter& parameter) {
  std::string_view name = take_name(signature.unread_members_);
  if (name.empty()) name = take_name(signature.unread_names_);
  const int place =
      signature.tensors_.size() + signature.options_.size() + signature.results_.size();
  auto& list = parameter.kind == Kind::tensor   ? signature.tensors_
               : parameter.kind == Kind::result ? signature.results_
                                                : signature.options_;
  list.push_back({parameter, std::string(name), place});
  for (std::string_view choices = parameter.choices ? parameter.choices : ""; !choices.empty();)
    list.back().choice_names.push_back(take_name(choices));
  if (signature.tensors_.size() > CVOPS_MAX_TENSORS ||
      signature.options_.size() > CVOPS_MAX_OPTIONS ||
      signature.results_.size() > CVOPS_MAX_RESULTS)
    signature.refuse("it declares more tensors, options or results than a call can have");
}

void expand_group(Signature& signature, const char* members) {
  take_name(signature.unread_names_);  // the group's own name means nothing to a host
  signature.unread_members_ = members;
}

std::vector<CvopsParameter> Signature::parameters() const {
  std::vector<CvopsParameter> all(tensors_.size() + options_.size());
  for (const auto* list : {&tensors_, &options_}) {
    for (const Named& each : *list) {
      all.at(each.place) = {each.name.c_str(), each.kind == Kind::tensor, each.is_optional,
                            option_type(each.kind), each.is_list};
    }
  }
  return all;
}

// ---- Checking a call

void Signature::refuse(const std::string& complaint) const {
  reject((kernel_.name + (": " + complaint)).c_str());
}

void Signature::bind_tensors(const DLTensor* const* tensors, int count, int device,
                             Arguments& arguments) const {
  if (count != int(tensors_.size())) {
    refuse("got " + std::to_string(count) + " tensors; expected " +
           std::to_string(tensors_.size()) + ": " + names_of(tensors_));
  }
  Dtypes same_or_working = 0;  // the first tensor of that kind decides for the rest
  for (int i = 0; i < count; ++i) {
    const Named& parameter = tensors_[i];
    arguments.values[parameter.place].tensor = &arguments.tensors[i];
    if (!tensors[i]) {
      if (!parameter.is_optional) refuse(parameter.name + " is absent; expected a tensor");
      continue;
    }
    const Dtype first = arguments.tensors[0].dtype;
    Dtypes accepted = parameter.dtypes & kAnyDtype;
    if (parameter.dtypes & kSame) accepted |= only(first);
    if (parameter.dtypes & kWorking) accepted |= only(working_dtype(first));
    if (parameter.dtypes == kSameOrWorking && same_or_working) accepted = same_or_working;
    arguments.tensors[i] = read_tensor(parameter, *tensors[i], accepted, device);
    if (parameter.dtypes == kSameOrWorking) same_or_working = only(arguments.tensors[i].dtype);
  }
}

Tensor Signature::read_tensor(const Named& parameter, const DLTensor& given, Dtypes accepted,
                              int device) const {
  const int dtype = find_dtype(given.dtype);
  if (!has_bit(accepted, dtype)) {
    const auto name_of = [](int i) { return kDtypes[i].name; };
    refuse(parameter.name + " has " +
           (dtype < 0 ? "a dtype that no kernel takes" : std::string("dtype ") + name_of(dtype)) +
           "; expected " + alternatives(accepted, kDtypeCount, name_of));
  }
  if (given.ndim > CVOPS_MAX_RANK || !has_bit(parameter.lengths, given.ndim)) {
    refuse(parameter.name + " has rank " + std::to_string(given.ndim) + "; expected " +
           lengths_in(parameter.lengths, CVOPS_MAX_RANK));
  }
  if (!is_on(given.device, device)) {
    refuse(parameter.name + " is on another device; expected " +
           (device_type() == kDLCPU ? "the CPU" : "cuda:" + std::to_string(device)));
  }
  static_assert(Tensor::kMaxDims == CVOPS_MAX_RANK);
  Tensor tensor{nullptr, Dtype(dtype), given.ndim};
  int64_t elements = 1;
  for (int axis = given.ndim - 1; axis >= 0; --axis) {
    tensor.sizes[axis] = given.shape[axis];
    // Before DLPack 1.2, a contiguous tensor need have no strides.
    tensor.strides[axis] = given.strides ? given.strides[axis] : elements;
    if (tensor.sizes[axis] < 0 || (tensor.strides[axis] < 0 && tensor.sizes[axis] > 1))
      refuse(parameter.name + " has a negative size or stride; expected none");
    if (__builtin_mul_overflow(elements, given.shape[axis], &elements))
      refuse(parameter.name + " has more than 2^63 elements");
  }
  // Kernels take a null address to mean that there is nothing to read.
  if (elements > 0) tensor.address = static_cast<char*>(given.data) + given.byte_offset;
  if (reinterpret_cast<uintptr_t>(tensor.address) & (size_of(tensor.dtype) - 1))
    refuse(parameter.name + " is not aligned to the size of its elements");
  return tensor;
}

void Signature::bind_options(const CvopsOption* options, int count, Arguments& arguments) const {
  unsigned given = 0;  // a bit for each of options_
  for (const CvopsOption* option = options; option < options + count; ++option) {
    const std::string_view name = option->name;
    const auto parameter = std::find_if(options_.begin(), options_.end(),
                                        [&](const Named& each) { return each.name == name; });
    if (parameter == options_.end())
      refuse("there is no option " + std::string(name) + "; expected " + names_of(options_));
    const int index = parameter - options_.begin();
    if (has_bit(given, index)) refuse("the option " + parameter->name + " is given twice");
    given |= 1u << index;
    arguments.values[parameter->place] = read_option(*parameter, *option);
  }
  for (size_t i = 0; i < options_.size(); ++i) {
    if (!has_bit(given, i)) refuse("the option " + options_[i].name + " is missing");
  }
}

Value Signature::read_option(const Named& parameter, const CvopsOption& option) const {
  constexpr const char* kTypes[] = {"a flag", "an integer", "a number", "text"};
  const CvopsOptionType expected = option_type(parameter.kind);
  if (option.type != expected && !(option.type == CVOPS_INTEGERS && expected == CVOPS_NUMBERS)) {
    const char* given = size_t(option.type) < std::size(kTypes) ? kTypes[option.type] : "unknown";
    refuse(parameter.name + " is " + given + "; expected " + kTypes[expected]);
  }
  if (!has_bit(parameter.lengths, option.length)) {
    refuse(parameter.name + " has " + std::to_string(option.length) + " items; expected " +
           lengths_in(parameter.lengths, CVOPS_MAX_LIST_LENGTH));
  }
  Value value;
  value.option = &option;
  if (!parameter.choices) return value;
  const auto& names = parameter.choice_names;
  value.choice = std::find(names.begin(), names.end(), option.value.text) - names.begin();
  if (value.choice == int(names.size())) {
    refuse(parameter.name + " is '" + option.value.text + "'; expected one of " +
           parameter.choices);
  }
  return value;
}

void Signature::bind_results(CvopsOutcome& outcome, Arguments& arguments) const {
  outcome.result_count = results_.size();
  for (size_t i = 0; i < results_.size(); ++i)
    arguments.values[results_[i].place].result = &(outcome.results[i] = 0);
}

}  // namespace cvops

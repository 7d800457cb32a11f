// The boundary's check: a kernel's declared parameters, and whether a call fits them.
#pragma once

#include <string>
#include <vector>

#include "common/core/kernel.h"

namespace cvops {

// A call's arguments, checked and in the form that kernels take.
struct Arguments {
  Tensor tensors[CVOPS_MAX_TENSORS];
  Value values[CVOPS_MAX_TENSORS + CVOPS_MAX_OPTIONS + CVOPS_MAX_RESULTS];  // in declared order
};

const char* name_of(Dtype dtype);
// The result points into the tensor's sizes and strides.
DLTensor as_dlpack(const Tensor& tensor, int device);

class Signature {
 public:
  explicit Signature(const Kernel& kernel);

  const Kernel& kernel() const { return kernel_; }

  // Returns the tensors and options in their declared order. Their names point into this object.
  std::vector<CvopsParameter> parameters() const;

  // Each of these fills its part of `arguments`, or rejects the call with the parameter's name.
  void bind_tensors(const DLTensor* const* tensors, int count, int device,
                    Arguments& arguments) const;
  void bind_options(const CvopsOption* options, int count, Arguments& arguments) const;

  // Points the kernel's results at the outcome's.
  void bind_results(CvopsOutcome& outcome, Arguments& arguments) const;

 private:
  struct Named : Parameter {
    std::string name;
    int place;  // among Arguments::values
    std::vector<std::string_view> choice_names;
  };

  friend void add_parameter(Signature&, const Parameter&);
  friend void expand_group(Signature&, const char*);

  [[noreturn]] void refuse(const std::string& complaint) const;
  Value read_option(const Named& parameter, const CvopsOption& option) const;
  Tensor read_tensor(const Named& parameter, const DLTensor& given, Dtypes accepted,
                     int device) const;

  Kernel kernel_;
  std::vector<Named> tensors_, options_, results_;
  // While the kernel declares itself: the names that are left of it, and of a group of options.
  std::string_view unread_names_, unread_members_;
};

}  // namespace cvops

// The little that cvops reads of DLPack's C exchange interface, version 1, which is a stable ABI.
#pragma once

#include <cstdint>

namespace cvops::dlpack {

enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

// Borrowed from a tensor.
struct View {
  char* data;
  int32_t device_type, device, dims;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  static constexpr char kAttribute[] = "__dlpack_c_exchange_api__",
                        kCapsule[] = "dlpack_exchange_api";

  uint32_t major, minor;
  const void *older, *unused[3];
  // May be null. Returns 0, or sets Python's exception.
  int (*view_of)(void* tensor, View* view);
};

}  // namespace cvops::dlpack

// Lets maintainers run the library within the limits of a GPU that they do not have. Two variables
// of the environment choose them when the library is loaded. `.ci/as-gpu` sets these, and builds
// the library with that GPU's instructions.
#pragma once

#include <cstdlib>
#include <string_view>

namespace cvops::cuda::imitation {

struct Gpu {
  const char* name;
  int capability, sms, max_shared_bytes, shared_bytes_per_sm;
};

constexpr int kKiB = 1024;
constexpr Gpu kGpus[] = {{"t4", 75, 40, 64 * kKiB, 64 * kKiB},
                         {"a100", 80, 108, 163 * kKiB, 164 * kKiB},
                         {"rtx3090", 86, 82, 99 * kKiB, 100 * kKiB},
                         {"rtx5090", 120, 170, 99 * kKiB, 100 * kKiB}};

inline const char* setting(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

inline const Gpu* gpu_named(std::string_view name) {
  for (const Gpu& each : kGpus) {
    if (name == each.name) return &each;
  }
  return nullptr;
}

// The imitated GPU, or null.
inline const Gpu* const gpu = gpu_named(setting("CVOPS_IMITATE_GPU"));

// If this is positive, a cooperative grid or a cluster of more blocks is refused, as it is on a
// partition of a GPU.
inline const int partition_blocks = std::atoi(setting("CVOPS_IMITATE_PARTITION"));

// Returns what is wrong with the variables, or null.
inline const char* mistake() {
  if (!gpu && *setting("CVOPS_IMITATE_GPU"))
    return "cvops: CVOPS_IMITATE_GPU must be t4, a100, rtx3090 or rtx5090";
  if (partition_blocks < 1 && *setting("CVOPS_IMITATE_PARTITION"))
    return "cvops: CVOPS_IMITATE_PARTITION must be a positive number of blocks";
  return nullptr;
}

}  // namespace cvops::cuda::imitation

// Prints the library's facts about the GPU, and then for each argument whether a kernel can be
// launched with so many bytes of shared memory.
#include <stdexcept>

#define CVOPS_ARCHITECTURES ""
#include "cuda/core/library.cu"

constexpr int kStaticBytes = 1024;

__global__ void kernel(char* sink) {
  __shared__ volatile char bytes[kStaticBytes];
  bytes[threadIdx.x] = 1;
  if (sink) *sink = bytes[blockIdx.x];
}

int main(int count, char** arguments) {
  using namespace cvops::cuda;
  const cvops::Context context{};
  std::printf("%d %d", sm_count(context), has_fast_tf32(context));
  for (int i = 1; i < count; ++i) {
    try {
      launch(context, kernel, {1, 1, size_t(std::atoi(arguments[i]) - kStaticBytes)}, nullptr);
      check(cudaDeviceSynchronize());
      std::printf(" runs");
    } catch (const std::exception&) {
      std::printf(" fails");
    }
  }
}

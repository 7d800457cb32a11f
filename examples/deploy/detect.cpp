// Prints the boxes that an AOTInductor package of the detector finds in a scan. The program is
// linked with cvops' library for libtorch, which defines cvops' operators as it is loaded.
#include <ATen/ops/empty.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>

// The file has float32 rows of x, y, z and intensity, as KITTI's do.
at::Tensor read_scan(const std::string& path) {
  constexpr int64_t kColumns = 4, kRowBytes = kColumns * sizeof(float);
  const int64_t bytes = std::filesystem::file_size(path);
  const at::Tensor points = at::empty({bytes / kRowBytes, kColumns}, at::kFloat);
  std::ifstream file(path, std::ios::binary);
  if (bytes % kRowBytes || !file.read(static_cast<char*>(points.data_ptr()), bytes))
    throw std::runtime_error("cannot read " + path + " as rows of four float32");
  return points;
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: detect PACKAGE.pt2 SCAN.bin");
  torch::inductor::AOTIModelPackageLoader detector(argv[1]);
  const at::Device device(detector.get_metadata().at("AOTI_DEVICE_KEY"));
  const at::Tensor boxes = detector.run({read_scan(argv[2]).to(device)})[0].cpu();

  const auto values = boxes.accessor<float, 2>();
  for (int64_t row = 0; row < values.size(0); ++row) {
    for (int64_t column = 0; column < values.size(1); ++column)
      std::printf(column ? " %.4f" : "%.4f", values[row][column]);
    std::printf("\n");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// Runs an AOTInductor package with no Python in the process: run_package LIBRARY PACKAGE CALL...
//
// Each CALL is a file of torch.save with a list of inputs. The outputs go to CALL.out in the same
// form, or the error's message to CALL.error. At the end it prints the files that the process
// loaded.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

int main(int count, char** arguments) {
  if (!dlopen(arguments[1], RTLD_NOW)) return std::cerr << dlerror(), 1;
  torch::inductor::AOTIModelPackageLoader model(arguments[2]);
  for (int i = 3; i < count; ++i) {
    const std::string path = arguments[i];
    std::ifstream file(path, std::ios::binary);
    std::vector<at::Tensor> inputs;
    const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    for (const c10::IValue& input : saved.toListRef()) inputs.push_back(input.toTensor());
    try {
      const std::vector<at::Tensor> outputs = model.run(inputs);
      const std::vector<c10::IValue> items(outputs.begin(), outputs.end());
      const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(items));
      std::ofstream(path + ".out", std::ios::binary).write(bytes.data(), bytes.size());
    } catch (const std::exception& error) {
      std::ofstream(path + ".error") << error.what();
    }
  }
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
}

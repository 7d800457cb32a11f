cmake_minimum_required(VERSION 3.18)
project(detect CXX)

set(CVOPS_LIBRARY "" CACHE FILEPATH "The path from cvops.library_path(\"torch\")")
if(NOT EXISTS "${CVOPS_LIBRARY}")
  message(FATAL_ERROR "Set CVOPS_LIBRARY to the path from cvops.library_path(\"torch\").")
endif()

# CMAKE_PREFIX_PATH names the folder of libtorch, or of Python's torch package. find_package(Torch)
# would also do, but with a CUDA build of torch it demands the CUDA toolkit.
find_path(TORCH_HEADERS torch/csrc/inductor/aoti_package/model_package_loader.h REQUIRED)
find_library(TORCH torch REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(C10 c10 REQUIRED)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_20)
target_include_directories(detect SYSTEM PRIVATE ${TORCH_HEADERS})
target_link_libraries(detect PRIVATE ${TORCH} ${TORCH_CPU} ${C10} ${CVOPS_LIBRARY})

# The program names no symbol of cvops or of torch's CUDA libraries, so GNU's linker would drop them.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(detect PRIVATE LINKER:--no-as-needed)
endif()

# cmake -S examples/cpp -B build/cpp \
#   -DCMAKE_PREFIX_PATH="$(python -c 'import torch_ext; print(torch_ext.cmake_prefix_path)')"
# cmake --build build/cpp
cmake_minimum_required(VERSION 4.4)
project(torch_ext_examples LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 23)

find_package(TorchExt REQUIRED)

foreach(program classify gradients)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE TorchExt::TorchExt)
endforeach()

cmake_minimum_required(VERSION 4.4)
project(torch_ext_benchmarks LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 23)

find_package(TorchExt REQUIRED)

add_library(steps MODULE steps.cpp)
target_compile_options(steps PRIVATE -O2)
target_link_libraries(steps PRIVATE TorchExt::TorchExt)

cmake_minimum_required(VERSION 4.4)
project(torch_ext LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch Python package")
option(TORCH_EXT_EMULATE_CUDA "For tests: run the CUDA kernels' source on CPU tensors" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/LocateTorch.cmake)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch_ext needs PyTorch 2.11 or newer, found ${TORCH_VERSION}")
endif()
include(cmake/HostCompiler.cmake)

# A file's path says how it is compiled: cpu/*.cpp and cpu*.cpp once per instruction set, *.cu by
# nvcc, and the rest once, as host code.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp csrc/*/cpu/*.cpp csrc/*/cpu*.cpp)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/*.cu)
set(cuda_runtime_source "${PROJECT_SOURCE_DIR}/csrc/core/cuda_runtime.cpp")
list(REMOVE_ITEM host_sources ${cpu_sources} ${cuda_runtime_source})

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc csrc/include)
target_link_libraries(settings INTERFACE TorchExt::LibTorch)
# Threads come from PyTorch, and of OpenMP only `#pragma omp simd` is used, which needs no runtime.
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:SHELL:-include core/thread_pool.h>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-openmp;-fopenmp-simd>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unknown-pragmas;-Wno-bitwise-instead-of-logical>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-fno-trapping-math>")

include(cmake/JoinByFolder.cmake)
join_by_folder(joined_host_sources ${host_sources})
add_library(host OBJECT ${joined_host_sources})
target_link_libraries(host PRIVATE settings)
target_compile_options(host PRIVATE -O1)  # glue: more optimisation only costs build time

# Never built by default: it gives clang-tidy and editors a command for each file.
add_library(host_files OBJECT EXCLUDE_FROM_ALL ${host_sources})
target_link_libraries(host_files PRIVATE settings)
target_compile_definitions(host_files PRIVATE $<TARGET_PROPERTY:host,COMPILE_DEFINITIONS>)

add_library(torch_ext SHARED $<TARGET_OBJECTS:host>)
# No --no-undefined: at::vec calls SLEEF, which is inside libtorch_cpu.so in some builds of PyTorch
# and one of its dependencies in others. The loader finds it either way.
find_package(Threads REQUIRED)
target_link_libraries(torch_ext PRIVATE settings Threads::Threads)
set_target_properties(torch_ext PROPERTIES INSTALL_RPATH "$ORIGIN/../../../torch/lib")

# The linker keeps the first copy of an inline function, so the sets go from oldest to newest.
set(instruction_sets DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets AVX2 AVX512)
endif()
set(flags_AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -mprefer-vector-width=512)
if(cpu_sources)
  foreach(set IN LISTS instruction_sets)
    add_library(cpu_${set} OBJECT ${cpu_sources})
    target_link_libraries(cpu_${set} PRIVATE settings)
    target_compile_definitions(cpu_${set} PRIVATE CPU_CAPABILITY=${set} CPU_CAPABILITY_${set})
    # GCC warns about passing vectors wider than a register to functions that are always inlined.
    target_compile_options(cpu_${set} PRIVATE ${flags_${set}} "$<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>")
    target_sources(torch_ext PRIVATE $<TARGET_OBJECTS:cpu_${set}>)
  endforeach()
endif()

include(cmake/CudaCompiler.cmake)
include(cmake/CudaTargets.cmake)
if(TORCH_EXT_EMULATE_CUDA)
  include(tests/emulation/Emulation.cmake)
else()
  find_nvcc(nvcc)
endif()
if(nvcc)
  choose_cuda_targets(TORCH_EXT_CUDA_TARGETS CMAKE_CUDA_ARCHITECTURES "${nvcc}")
  set(CMAKE_CUDA_COMPILER ${nvcc})
  enable_language(CUDA)
  target_compile_definitions(host PRIVATE TORCH_EXT_WITH_CUDA)
  target_sources(torch_ext PRIVATE ${cuda_sources} ${cuda_runtime_source})
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(torch_ext PRIVATE CUDA::cudart_static)
  # nvcc's host compiler may be an older one, whose libraries must stay out of the link.
  set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
  set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")
  # The target is older than the language, so it has not taken up these variables. nvcc 12.0 to 13.0
  # know nothing newer than C++20, so the .cu files and what they include keep to that.
  set_target_properties(torch_ext PROPERTIES CUDA_VISIBILITY_PRESET hidden CUDA_STANDARD 20
    CUDA_RUNTIME_LIBRARY None
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
    CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
  target_compile_options(torch_ext PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  target_compile_definitions(torch_ext PRIVATE
    __CUDA_NO_HALF_OPERATORS__ __CUDA_NO_HALF_CONVERSIONS__ __CUDA_NO_HALF2_OPERATORS__
    __CUDA_NO_BFLOAT16_CONVERSIONS__)
endif()

configure_file(cmake/build_info.py.in build_info.py @ONLY)
configure_file(cmake/TorchExtConfig.cmake.in TorchExtConfig.cmake @ONLY)
install(TARGETS torch_ext LIBRARY DESTINATION lib)
install(DIRECTORY csrc/include/ DESTINATION include)
install(FILES "${PROJECT_BINARY_DIR}/build_info.py" DESTINATION . RENAME __init__.py)
install(FILES "${PROJECT_BINARY_DIR}/TorchExtConfig.cmake" cmake/LocateTorch.cmake
        DESTINATION share/cmake/TorchExt)

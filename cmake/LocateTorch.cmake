# Defines TorchExt::LibTorch from TORCH_ROOT, the folder of the `torch` Python package.
# find_package(Torch) is of no use: on a CUDA build of PyTorch it fails without a CUDA toolkit.

# conda-forge keeps headers and libraries in the environment's own folders.
set(_torch_prefixes "${TORCH_ROOT}" "${TORCH_ROOT}/../../../..")
find_path(TORCH_INCLUDE_DIR ATen/ATen.h PATHS ${_torch_prefixes} PATH_SUFFIXES include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_path(TORCH_LIBRARY_DIR libtorch_cpu.so PATHS ${_torch_prefixes} PATH_SUFFIXES lib
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(READ "${TORCH_ROOT}/version.py" _torch_version_file)
string(REGEX MATCH "__version__ = '([^']+)'" _ "${_torch_version_file}")
set(TORCH_VERSION "${CMAKE_MATCH_1}")
string(REGEX MATCH "\ncuda[^=]*= '([^']+)'" _ "${_torch_version_file}")
set(TORCH_CUDA_VERSION "${CMAKE_MATCH_1}")

if(NOT TARGET TorchExt::LibTorch)
  add_library(TorchExt::LibTorch INTERFACE IMPORTED)
  target_include_directories(TorchExt::LibTorch INTERFACE
    "${TORCH_INCLUDE_DIR}" "${TORCH_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(TorchExt::LibTorch INTERFACE
    "${TORCH_LIBRARY_DIR}/libtorch_cpu.so" "${TORCH_LIBRARY_DIR}/libc10.so")
  target_compile_features(TorchExt::LibTorch INTERFACE cxx_std_20)
  # PyTorch is built by GCC, and newer Clangs give templates such as const_data_ptr<T> other names.
  target_compile_options(TorchExt::LibTorch INTERFACE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fclang-abi-compat=17>")
endif()

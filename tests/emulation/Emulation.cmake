# Builds the .cu files as C++, with sanitizers. Every other object keeps the flags that it has in
# a CUDA build, so that a compiler cache can reuse it.
target_compile_definitions(host PRIVATE TORCH_EXT_WITH_CUDA)
target_sources(torch_ext PRIVATE
  "${CMAKE_CURRENT_LIST_DIR}/cuda_runtime.cpp" "${CMAKE_CURRENT_LIST_DIR}/scheduler.cpp"
  ${cuda_sources})

# The model of the fused kernels' hardware goes without sanitizers, for speed. It checks shared
# memory's bounds itself, and reaches global memory through memcpy, which the sanitizer intercepts.
file(GLOB hardware_model CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/fused/*.cpp")
target_sources(torch_ext PRIVATE ${hardware_model})

# A misaligned vector load, which a host tolerates, is a fault on a GPU.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
set(emulation_flags -xc++ -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas ${sanitizers}
  -include "${CMAKE_CURRENT_LIST_DIR}/cuda_language.h"
  -iquote "${CMAKE_CURRENT_LIST_DIR}/fused")  # its files named ptx.cuh hide the real ones
set_source_files_properties(${cuda_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${emulation_flags}")
target_link_options(torch_ext PRIVATE ${sanitizers})

# Builds the .cu files as C++, with sanitizers. Every other object keeps the flags that it has in
# a CUDA build, so that a compiler cache can reuse it.
target_compile_definitions(host PRIVATE TORCH_EXT_WITH_CUDA)
target_sources(torch_ext PRIVATE
  "${CMAKE_CURRENT_LIST_DIR}/cuda_runtime.cpp" "${CMAKE_CURRENT_LIST_DIR}/scheduler.cpp"
  ${cuda_sources})

# A misaligned vector load, which a host tolerates, is a fault on a GPU.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
set(emulation_flags -xc++ -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas ${sanitizers}
  -include "${CMAKE_CURRENT_LIST_DIR}/cuda_language.h")
set_source_files_properties(${cuda_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${emulation_flags}")
target_link_options(torch_ext PRIVATE ${sanitizers})

# Chooses the nvcc for TORCH_CUDA_VERSION. One that cannot be used stops the build, because going
# on without it would leave a package that fails at its first CUDA tensor.

# Stops with a problem and its remedy. A further argument is a tool's output.
function(refuse_cuda problem remedy)
  # CMake leaves indented lines as they are, and wraps the others.
  string(REPLACE "\n" "\n " output "${ARGN}")
  message(FATAL_ERROR " ${problem}\n ${remedy}\n"
    " Or set TORCH_EXT_CPU_ONLY=1 to build for the CPU alone.\n ${output}")
endfunction()

# Sets `result` to nvcc's command, as a list, or to nothing for a build without CUDA.
function(find_nvcc result)
  set(${result} "" PARENT_SCOPE)
  set(cpu_only "$ENV{TORCH_EXT_CPU_ONLY}")
  if(cpu_only OR NOT TORCH_CUDA_VERSION)
    return()
  endif()
  set(nvcc "$ENV{CUDACXX}")
  if(NOT EXISTS "${nvcc}")  # it may have options
    separate_arguments(nvcc UNIX_COMMAND "${nvcc}")
  endif()
  if(NOT nvcc)
    find_program(found nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
                 NO_CMAKE_SYSTEM_PATH NO_CACHE)
    if(NOT found)
      message(STATUS "Found no nvcc, so this build is for the CPU alone")
      return()
    endif()
    set(nvcc "${found}")
  endif()
  check_nvcc_version("${nvcc}")
  check_nvcc_compiles("${nvcc}")
  set(${result} "${nvcc}" PARENT_SCOPE)
endfunction()

function(check_nvcc_version nvcc)
  list(GET nvcc 0 program)
  string(REGEX MATCH "^[0-9]+" major "${TORCH_CUDA_VERSION}")
  set(remedy "Point CUDACXX at the nvcc of a CUDA ${major} toolkit")
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT output MATCHES "release (([0-9]+)\\.[0-9]+)")
    refuse_cuda("${program} is not a working nvcc." "${remedy}." "${output}")
  endif()
  set(problem "${program} is for CUDA ${CMAKE_MATCH_1}")
  if(CMAKE_MATCH_2 LESS 12)
    refuse_cuda("${problem}, but torch_ext needs 12.0 or newer." "${remedy}.")
  elseif(NOT CMAKE_MATCH_2 EQUAL major)
    refuse_cuda("${problem}, but PyTorch was built with CUDA ${TORCH_CUDA_VERSION}."
                "${remedy}, or install a PyTorch for CUDA ${CMAKE_MATCH_2}.")
  endif()
endfunction()

# nvcc takes only some versions of the host's compiler and C library, and a toolkit can lack parts.
function(check_nvcc_compiles nvcc)
  list(GET nvcc 0 program)
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags "-ccbin=$ENV{CUDAHOSTCXX}")
  endif()
  set(trial "${CMAKE_BINARY_DIR}/nvcc_trial")
  file(WRITE "${trial}.cu" "#include <cuda_bf16.h>\n#include <algorithm>\n#include <string>\n"
    "static_assert(__cplusplus >= 202002L, \"the host compiler lacks C++20\");\n"
    "int main() { return cudaGetLastError(); }\n")
  execute_process(COMMAND ${nvcc} ${flags} -std=c++20 "${trial}.cu" -o "${trial}"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(failed)
    refuse_cuda("${program} cannot build a small C++20 program. Its output is below."
      "Point CUDAHOSTCXX at a g++ that it supports, or CUDACXX at another toolkit's nvcc."
      "${output}")
  endif()
endfunction()

# Turns TORCH_CUDA_ARCH_LIST ("8.0;9.0+PTX") into CMAKE_CUDA_ARCHITECTURES. Without the variable
# the targets are this machine's GPUs, or Ampere and Hopper where it has none.
set(_targets "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT _targets)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE _targets RESULT_VARIABLE _failed ERROR_QUIET)
  if(_failed)
    set(_targets "8.0+PTX;9.0")
  endif()
endif()
string(REGEX MATCHALL "[^ ;\n]+" _targets "${_targets}")
list(REMOVE_DUPLICATES _targets)
list(JOIN _targets " " TORCH_EXT_CUDA_TARGETS)

set(CMAKE_CUDA_ARCHITECTURES "")
foreach(_target IN LISTS _targets)
  if(NOT _target MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes entries such as 8.0 or 9.0+PTX, got ${_target}")
  endif()
  set(_number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
  if(_number STREQUAL "90")
    list(APPEND CMAKE_CUDA_ARCHITECTURES 90a-real)  # wgmma exists only in the "a" target
  else()
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${_number}${CMAKE_MATCH_3}-real")
  endif()
  if(CMAKE_MATCH_4)
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${_number}-virtual")
  endif()
endforeach()

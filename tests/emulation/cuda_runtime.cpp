// Replaces csrc/core/cuda_runtime.cpp: CPU tensors go to the CUDA kernels.
#define TORCH_EXT_WITH_CUDA
#include "core/launch.h"

namespace torch_ext {

bool runs_cuda_kernels(c10::Device device) {
  return device.is_cpu();
}

CudaContext cuda_context(c10::Device /*device*/) {
  return {.stream = nullptr, .multiprocessors = 2, .compute_capability = 80};
}

}  // namespace torch_ext

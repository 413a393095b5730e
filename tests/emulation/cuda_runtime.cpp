// Replaces csrc/core/cuda_runtime.cpp: CPU tensors go to the CUDA kernels.
#define TORCH_EXT_WITH_CUDA
#include <cstdlib>
#include <string>

#include "core/launch.h"

namespace torch_ext {

bool runs_cuda_kernels(c10::Device device) {
  return device.is_cpu();
}

CudaContext cuda_context(c10::Device /*device*/) {
  // Read at each call, so that a test can choose its card.
  const int compute_capability = std::stoi(std::getenv("TORCH_EXT_EMULATED"));
  return {.stream = nullptr, .multiprocessors = 2, .compute_capability = compute_capability};
}

}  // namespace torch_ext

// The one place where PyTorch's CUDA state is read.
#define TORCH_EXT_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "core/launch.h"

namespace torch_ext {

bool runs_cuda_kernels(c10::Device device) {
  return device.is_cuda();
}

CudaContext cuda_context(c10::Device device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, name, device.index()));
    return value;
  };
  return {c10::cuda::getCurrentCUDAStream(device.index()).stream(),
          attribute(cudaDevAttrMultiProcessorCount),
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor)};
}

}  // namespace torch_ext

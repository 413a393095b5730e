// The one place where PyTorch's CUDA state is read. It links none of PyTorch's CUDA libraries, so
// that a build with CUDA kernels also loads beside a PyTorch without CUDA.
#define TORCH_EXT_WITH_CUDA
#include <c10/core/impl/VirtualGuardImpl.h>
#include <cuda_runtime_api.h>

#include "core/launch.h"

namespace torch_ext {

bool runs_cuda_kernels(c10::Device device) {
  return device.is_cuda();
}

CudaContext cuda_context(c10::Device device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    const cudaError_t status = cudaDeviceGetAttribute(&value, name, device.index());
    TORCH_CHECK(status != cudaErrorInsufficientDriver, "torch_ext was built with CUDA ",
                CUDART_VERSION / 1000,
                ", which this machine's driver cannot run. Rebuild it for this PyTorch: "
                "pip install --force-reinstall --no-deps --no-cache-dir <its source>");
    TORCH_CHECK(status == cudaSuccess, "torch_ext: CUDA error: ", cudaGetErrorString(status));
    return value;
  };
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return {static_cast<cudaStream_t>(stream.native_handle()),
          attribute(cudaDevAttrMultiProcessorCount),
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor)};
}

}  // namespace torch_ext

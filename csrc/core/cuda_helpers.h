// Shared by the .cu files. They start kernels only through these functions, so that the tests can
// compile them as C++ and run them on host threads.
#pragma once

#include <c10/macros/Macros.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "core/kernel.h"

namespace torch_ext {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

#ifdef __CUDACC__
inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("torch_ext: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Rebuild torch_ext with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

template <class... Params, class... Args>
void start_kernel(void (*kernel)(Params...), dim3 grid, dim3 block, const CudaContext& context,
                  const Args&... args) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  kernel<<<grid, block, 0, context.stream>>>(args...);
  check_cuda(cudaGetLastError());
}

template <class Kernel, class... Args>
void start_with_shared_memory(Kernel kernel, dim3 grid, dim3 block, int bytes,
                              const CudaContext& context, const Args&... args) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  kernel<<<grid, block, bytes, context.stream>>>(args...);
  check_cuda(cudaGetLastError());
}

// The compute capability for which the kernel's code on the current device was written.
template <class Kernel>
int virtual_architecture(Kernel kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}
#endif

// Blocks for a grid-stride loop over `items`.
inline unsigned grid_size(int64_t items, int64_t items_per_block, const CudaContext& context) {
  return std::min(ceil_div(items, items_per_block), int64_t{context.multiprocessors} * 1024);
}

// Elements that move in one load or store.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;
  T values[kCount];
};

// Every lane gets the result.
template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

}  // namespace torch_ext

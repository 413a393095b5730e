// Runs a kernel (see core/kernel.h) on the device that holds its tensors.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/Exception.h>

#include "core/kernel.h"

namespace torch_ext {

// The instruction set that PyTorch chose, which ATEN_CPU_CAPABILITY overrides.
Isa cpu_isa();

#ifdef TORCH_EXT_WITH_CUDA
bool runs_cuda_kernels(c10::Device device);
CudaContext cuda_context(c10::Device device);
#else
inline bool runs_cuda_kernels(c10::Device device) {
  return device.is_cuda();
}
[[noreturn]] inline CudaContext cuda_context(c10::Device /*device*/) {
  TORCH_CHECK(false,
              "torch_ext was built without CUDA, but got a CUDA tensor. Put nvcc on PATH and "
              "rebuild: pip install --force-reinstall --no-deps --no-cache-dir <its source>");
}
#endif

template <class Args>
void launch_cpu(const Args& args) {
#ifdef __x86_64__
  if (cpu_isa() == Isa::AVX512) return cpu_kernel<Isa::AVX512>(args);
  if (cpu_isa() == Isa::AVX2) return cpu_kernel<Isa::AVX2>(args);
#endif
  cpu_kernel<Isa::DEFAULT>(args);
}

template <class Args>
void launch_cuda(c10::Device device, [[maybe_unused]] const Args& args) {
  const c10::DeviceGuard guard(device);
  [[maybe_unused]] const CudaContext context = cuda_context(device);
#ifdef TORCH_EXT_WITH_CUDA
  cuda_kernel(args, context);
#endif
}

template <class Args>
void launch(c10::Device device, const Args& args) {
  if (runs_cuda_kernels(device)) return launch_cuda(device, args);
  launch_cpu(args);
}

}  // namespace torch_ext

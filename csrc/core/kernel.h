// What a kernel file needs in order to be launched. Free of ATen, so that nvcc reads it quickly.
//
// A kernel is named by the struct of its arguments. A family's kernels.h holds that struct and
// declares the kernel; its cpu/ and cuda/ define it; op.cpp calls launch() from core/launch.h.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TE_HOST_DEVICE inline __attribute__((always_inline))
#endif

struct CUstream_st;

namespace torch_ext {

// Spelled as PyTorch's CPU_CAPABILITY.
enum class Isa : uint8_t { DEFAULT, AVX2, AVX512 };

#ifdef CPU_CAPABILITY
constexpr Isa kIsa = Isa::CPU_CAPABILITY;
#endif

constexpr int64_t kCacheLine = 64;  // a CPU's, in bytes

// Kernels list dimensions from the innermost out, with neighbours merged where strides allow. This
// is the most that one takes. Tensors with more are copied first.
constexpr int kMaxDims = 8;

struct CudaContext {
  CUstream_st* stream;
  int multiprocessors;
  int compute_capability;  // 90 for Hopper
};

template <Isa isa, class Args>
void cpu_kernel(const Args& args);

template <class Args>
void cuda_kernel(const Args& args, const CudaContext& context);

// These three are used directly inside namespace torch_ext, as are the definitions.
#define TE_DECLARE_CPU_KERNEL(Args)                \
  template <>                                      \
  void cpu_kernel<Isa::DEFAULT>(const Args& args); \
  template <>                                      \
  void cpu_kernel<Isa::AVX2>(const Args& args);    \
  template <>                                      \
  void cpu_kernel<Isa::AVX512>(const Args& args)

#define TE_DECLARE_CUDA_KERNEL(Args) \
  template <>                        \
  void cuda_kernel(const Args& args, const CudaContext& context)

#define TE_DECLARE_KERNEL(Args) \
  TE_DECLARE_CPU_KERNEL(Args);  \
  TE_DECLARE_CUDA_KERNEL(Args)

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace torch_ext

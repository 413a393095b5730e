// The part of CUDA C++ that the kernels use, for a host compiler. Included ahead of each .cu file.
#pragma once

#include <c10/macros/Macros.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "core/kernel.h"
#include "scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // one block runs at a time

// The op raises a RuntimeError, and unlike on a GPU the process can go on.
#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(condition) \
  if (!(condition)) throw std::runtime_error("device-side assert triggered: " #condition)
#define __builtin_assume CUDA_KERNEL_ASSERT

namespace torch_ext {

template <class... Params, class... Args>
void start_kernel(void (*kernel)(Params...), dim3 grid, dim3 block, const CudaContext& /*context*/,
                  const Args&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel's parameters take at most 4 KiB");
  emulation::run_grid(grid, block, [&] { kernel(args...); });
}

namespace emulation {

template <class T>
const WarpValues& exchange_bits(unsigned mask, T value) {
  static_assert(std::is_arithmetic_v<T>);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return exchange_in_warp(mask, bits);
}

// A lane whose source lies outside its group of `width` lanes keeps its own value.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  const WarpValues& warp = exchange_bits(mask, value);
  if (source >= 0 && source / width == lane() / width) {
    std::memcpy(&value, &warp.values[source], sizeof(T));
  }
  return value;
}

inline unsigned lanes_holding(const WarpValues& warp, uint64_t bits) {
  unsigned lanes = 0;
  for (int index = 0; index < kLanes; ++index) {
    if (warp.values[index] == bits) lanes |= 1U << index;
  }
  return lanes & warp.lanes;
}

}  // namespace emulation
}  // namespace torch_ext

inline int __syncthreads_count(bool vote) {
  return torch_ext::emulation::count_in_block(vote);
}
inline int __syncthreads_or(bool vote) {
  return __syncthreads_count(vote) != 0;
}
inline int __syncthreads_and(bool vote) {
  return __syncthreads_count(!vote) == 0;
}
inline void __syncthreads() {
  __syncthreads_count(false);
}
inline void __syncwarp(unsigned mask = ~0U) {
  torch_ext::emulation::exchange_in_warp(mask, 0);
}
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  using namespace torch_ext::emulation;
  return shuffle(mask, value, (lane() & -width) | (source & (width - 1)), width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  using namespace torch_ext::emulation;
  return shuffle(mask, value, lane() ^ flipped, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  using namespace torch_ext::emulation;
  return shuffle(mask, value, lane() - distance, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  using namespace torch_ext::emulation;
  return shuffle(mask, value, lane() + distance, width);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  using namespace torch_ext::emulation;
  return lanes_holding(exchange_in_warp(mask, vote), 1);
}
inline int __any_sync(unsigned mask, bool vote) {
  return __ballot_sync(mask, vote) != 0;
}
inline int __all_sync(unsigned mask, bool vote) {
  return __ballot_sync(mask, !vote) == 0;
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  using namespace torch_ext::emulation;
  const WarpValues& warp = exchange_bits(mask, value);
  return lanes_holding(warp, warp.values[lane()]);
}

// Threads are never interrupted, so plain updates are atomic.
template <class T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
template <class T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at + value);
}
template <class T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, std::max(*at, value));
}
template <class T>
T atomicMin(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, std::min(*at, value));
}
template <class T>
T atomicOr(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at | value);
}
template <class T>
T atomicAnd(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at & value);
}
template <class T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return atomicExch(at, *at == expected ? value : *at);
}

template <class T>
T __ldg(const T* at) {
  return *at;
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
inline void __stwb(uint4* at, uint4 value) {
  *at = value;
}

inline int __popc(unsigned bits) {
  return std::popcount(bits);
}
inline int __clz(unsigned bits) {
  return std::countl_zero(bits);
}
inline int __ffs(unsigned bits) {
  return bits == 0 ? 0 : std::countr_zero(bits) + 1;
}
inline unsigned __umulhi(unsigned a, unsigned b) {
  return uint64_t{a} * b >> 32;
}
inline int __float_as_int(float value) {
  return std::bit_cast<int>(value);
}
inline float __int_as_float(int bits) {
  return std::bit_cast<float>(bits);
}
using std::isinf;
using std::min;
inline float __fdividef(float a, float b) {
  return a / b;
}
inline float rsqrtf(float value) {
  return 1 / std::sqrt(value);
}
// glibc declares these names without defining them.
#define __expf expf
#define __logf logf

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

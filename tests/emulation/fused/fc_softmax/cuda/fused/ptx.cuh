// Stands in for csrc/fc_softmax/cuda/fused/ptx.cuh, and for the CUDA runtime as launch.cu uses it.
#pragma once

#include <cstdlib>
#include <cstring>
#include <limits>
#include <string>

#include "block.h"
#include "core/dtype.h"
#include "tma.h"
#include "wgmma.h"

#define TE_PTX inline

namespace torch_ext::fc_softmax::fused {

template <class Kernel, class... Args>
void start_with_shared_memory(Kernel kernel, dim3 grid, dim3 block, int bytes,
                              const CudaContext& /*context*/, const Args&... args) {
  emulation::run_grid_with_shared_memory(grid, block, bytes, [&] {
    kernel(args...);
    emulation::require(!emulation::tma::has_stores() && !emulation::wgmma::has_products(),
                       "a thread ends while its copies or products are in flight");
  });
}

template <class Kernel>
int virtual_architecture(Kernel /*kernel*/) {
  return std::stoi(std::getenv("TORCH_EXT_EMULATED"));
}

inline size_t dynamic_shared_address() {
  return emulation::kSharedBegin;
}

inline int4 load_shared(uint32_t from) {
  int4 value;
  std::memcpy(&value, emulation::shared_at(from, sizeof(value), sizeof(value)), sizeof(value));
  return value;
}

inline float exp2_approx(float x) {
  const float power = std::exp2(x);
  return power < std::numeric_limits<float>::min() ? 0 : power;
}

template <class T>
uint32_t pack_pair(float low, float high) {
  return T(low).x | uint32_t{T(high).x} << 16;
}

}  // namespace torch_ext::fc_softmax::fused

// Stands in for csrc/fc_softmax/cuda/sm80/ptx.cuh.
#pragma once

#include "fc_softmax/cuda/fused/ptx.cuh"
#include "mma.h"

#define TE_HAS_MMA_SYNC

namespace torch_ext::fc_softmax::fused::sm80 {

using emulation::mma::cp_async;
using emulation::mma::cp_async_commit;

template <int kStillRunning>
void cp_async_wait() {
  emulation::mma::cp_async_wait(kStillRunning);
}

inline void prefetch(const void* from) {
  std::ignore = *static_cast<const volatile char*>(from);
}

inline void store_shared(uint32_t to, uint32_t value) {
  std::memcpy(emulation::shared_at(to, sizeof(value), sizeof(value)), &value, sizeof(value));
}

template <bool kTranspose>
void ldmatrix(uint32_t (&matrices)[4], uint32_t row) {
  emulation::mma::ldmatrix(matrices, row, kTranspose);
}

template <class T>
void mma(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  emulation::mma::multiply(d, a, b, std::is_same_v<T, c10::BFloat16>);
}

template <class T>
void mma_k8(float* d, uint32_t a, uint32_t b) {
  const uint32_t padded[] = {b, 0};
  std::fill_n(d, 4, 0.F);
  mma<T>(d, {a, a, 0, 0}, padded);
}

}  // namespace torch_ext::fc_softmax::fused::sm80

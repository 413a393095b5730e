// Stands in for csrc/fc_softmax/cuda/sm90/ptx.cuh, and for the CUDA runtime as tensor_map.cuh
// uses it.
#pragma once

#include <cstring>
#include <string_view>

#include "block.h"
#include "core/dtype.h"
#include "fc_softmax/cuda/sm90/descriptor.cuh"
#include "tma.h"
#include "wgmma.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is nvcc's.
#define __CUDA_ARCH_FEAT_SM90_ALL
#define CUDART_VERSION 13000

namespace torch_ext::fc_softmax::fused::sm90 {

constexpr int cudaEnableDefault = 0;

inline void check_cuda(bool succeeded) {
  emulation::require(succeeded, "a function of the driver is not modelled");
}

inline bool cudaGetDriverEntryPointByVersion(std::string_view name, void** function,
                                             int /*version*/, int /*flags*/) {
  *function = reinterpret_cast<void*>(&cuTensorMapEncodeTiled);
  return name == "cuTensorMapEncodeTiled";
}

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

template <int kCount>
void sync_named_barrier(int id) {
  emulation::arrive_at_named_barrier(id, kCount, /*waits=*/true);
}

template <int kCount>
void arrive_at_named_barrier(int id) {
  emulation::arrive_at_named_barrier(id, kCount, /*waits=*/false);
}

inline void mbarrier_init(uint32_t barrier, int arrivals) {
  emulation::init_mbarrier(barrier, arrivals);
}

inline void mbarrier_arrive(uint32_t barrier) {
  emulation::arrive_at_mbarrier(barrier, 0);
}

inline void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  emulation::arrive_at_mbarrier(barrier, bytes);
}

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  emulation::wait_for_mbarrier(barrier, parity);
}

inline void fence_proxy_async() {
  emulation::tma::fence();
}

using emulation::tma::tma_load_1d;
using emulation::tma::tma_load_2d;
using emulation::tma::tma_store_2d;

inline void tma_prefetch(const void* from, uint32_t bytes) {
  emulation::tma::check_range(from, bytes);
}

inline void tma_store_wait_read() {
  emulation::tma::finish_stores();
}

// Lanes 8 m to 8 m + 7 give the rows of matrix m, and a row's values come from four lanes.
inline void stmatrix(uint32_t to, const uint32_t (&values)[4]) {
  using namespace emulation;
  const WarpValues rows = exchange_in_warp(~0U, to);
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::byte* row = shared_at(rows.values[8 * matrix + lane() / 4], kChunk, kChunk);
    std::memcpy(row + lane() % 4 * sizeof(uint32_t), &values[matrix], sizeof(uint32_t));
  }
  tma::note_shared_write();
}

inline void wgmma_fence() {
  emulation::wgmma::fence();
}

inline void wgmma_commit() {
  emulation::wgmma::commit();
}

template <int kStillRunning>
void wgmma_wait() {
  emulation::wgmma::wait(kStillRunning);
}

template <int kCount>
void fence_accumulator(float (& /*values*/)[kCount]) {}

inline bool elect_one() {
  __syncwarp();
  return emulation::lane() == 0;
}

template <class T, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], Descriptor where, bool accumulate) {
  static_assert(2 * kCount <= emulation::wgmma::kMaxColumns);
  emulation::wgmma::start({.d = d,
                           .a = a,
                           .b = where.low | uint64_t{where.high} << 32,
                           .columns = 2 * kCount,
                           .bfloat16 = std::is_same_v<T, c10::BFloat16>,
                           .transposed = kTransposeB,
                           .accumulate = accumulate});
}

}  // namespace torch_ext::fc_softmax::fused::sm90

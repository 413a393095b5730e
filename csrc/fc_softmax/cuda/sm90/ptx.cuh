// Hopper's instructions, as functions.
#pragma once

#include <cuda.h>

#include "fc_softmax/cuda/sm90/descriptor.cuh"

namespace torch_ext::fc_softmax::fused::sm90 {

// These two change the number of registers that each thread of the warpgroup has.
template <int kRegisters>
TE_PTX void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TE_PTX void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A named barrier opens once kCount threads have synced or arrived there. Only the former wait.
template <int kCount>
TE_PTX void sync_named_barrier(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kCount) : "memory");
}

template <int kCount>
TE_PTX void arrive_at_named_barrier(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kCount) : "memory");
}

TE_PTX void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

TE_PTX void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

TE_PTX void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

TE_PTX void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Makes ordinary writes to shared memory visible to TMA.
TE_PTX void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

TE_PTX void tma_load_2d(uint32_t to, const CUtensorMap& map, int column, int row,
                        uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

TE_PTX void tma_load_1d(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

TE_PTX void tma_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

TE_PTX void tma_store_2d(const CUtensorMap& map, int column, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

TE_PTX void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

TE_PTX void stmatrix(uint32_t to, const uint32_t (&values)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
               : "memory");
}

// wgmma is asynchronous: fence, start some, commit them as a group, and wait for the group.
TE_PTX void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TE_PTX void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
TE_PTX void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the calls above.
template <int kCount>
TE_PTX void fence_accumulator(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

TE_PTX bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

#define TE_8(d, i)                                                                            \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define TE_32(d, i) TE_8(d, i), TE_8(d, i + 8), TE_8(d, i + 16), TE_8(d, i + 24)
#define TE_LOW                                                                                 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TE_HIGH                                                                                \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TE_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeB})
#define TE_WGMMA(type)                                                                        \
  if constexpr (kCount == 64) {                                                               \
    asm volatile(                                                                             \
        "{ .reg .pred add; setp.ne.b32 add, %69, 0;\n"                                        \
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" TE_LOW ", " TE_HIGH \
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70; }"                                     \
        : TE_32(d, 0), TE_32(d, 32)                                                           \
        : TE_INPUTS);                                                                         \
  } else {                                                                                    \
    asm volatile(                                                                             \
        "{ .reg .pred add; setp.ne.b32 add, %37, 0;\n"                                        \
        "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" TE_LOW               \
        "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"                                     \
        : TE_32(d, 0)                                                                         \
        : TE_INPUTS);                                                                         \
  }

// d (+)= a b for a warpgroup: a is 64 x 16 in registers, and b is 16 x (2 kCount). With
// kTransposeB, K runs down b's rows in shared memory, and otherwise along them.
template <class T, bool kTransposeB, int kCount>
TE_PTX void wgmma(float (&d)[kCount], const uint32_t (&a)[4], Descriptor where, bool accumulate) {
  uint64_t b = 0;
  asm("mov.b64 %0, {%1, %2};" : "=l"(b) : "r"(where.low), "r"(where.high));
  if constexpr (std::is_same_v<T, c10::Half>) {
    TE_WGMMA("f16")
  } else {
    TE_WGMMA("bf16")
  }
}

}  // namespace torch_ext::fc_softmax::fused::sm90

// Ampere's instructions, as functions.
#pragma once

#include "fc_softmax/cuda/fused/ptx.cuh"

// Code for 9.0a never runs these, and so need not compile them.
#if __CUDA_ARCH__ >= 800 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TE_HAS_MMA_SYNC
#endif

namespace torch_ext::fc_softmax::fused::sm80 {

// Starts to copy 16 bytes. If they do not exist it writes zeros, and does not read `from`.
TE_PTX void cp_async(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

TE_PTX void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillRunning>
TE_PTX void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

TE_PTX void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

TE_PTX void store_shared(uint32_t to, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value) : "memory");
}

#define TE_LDMATRIX(variant)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])  \
               : "r"(row))

// Loads four 8 x 8 matrices. Lanes 8 m to 8 m + 7 give the addresses of the rows of matrix m.
template <bool kTranspose>
TE_PTX void ldmatrix(uint32_t (&matrices)[4], uint32_t row) {
  if constexpr (kTranspose) {
    TE_LDMATRIX(".trans");
  } else {
    TE_LDMATRIX("");
  }
}

#define TE_MMA_K16(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d += a b for a warp: a is 16 x 16, and b is 16 x 8, in two registers. d has four entries.
template <class T>
TE_PTX void mma(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (std::is_same_v<T, c10::Half>) {
    TE_MMA_K16("f16");
  } else {
    TE_MMA_K16("bf16");
  }
}

#define TE_MMA_K8(type)                                          \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %4}, {%5}, {%6, %6, %6, %6};" \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])           \
      : "r"(a), "r"(b), "f"(0.F))

// d = a b, where b is 8 x 8, and a is an 8 x 8 matrix on top of itself.
template <class T>
TE_PTX void mma_k8(float* d, uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, c10::Half>) {
    TE_MMA_K8("f16");
  } else {
    TE_MMA_K8("bf16");
  }
}

}  // namespace torch_ext::fc_softmax::fused::sm80

// The instructions that all fused kernels use, as functions. Shared memory is addressed by 32-bit
// offsets. Only the files named ptx.cuh hold assembly, so that tests/emulation can replace them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"

#define TE_PTX __device__ __forceinline__

namespace torch_ext::fc_softmax::fused {

TE_PTX size_t dynamic_shared_address() {
  extern __shared__ char shared[];
  return __cvta_generic_to_shared(shared);
}

// Volatile, or the assembler holds on to values that are read twice, and runs out of registers.
TE_PTX int4 load_shared(uint32_t from) {
  int4 value;
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(from));
  return value;
}

TE_PTX float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
TE_PTX uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, c10::Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

}  // namespace torch_ext::fc_softmax::fused

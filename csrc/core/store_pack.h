#pragma once

#include <bit>

#include "core/cuda_helpers.h"

namespace torch_ext {

// Stores 16 bytes an instruction, at an address aligned to 16. nvcc 13 often turns the plain
// assignment of a Pack into narrow stores, one for each register.
template <class T, int kCount>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, kCount>& pack) {
  using Words = Pack<uint4, sizeof(pack) / sizeof(uint4)>;
  const auto words = std::bit_cast<Words>(pack);
#pragma unroll
  for (int index = 0; index < Words::kSize; ++index) {
    __stwb(reinterpret_cast<uint4*>(to) + index, words.values[index]);
  }
}

}  // namespace torch_ext

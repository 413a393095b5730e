// Transposes small matrices in registers.
#pragma once

#include "cpu/simd.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

// Reorders the lanes of all vectors: lane 0 of each, then lane 1 of each, and so on. With as many
// vectors as lanes, that is a transposition. kUndoes gives the inverse. kCount is a power of two.
template <bool kUndoes = false, class V, int kCount, int kRounds = __builtin_ctz(kCount)>
TE_INLINE inline void interleave_all(V (&vectors)[kCount]) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) TE_INLINE {
    const V old[] = {vectors[kIndex]...};
    if constexpr (kUndoes) {
      ((vectors[kIndex] = deinterleave<2 * kIndex / kCount>(old[2 * kIndex % kCount],
                                                            old[2 * kIndex % kCount + 1])),
       ...);
    } else {
      ((vectors[kIndex] = interleave<kIndex % 2>(old[kIndex / 2], old[(kIndex + kCount) / 2])),
       ...);
    }
  }(std::make_integer_sequence<int, kCount>{});
  if constexpr (kRounds > 1) interleave_all<kUndoes, V, kCount, kRounds - 1>(vectors);
}

// Stores column j of the square whose rows are row(0), row(1), ... at `to + j * stride`. A row is
// any vector of kSize elements, at::vec's included.
template <int kSize, class T, class Row>
TE_INLINE inline void transpose_square(const Row& row, T* to, int64_t stride) {
  Vector<T, kSize> rows[kSize];
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) {
    const auto values = row(i);
    static_assert(sizeof(values) == sizeof(rows[i]));
    std::memcpy(&rows[i], &values, sizeof(values));
  }
  interleave_all(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) store(to + i * stride, rows[i]);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

// Converts between the dtype that a tensor stores and the one in which a kernel computes.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cstring>

#include "core/dtype.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

template <class A>
using Vec = at::vec::Vectorized<A>;

// Loads `count` values of T as A. Lanes past them are zero.
template <class T, class A = Accumulator<T>>
TE_HOST_DEVICE Vec<A> load_widened(const T* from, int64_t count = Vec<A>::size()) {
  if constexpr (std::is_same_v<A, T>) {
#ifdef CPU_CAPABILITY_AVX2  // at::vec would go through memory
    if (count < Vec<A>::size()) {
      const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(A) / 4),
                                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      return at::vec::cast<A>(
          Vec<float>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask)));
    }
#endif
    return Vec<A>::loadu(from, count);
  } else {
    if (count < Vec<A>::size()) return at::vec::convert<A>(Vec<T>::loadu(from, count));
    Vec<A> values;
    at::vec::load_to_float(from, values);
    return values;
  }
}

// Rounds to nearest. With AVX512-BF16, a denormal bfloat16 becomes zero.
template <class T, class A>
TE_HOST_DEVICE void store_narrowed(const Vec<A>& values, T* to, int64_t count = Vec<A>::size()) {
  if constexpr (std::is_same_v<A, T>) {
    values.store(to, count);
  } else {
    if (count < Vec<A>::size()) return at::vec::convert<T>(values).store(to, count);
#ifdef CPU_CAPABILITY_AVX512
    if (std::is_same_v<T, c10::BFloat16> && __builtin_cpu_supports("avx512bf16")) {
      __m256i narrowed;  // in assembly, as an intrinsic could not be inlined here
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrowed) : "v"(__m512(values)));
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrowed);
    }
#endif
    T narrowed[Vec<T>::size()];  // a masked store of its first half would be slower
    at::vec::convert<T>(values).store(narrowed);
    std::memcpy(to, narrowed, Vec<A>::size() * sizeof(T));
  }
}

// A static_cast of each element of an array, which keeps denormals.
template <class From, class To>
TE_HOST_DEVICE void convert(const From* __restrict from, int64_t count, To* __restrict to) {
  constexpr int64_t kStep = Vec<float>::size();
  int64_t at = 0;
  // Compilers vectorise the last loop themselves, except for float16.
  if constexpr (std::is_same_v<From, c10::Half> && std::is_same_v<To, float>) {
    for (; at + kStep <= count; at += kStep) load_widened(from + at).store(to + at);
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, c10::Half>) {
    for (; at + kStep <= count; at += kStep) store_narrowed(Vec<float>::loadu(from + at), to + at);
  }
  for (; at < count; ++at) to[at] = static_cast<To>(from[at]);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

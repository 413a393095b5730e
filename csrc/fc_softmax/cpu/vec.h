// Moving values between memory, lanes and vectors, for any vector width.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cstring>
#include <functional>

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

template <class A>
using Vec = at::vec::Vectorized<A>;

template <class A>
constexpr int64_t kLanes = Vec<A>::size();

// Lanes past `count` are zero.
template <class T, class A = Accumulator<T>>
TE_HOST_DEVICE Vec<A> load_widened(const T* from, int64_t count = kLanes<A>) {
  if constexpr (std::is_same_v<A, T>) {
#ifdef CPU_CAPABILITY_AVX2  // at::vec would go through memory
    if (count < kLanes<A>) {
      const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(A) / 4),
                                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      return at::vec::cast<A>(
          Vec<float>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask)));
    }
#endif
    return Vec<A>::loadu(from, count);
  } else {
    if (count < kLanes<A>) return at::vec::convert<A>(Vec<T>::loadu(from, count));
    Vec<A> values;
    at::vec::load_to_float(from, values);
    return values;
  }
}

template <class T, class A>
TE_HOST_DEVICE void store_narrowed(Vec<A> values, T* to, int64_t count = kLanes<A>) {
  if constexpr (std::is_same_v<A, T>) {
    values.store(to, count);
  } else {
    if (count < kLanes<A>) return at::vec::convert<T>(values).store(to, count);
#ifdef CPU_CAPABILITY_AVX512
    if (std::is_same_v<T, c10::BFloat16> && __builtin_cpu_supports("avx512bf16")) {
      __m256i narrowed;  // in assembly, as an intrinsic could not be inlined here
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrowed) : "v"(__m512(values)));
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrowed);
    }
#endif
    T narrowed[Vec<T>::size()];  // a masked store of its first half would be slower
    at::vec::convert<T>(values).store(narrowed);
    std::memcpy(to, narrowed, kLanes<A> * sizeof(T));
  }
}

// Calls body(first, size) for the whole steps in [0, count), and then for the rest.
template <int64_t kStep, class Body>
TE_HOST_DEVICE void for_each_step(int64_t count, const Body& body) {
  const int64_t whole = count / kStep * kStep;
  for (int64_t at = 0; at < whole; at += kStep) body(at, kStep);
  if (whole < count) body(whole, count % kStep);
}

// The same for stores, by vectors. The last vector steps back and overlaps the one before,
// since only AVX-512 has quick partial stores.
template <class A, class Body>
TE_HOST_DEVICE void for_each_vector(int64_t count, const Body& body) {
  if (count < kLanes<A>) return body(0, count);
  for (int64_t first = 0; first < count - kLanes<A>; first += kLanes<A>) body(first, kLanes<A>);
  body(count - kLanes<A>, kLanes<A>);
}

// Lane i of the result combines all lanes of vector(i).
template <int kCount, int kFirst = 0, class Vector, class Combine>
TE_HOST_DEVICE auto fold_each(const Vector& vector, const Combine& combine) {
  if constexpr (kCount == 1) {
    return vector(kFirst);
  } else {
    const auto low = fold_each<kCount / 2, kFirst>(vector, combine);
    const auto high = fold_each<kCount / 2, kFirst + kCount / 2>(vector, combine);
    const auto [even, odd] = at::vec::deinterleave2(low, high);
    return combine(even, odd);
  }
}

// The sum of term(i), a vector, for i = 0, kLanes, ... below `count`.
template <class A, class Term>
TE_HOST_DEVICE A sum_vectors(int64_t count, const Term& term) {
  Vec<A> sum(0);
  Vec<A> other(0);
  int64_t at = 0;
  for (; at + kLanes<A> < count; at += 2 * kLanes<A>) {
    sum += term(at);
    other += term(at + kLanes<A>);
  }
  sum += at < count ? other + term(at) : other;
#pragma GCC unroll 4
  for (int64_t left = kLanes<A>; left > 1; left /= 2) {
    const auto [even, odd] = at::vec::deinterleave2(sum, sum);
    sum = even + odd;
  }
  A lanes[kLanes<A>];
  sum.store(lanes);
  return lanes[0];
}

// Both are padded with zeros to whole vectors.
template <class A>
TE_HOST_DEVICE A dot(const A* a, const A* b, int64_t count) {
  return sum_vectors<A>(count,
                        [&](int64_t at) { return Vec<A>::loadu(a + at) * Vec<A>::loadu(b + at); });
}

// Stores column j of the square whose rows are row(0), row(1), ... at `out + j * stride`.
template <class A, class Row>
TE_HOST_DEVICE void transpose_square(const Row& row, A* out, int64_t stride) {
  constexpr int kSide = kLanes<A>;
  Vec<A> rows[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) rows[i] = row(i);
#pragma GCC unroll 4
  for (int distance = kSide / 2; distance > 0; distance /= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      if ((i & distance) != 0) continue;
      std::tie(rows[i], rows[i + distance]) = at::vec::interleave2(rows[i], rows[i + distance]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) rows[i].store(out + i * stride);
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax

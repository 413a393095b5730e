// SIMD through the compiler's vector types, as wide as the instruction set that is being compiled.
#pragma once

#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/dtype.h"
#include "cpu/tuning.h"

// For lambdas and helpers of inner loops, whose vectors must stay in registers.
#define TE_INLINE __attribute__((always_inline))

// The inner namespace keeps each instruction set's copy of a function apart.
namespace torch_ext::cpu::inline CPU_CAPABILITY {

constexpr int kRegisterBytes = kIsa == Isa::AVX512 ? 64 : kIsa == Isa::AVX2 ? 32 : 16;

template <class T, int kCount>
struct VectorOf {
  using Type __attribute__((vector_size(sizeof(T) * kCount))) = T;
};

template <class T, int kCount = kRegisterBytes / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::Type;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(std::declval<V>()[0]);

// The most lanes that are cheap to permute. Narrow ones cannot cross a register's 16-byte parts.
template <class Word>
constexpr int kPermutedLanes =
    (sizeof(Word) >= (kIsa == Isa::AVX512 ? 2 : 4) ? kRegisterBytes : 16) / sizeof(Word);

template <class V>
TE_INLINE inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
TE_INLINE inline void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// Stores a whole register at an aligned address, bypassing the cache. A thread calls
// end_streaming() when it is done.
template <class V>
TE_INLINE inline void stream(void* to, V value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), reinterpret_cast<__m512i>(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), reinterpret_cast<__m256i>(value));
#else
  store(to, value);
#endif
}

inline void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// The elements from `data` to the next address that is aligned for a register.
template <class T>
TE_INLINE inline int64_t until_aligned(const T* data) {
  return -reinterpret_cast<uintptr_t>(data) % kRegisterBytes / sizeof(T);
}

// Masked forms, for the end of an array: only the first `bytes` count, which are fewer than a
// register holds. The other lanes come out zero.
template <class V>
TE_INLINE inline V load_part(const void* from, int64_t bytes) {
#ifdef __AVX512BW__
  return reinterpret_cast<V>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
#else
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
#endif
}

template <class V>
TE_INLINE inline V keep_part(V value, int64_t bytes) {
#ifdef __AVX512BW__
  const auto whole = reinterpret_cast<__m512i>(value);
  return reinterpret_cast<V>(_mm512_maskz_mov_epi8((uint64_t{1} << bytes) - 1, whole));
#else
  return load_part<V>(&value, bytes);
#endif
}

template <class V>
TE_INLINE inline void store_part(void* to, V value, int64_t bytes) {
#ifdef __AVX512BW__
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, reinterpret_cast<__m512i>(value));
#else
  std::memcpy(to, &value, bytes);
#endif
}

// Lane i of the result is lane source(i) of a followed by b.
template <int kCount, class V, class Source>
TE_INLINE inline auto rearrange(V a, V b, Source /*source*/) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) TE_INLINE {
    return __builtin_shufflevector(a, b, Source{}(kLane)...);
  }(std::make_integer_sequence<int, kCount>{});
}

// The lanes of a's and b's lower (0) or upper (1) halves, in turn.
template <int kHalf, class V>
TE_INLINE inline V interleave(V a, V b) {
  return rearrange<kLanes<V>>(
      a, b, [](int lane) { return kHalf * kLanes<V> / 2 + lane / 2 + lane % 2 * kLanes<V>; });
}

// The even (0) or odd (1) lanes of a, then those of b.
template <int kParity, class V>
TE_INLINE inline V deinterleave(V a, V b) {
  return rearrange<kLanes<V>>(a, b, [](int lane) { return 2 * lane + kParity; });
}

template <int kHalf, class V>
TE_INLINE inline auto half_of(V vector) {
  return rearrange<kLanes<V> / 2>(vector, vector,
                                  [](int lane) { return kHalf * kLanes<V> / 2 + lane; });
}

template <class V>
TE_INLINE inline auto sum_lanes(V vector) {
  if constexpr (kLanes<V> == 2) {
    return vector[0] + vector[1];
  } else {
    return sum_lanes(half_of<0>(vector) + half_of<1>(vector));
  }
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

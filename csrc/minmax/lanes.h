// A register of T's accumulator type, as a compiler vector, on which scalar formulas work
// unchanged. For cpu.cpp only: the namespace keeps each instruction set's copy apart.
#pragma once

#include <bit>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

constexpr int kRegisterBytes = kIsa == Isa::AVX512 ? 64 : kIsa == Isa::AVX2 ? 32 : 16;

template <class T, int kCount>
struct VectorOf {
  using Type __attribute__((vector_size(sizeof(T) * kCount))) = T;
};

template <class T>
struct Lanes {
  static constexpr int kCount = kRegisterBytes / sizeof(Accumulator<T>);
  using Vector = typename VectorOf<Accumulator<T>, kCount>::Type;
  using Words = typename VectorOf<uint32_t, kCount>::Type;
  using Stored =
      typename VectorOf<std::conditional_t<std::is_class_v<T>, uint16_t, T>, kCount>::Type;

  static Vector load(const T* from) {
    Stored stored;
    std::memcpy(&stored, from, sizeof(stored));
    if constexpr (!std::is_class_v<T>) {
      return stored;
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
#if defined(CPU_CAPABILITY_AVX512)
      const auto words =
          std::bit_cast<Words>(_mm512_cvtepu16_epi32(std::bit_cast<__m256i>(stored)));
#elif defined(CPU_CAPABILITY_AVX2)
      const auto words =
          std::bit_cast<Words>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(stored)));
#else
      const Words words = __builtin_convertvector(stored, Words);
#endif
      return std::bit_cast<Vector>(words << 16);
    } else {
#if defined(CPU_CAPABILITY_AVX512)
      return _mm512_cvtph_ps(std::bit_cast<__m256i>(stored));
#elif defined(CPU_CAPABILITY_AVX2)
      return _mm256_cvtph_ps(std::bit_cast<__m128i>(stored));
#else
      return Vector{from[0], from[1], from[2], from[3]};
#endif
    }
  }

  static void store(T* to, Vector vector) {
    if constexpr (!std::is_class_v<T>) {
      std::memcpy(to, &vector, sizeof(vector));
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      // Rounds to nearest even. NaNs come from load(), and have no low bits to carry.
      const auto bits = std::bit_cast<Words>(vector);
      const auto stored = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Stored);
      std::memcpy(static_cast<void*>(to), &stored, sizeof(stored));
    } else {
#if defined(CPU_CAPABILITY_AVX512)
      _mm256_storeu_epi16(to, _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_CAPABILITY_AVX2)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                       _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#else
      for (int lane = 0; lane < kCount; ++lane) to[lane] = vector[lane];
#endif
    }
  }
};

// The same interface, for the elements after the last whole register.
template <class T>
struct OneLane {
  static constexpr int kCount = 1;
  using Vector = Accumulator<T>;

  static Vector load(const T* from) { return *from; }
  static void store(T* to, Vector value) { *to = value; }
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY

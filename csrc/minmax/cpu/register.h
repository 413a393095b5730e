// A register of T, and the same values in T's accumulator type, on which math.h's formulas work.
#pragma once

#include <array>
#include <bit>

#include "core/dtype.h"
#include "cpu/simd.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

using namespace cpu;

// The type in which long sums of T end.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, T, double>;

template <class T>
struct Lanes {
  static constexpr int kCount = kRegisterBytes / sizeof(T);
  static constexpr int kParts = std::is_class_v<T> ? 2 : 1;

  using Stored = Vector<std::conditional_t<std::is_class_v<T>, uint16_t, T>>;
  using Part = Vector<Accumulator<T>>;
  struct Wide {
    Part parts[kParts];
  };

  TE_INLINE static Wide widen(Stored stored) {
    if constexpr (!std::is_class_v<T>) {
      return {stored};
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      return {reinterpret_cast<Part>(interleave<0>(Stored{}, stored)),
              reinterpret_cast<Part>(interleave<1>(Stored{}, stored))};
    } else {
      return {from_float16(half_of<0>(stored)), from_float16(half_of<1>(stored))};
    }
  }

  // Without kRounds, the values must be T's own.
  template <bool kRounds>
  TE_INLINE static Stored narrow(Wide wide) {
    if constexpr (!std::is_class_v<T>) {
      return wide.parts[0];
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      const auto rounded = [](Part part) TE_INLINE {
        // To nearest even. NaNs come from widen() or from sums, and have no low bits to carry.
        const auto bits = reinterpret_cast<Vector<uint32_t>>(part);
        return reinterpret_cast<Stored>(kRounds ? bits + 0x7fff + (bits >> 16 & 1) : bits);
      };
      return deinterleave<1>(rounded(wide.parts[0]), rounded(wide.parts[1]));
    } else {
      return rearrange<kCount>(to_float16(wide.parts[0]), to_float16(wide.parts[1]),
                               [](int lane) { return lane; });
    }
  }

 private:
  using Halves = Vector<uint16_t, kRegisterBytes / 4>;

  TE_INLINE static Vector<float> from_float16(Halves halves) {
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_cvtph_ps(reinterpret_cast<__m256i>(halves));
#elif defined(CPU_CAPABILITY_AVX2)
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves));
#else
    const auto values = std::bit_cast<std::array<c10::Half, 4>>(halves);
    return Vector<float>{values[0], values[1], values[2], values[3]};
#endif
  }

  TE_INLINE static Halves to_float16(Vector<float> floats) {
#if defined(CPU_CAPABILITY_AVX512)
    return reinterpret_cast<Halves>(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_CAPABILITY_AVX2)
    return reinterpret_cast<Halves>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#else
    return std::bit_cast<Halves>(
        std::array<c10::Half, 4>{floats[0], floats[1], floats[2], floats[3]});
#endif
  }
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY

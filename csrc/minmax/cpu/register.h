// A register of T, and the same values in T's accumulator type, on which math.h's formulas work.
#pragma once

#include "cpu/convert.h"
#include "cpu/simd.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

using namespace cpu;

// The type in which long sums of T end.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, T, double>;

template <class T>
struct Register {
  static constexpr int kCount = kRegisterBytes / sizeof(T);
  static constexpr int kParts = std::is_class_v<T> ? 2 : 1;  // the 16-bit floats are classes

  using Stored = Vector<std::conditional_t<std::is_class_v<T>, uint16_t, T>>;
  using Part = Vector<Accumulator<T>>;
  struct Wide {
    Part parts[kParts];
  };

  TE_INLINE static Wide widen(Stored stored) {
    if constexpr (kParts == 1) {
      return {stored};
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {  // a float's upper half
      return {reinterpret_cast<Part>(interleave<0>(Stored{}, stored)),
              reinterpret_cast<Part>(interleave<1>(Stored{}, stored))};
    } else {
      Wide wide;
      at::vec::convert<float, 2, T, 1>(Vec<T>::loadu(&stored, kCount)).store(&wide, kCount);
      return wide;
    }
  }

  // Without kRounds, T must hold the values exactly.
  template <bool kRounds>
  TE_INLINE static Stored narrow(Wide wide) {
    if constexpr (kParts == 1) {
      return wide.parts[0];
    } else if constexpr (std::is_same_v<T, c10::BFloat16> && !kRounds) {
      return deinterleave<1>(reinterpret_cast<Stored>(wide.parts[0]),
                             reinterpret_cast<Stored>(wide.parts[1]));
    } else {
      Stored stored;
      const auto floats = at::vec::VectorizedN<float, 2>::loadu(&wide, kCount);
      at::vec::convert<T, 1, float, 2>(floats).store(&stored, kCount);
      return stored;
    }
  }
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY

// A register of T, and the same values in T's accumulator type, on which math.h's formulas work.
#pragma once

#include <array>
#include <bit>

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
  static constexpr int kParts = sizeof(Accumulator<T>) / sizeof(T);  // two for a 16-bit float

  using Stored = Vector<std::conditional_t<std::is_class_v<T>, uint16_t, T>>;
  using Part = Vector<Accumulator<T>>;
  struct Wide {
    Part parts[kParts];
  };

  TE_INLINE static Wide widen(Stored stored) {
    if constexpr (!std::is_class_v<T>) {
      return {stored};
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {  // the upper half of a float
      return {reinterpret_cast<Part>(interleave<0>(Stored{}, stored)),
              reinterpret_cast<Part>(interleave<1>(Stored{}, stored))};
    } else {
      return converted<T, float, Wide>(stored);
    }
  }

  // Without kRounds, T must hold the values exactly.
  template <bool kRounds>
  TE_INLINE static Stored narrow(Wide wide) {
    if constexpr (!std::is_class_v<T>) {
      return wide.parts[0];
    } else if constexpr (std::is_same_v<T, c10::BFloat16> && !kRounds) {
      return deinterleave<1>(reinterpret_cast<Stored>(wide.parts[0]),
                             reinterpret_cast<Stored>(wide.parts[1]));
    } else {
      return converted<float, T, Stored>(wide);
    }
  }

 private:
  template <class From, class To, class Result>
  TE_INLINE static Result converted(const auto& values) {
    const auto from = std::bit_cast<std::array<From, kCount>>(values);
    std::array<To, kCount> to;
    convert(from.data(), kCount, to.data());
    return std::bit_cast<Result>(to);
  }
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY

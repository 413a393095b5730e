// The five reductions that the collectives and scatter share. Free of ATen, so nvcc can read it.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/kernel.h"

namespace torch_ext {

enum class Reduction : uint8_t { Sum, Mean, Prod, Max, Min };

// `op` and `argument` name the caller and its parameter in the error.
inline Reduction parse_reduction(std::string_view op, std::string_view argument,
                                 std::string_view text) {
  if (text == "sum" || text == "add") return Reduction::Sum;
  if (text == "mean" || text == "avg") return Reduction::Mean;
  if (text == "prod" || text == "mul") return Reduction::Prod;
  if (text == "max" || text == "amax") return Reduction::Max;
  if (text == "min" || text == "amin") return Reduction::Min;
  TORCH_CHECK_VALUE(false, op, ": expected ", argument,
                    R"( to be "sum", "mean", "prod", "max" or "min", but got ")", text, '"');
}

// For any dtype, on either device.
template <class T>
TE_HOST_DEVICE bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// One step of a reduction. A mean is summed here and divided by the caller. In max and min, NaN
// propagates, and `first` is kept in a tie. Integers wrap around, as in PyTorch.
template <Reduction reduction, class T>
TE_HOST_DEVICE T combine(T first, T second) {
  // Only unsigned types may overflow, and those narrower than int would be promoted to it.
  using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Ring = std::conditional_t<std::is_integral_v<T>, Unsigned, T>;
  if constexpr (reduction == Reduction::Max) {
    return first >= second || is_nan(first) ? first : second;
  } else if constexpr (reduction == Reduction::Min) {
    return first <= second || is_nan(first) ? first : second;
  } else if constexpr (reduction == Reduction::Prod) {
    return static_cast<T>(static_cast<Ring>(first) * static_cast<Ring>(second));
  } else {
    return static_cast<T>(static_cast<Ring>(first) + static_cast<Ring>(second));
  }
}

}  // namespace torch_ext

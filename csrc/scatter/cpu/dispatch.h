// From run-time modes and dtypes to constants, so that formulas fold and loops vectorise.
#pragma once

#include <c10/core/ScalarType.h>

#include "scatter/math.h"

namespace torch_ext::scattering {
namespace {

template <Mode kValue>
constexpr std::integral_constant<Mode, kValue> kMode;

template <Mode... kModes, class Body>
TE_HOST_DEVICE void specialise(Mode mode, const Body& body) {
  ((mode == kModes ? body(kMode<kModes>) : void()), ...);
}

template <class Body>
TE_HOST_DEVICE void specialise_merge(Mode mode, const Body& body) {
  specialise<Mode::Sum, Mode::Prod, Mode::Max, Mode::Min>(mode == Mode::Mean ? Mode::Sum : mode,
                                                          body);
}

// A min's gradient has the same formulas as a max's.
template <class Body>
TE_HOST_DEVICE void specialise_gradient(Mode mode, const Body& body) {
  specialise<Mode::Mean, Mode::Prod, Mode::Max>(mode == Mode::Min ? Mode::Max : mode, body);
}

// The dtype in which a slot's values are merged: the stored one, unless that would lose digits.
ScalarType merged_dtype(Mode mode, ScalarType dtype) {
  if (mode == Mode::Replace) return dtype;
  if (c10::isReducedFloatingType(dtype)) return ScalarType::Float;
  return mode == Mode::Mean && !c10::isFloatingType(dtype) ? ScalarType::Long : dtype;
}

// Calls body(T{}) for a dtype in which values are merged. Counts are only added, which gives the
// same bits with a sign as without.
template <class Body>
TE_HOST_DEVICE void dispatch_merged(ScalarType dtype, const Body& body) {
  switch (dtype) {
    case ScalarType::Float:
      return body(float{});
    case ScalarType::Double:
      return body(double{});
    case ScalarType::Long:
      return body(int64_t{});
    case ScalarType::Short:
      return body(int16_t{});
    case ScalarType::Char:
      return body(int8_t{});
    case ScalarType::Byte:
      return body(uint8_t{});
    default:
      return body(int32_t{});
  }
}

// Calls body(T{}) with an integer as wide as `dtype`, for values that are only moved. The barriers
// keep the compiler from assuming that those integers are not the caller's floats.
template <class Body>
TE_HOST_DEVICE void dispatch_bits(ScalarType dtype, const Body& body) {
  asm volatile("" ::: "memory");
  dispatch_word(static_cast<int>(c10::elementSize(dtype)), body);
  asm volatile("" ::: "memory");
}

}  // namespace
}  // namespace torch_ext::scattering

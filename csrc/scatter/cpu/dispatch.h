// The modes and dtypes for which loops are compiled.
#pragma once

#include <c10/core/ScalarType.h>

#include "scatter/math.h"

namespace torch_ext::scattering {
namespace {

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
  dispatch_among<float, double, int64_t, int32_t, int16_t, int8_t, uint8_t>(
      dtype == kDtype<Count> ? ScalarType::Int : dtype, body);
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

// From run-time values and dtypes to constants and types, so that formulas fold and loops
// vectorise.
#pragma once

#include "core/dtype.h"

namespace torch_ext {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls body(Constant<value>{}), if `value` is one of kValues.
template <auto... kValues, class Value, class Body>
TE_HOST_DEVICE void specialise(Value value, const Body& body) {
  ((value == kValues ? body(Constant<kValues>{}) : void()), ...);
}

template <class T>
constexpr ScalarType kDtype = c10::CppTypeToScalarType<T>::value;

// Calls body(T{}) with the type of `dtype`, if that is one of Types.
template <class... Types, class Body>
void dispatch_among(ScalarType dtype, const Body& body) {
  ((dtype == kDtype<Types> ? body(Types{}) : void()), ...);
}

}  // namespace torch_ext

// From run-time values to constants, so that formulas fold and loops vectorise.
#pragma once

#include <type_traits>

#include "core/kernel.h"

namespace torch_ext {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls body(Constant<value>{}), if `value` is one of kValues.
template <auto... kValues, class Value, class Body>
TE_HOST_DEVICE void specialise(Value value, const Body& body) {
  ((value == kValues ? body(Constant<kValues>{}) : void()), ...);
}

}  // namespace torch_ext

// From a run-time dtype to a C++ type, for kernel files of either device.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "core/kernel.h"

namespace torch_ext {

using c10::ScalarType;

// The type in which sums of T are formed.
template <class T>
using Accumulator =
    std::conditional_t<std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>, float, T>;

// Calls body(T{}). Ops check dtypes first, and name the argument.
template <class Body>
void dispatch_floating(ScalarType dtype, const Body& body) {
  switch (dtype) {
    case ScalarType::Float:
      return body(float{});
    case ScalarType::Double:
      return body(double{});
    case ScalarType::BFloat16:
      return body(c10::BFloat16{});
    case ScalarType::Half:
      return body(c10::Half{});
    default:
      throw std::logic_error("torch_ext: an unchecked dtype reached a kernel");
  }
}

// Calls body(T{}) with the type of `dtype`, which must be one that is computed in A.
template <class A, class Body>
TE_HOST_DEVICE void dispatch_stored(ScalarType dtype, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == ScalarType::BFloat16) return body(c10::BFloat16{});
    if (dtype == ScalarType::Half) return body(c10::Half{});
  } else if constexpr (std::is_same_v<A, int64_t>) {
    if (dtype == ScalarType::Int) return body(int32_t{});
    if (dtype == ScalarType::UInt32) return body(uint32_t{});
    if (dtype == ScalarType::Short) return body(int16_t{});
    if (dtype == ScalarType::Char) return body(int8_t{});
    if (dtype == ScalarType::Byte) return body(uint8_t{});
  }
  body(A{});
}

// Calls body(Word{}) with the unsigned integer of that size, if there is one.
template <class Body>
void dispatch_word(int bytes, const Body& body) {
  if (bytes == 1) body(uint8_t{});
  if (bytes == 2) body(uint16_t{});
  if (bytes == 4) body(uint32_t{});
  if (bytes == 8) body(uint64_t{});
}

}  // namespace torch_ext

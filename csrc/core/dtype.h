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

template <class T>
constexpr ScalarType kDtype = c10::CppTypeToScalarType<T>::value;

// Leaves out the floats of 8 bits or fewer, which no kernel takes.
constexpr bool is_floating(ScalarType dtype) {
  return dtype == ScalarType::Float || dtype == ScalarType::Double ||
         dtype == ScalarType::BFloat16 || dtype == ScalarType::Half;
}

// Calls body(T{}) with the type of `dtype`, if that is one of Types.
template <class... Types, class Body>
void dispatch_among(ScalarType dtype, const Body& body) {
  ((dtype == kDtype<Types> ? body(Types{}) : void()), ...);
}

// Calls body(T{}). Ops check dtypes first, and name the argument.
template <class Body>
void dispatch_floating(ScalarType dtype, const Body& body) {
  if (!is_floating(dtype)) throw std::logic_error("torch_ext: an unchecked dtype reached a kernel");
  dispatch_among<float, double, c10::BFloat16, c10::Half>(dtype, body);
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

// What happens in one slot. Kernels compute in float, double or int64_t, whatever is stored.
#pragma once

#include <limits>

#include "core/reduction.h"
#include "core/specialise.h"
#include "scatter/kernels.h"

namespace torch_ext::scattering {

// Calls body(A{}) with the type in which `dtype` is computed.
template <bool kWithIntegers, class Body>
void dispatch_computed(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Double) return body(double{});
  if (is_floating(dtype)) return body(float{});
  if constexpr (kWithIntegers) body(int64_t{});
}

constexpr bool is_extreme(Mode mode) {
  return mode == Mode::Max || mode == Mode::Min;
}

constexpr bool gradient_needs_values(Mode mode) {
  return mode == Mode::Prod || is_extreme(mode);
}

constexpr bool forward_needs_counts(const Problem& problem) {
  return problem.mode == Mode::Mean || !problem.include_self;
}

constexpr bool backward_needs_counts(const Problem& problem, const Gradients& gradients) {
  return problem.mode != Mode::Sum || (!problem.include_self && gradients.input.data != nullptr);
}

template <class A>
TE_HOST_DEVICE A identity(Mode mode) {
  using Limits = std::numeric_limits<A>;
  if (mode == Mode::Max) return Limits::has_infinity ? A{0} - Limits::infinity() : Limits::lowest();
  if (mode == Mode::Min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return mode == Mode::Prod ? 1 : 0;
}

template <class A>
TE_HOST_DEVICE A merge(Mode mode, A first, A second) {
  if (mode == Mode::Replace) return second;
  if (mode == Mode::Max) return combine<Reduction::Max>(first, second);
  if (mode == Mode::Min) return combine<Reduction::Min>(first, second);
  if (mode == Mode::Prod) return combine<Reduction::Prod>(first, second);
  return combine<Reduction::Sum>(first, second);
}

// Integers round down, as in PyTorch.
template <class A>
TE_HOST_DEVICE A mean(A sum, Count count) {
  const A divisor = static_cast<A>(count);
  if constexpr (std::is_integral_v<A>) return sum / divisor - (sum % divisor < 0 ? 1 : 0);
  return sum / divisor;
}

// The output of a slot that `count` items reached. With include_self, `input` is not used.
template <class A>
TE_HOST_DEVICE A finish(Mode mode, bool include_self, A input, A value, Count count) {
  const Count terms = count + (include_self ? 1 : 0);
  if (mode == Mode::Mean) value = mean(value, terms > 0 ? terms : 1);
  return terms > 0 ? value : input;
}

// Backward counts, in each slot: for max and min, the values that tie with the output; for a
// product, the zeros; else the items. With include_self, the input is one more value.
template <class A>
TE_HOST_DEVICE bool is_counted(Mode mode, A value, A output) {
  if (mode == Mode::Prod) return value == 0;
  return !is_extreme(mode) | (value == output) | is_nan(value);  // a NaN made the output NaN
}

// A product's backward also multiplies the values that are not zero.
template <class A>
TE_HOST_DEVICE A factor(A value) {
  return value == 0 ? 1 : value;
}

// The part of the gradient that the values of a slot have in common.
template <class A>
TE_HOST_DEVICE A slot_share(Mode mode, A grad, Count count, A product) {
  if (mode == Mode::Sum || mode == Mode::Replace) return grad;
  if (mode == Mode::Prod) return count > 1 ? 0 : grad * product;
  return mean(grad, count > 0 ? count : 1);
}

// Zeros are selected, not multiplied in, so that an infinite gradient makes no NaN.
template <class A>
TE_HOST_DEVICE A value_gradient(Mode mode, A share, A value, A output, Count count) {
  if (mode == Mode::Prod) return count == 0 ? share / value : value == 0 ? share : 0;
  return is_counted(mode, value, output) ? share : 0;
}

// Without include_self, the input is kept only where no item came.
template <class A>
TE_HOST_DEVICE A kept_gradient(A grad, Count count) {
  return count == 0 ? grad : 0;
}

}  // namespace torch_ext::scattering

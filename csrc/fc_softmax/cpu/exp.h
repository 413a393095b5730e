// exp and tanh for the passes over a tile. at::vec's fast exp turns NaN into a number, and its
// exact ones cost as much as the GEMMs do at 128 features.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// exp(x) = power * (1 + fraction)
struct ExpParts {
  Vec<float> power;
  Vec<float> fraction;
};

// For -88 <= x <= 88. At -88 the power is exactly zero.
TE_HOST_DEVICE ExpParts split_exp(Vec<float> x) {
  using V = Vec<float>;
  // Adding 1.5 * 2^23 rounds to an integer, which lands, with its bias, in the low bits.
  const V rounder(12582912.F + 127.F);
  const V shifted = at::vec::fmadd(x, V(1.44269504F), rounder);
  const V exponent = shifted - rounder;
  V rest = at::vec::fmadd(exponent, V(-0.693359375F), x);
  rest = at::vec::fmadd(exponent, V(2.12194440e-4F), rest);
  // A fit of expm1(r) / r on |r| <= log(2) / 2, good to float's last bit.
  V series(0.00139412156F);
  for (const float coefficient : {0.00836682783F, 0.0416663516F, 0.166665406F, 0.500000005F, 1.F}) {
    series = at::vec::fmadd(series, rest, V(coefficient));
  }
  return {at::vec::cast<float>(at::vec::cast<int32_t>(shifted) << Vec<int32_t>(23)), series * rest};
}

// For x <= 0. NaN stays NaN, and -inf gives zero.
TE_HOST_DEVICE Vec<float> exp_of(Vec<float> x) {
  const auto [power, fraction] = split_exp(at::vec::clamp_min(x, Vec<float>(-88.F)));
  return at::vec::fmadd(power, fraction, power);
}

TE_HOST_DEVICE Vec<float> tanh_of(Vec<float> x) {
  using V = Vec<float>;
  const auto [power, fraction] = split_exp(at::vec::clamp(x + x, V(-20.F), V(20.F)));
  const V expm1 = at::vec::fmadd(power, fraction, power - V(1.F));
  return expm1 / (expm1 + V(2.F));
}

inline Vec<double> exp_of(Vec<double> x) {
  return x.exp();
}

inline Vec<double> tanh_of(Vec<double> x) {
  return x.tanh();
}

// max - logit, for multiplying with its exponential. So it stops where that is zero.
template <class A>
TE_HOST_DEVICE Vec<A> gap_of(Vec<A> max, Vec<A> logit) {
  return at::vec::clamp_max(max - logit, Vec<A>(1000));
}

// The probabilities of a trained model reach down into the denormals, which slow a GEMM many
// times over. This flushes them on one thread, for one scope.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY

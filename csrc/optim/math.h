// The update rules. A is the type in which they compute, and V is A or a SIMD vector of it.
// `values` holds an element of the parameter, and then the same element of each state.
#pragma once

#include <cmath>

#include "optim/kernels.h"

namespace torch_ext::optim {

template <class V>
TE_HOST_DEVICE V square_root(const V& value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::sqrt(value);
  } else {
    return value.sqrt();
  }
}

template <class A>
struct Sgd {
  static constexpr int kArrays = 1;
  A lr, weight_decay;

  // The test keeps an infinite parameter, such as a masked class's bias, from becoming NaN.
  template <class V>
  TE_HOST_DEVICE V decayed(const V& grad, const V& parameter) const {
    return weight_decay != 0 ? grad + V(weight_decay) * parameter : grad;
  }

  template <class V>
  TE_HOST_DEVICE void update(const V& grad, V* values) const {
    values[0] = values[0] - V(lr) * decayed(grad, values[0]);
  }
};

template <class A>
struct Momentum {
  static constexpr int kArrays = 2;
  Sgd<A> sgd;
  A momentum;
  bool nesterov;

  template <class V>
  TE_HOST_DEVICE void update(const V& grad, V* values) const {
    const V decayed = sgd.decayed(grad, values[0]);
    values[1] = V(momentum) * values[1] + decayed;
    values[0] = values[0] - V(sgd.lr) * (nesterov ? decayed + V(momentum) * values[1] : values[1]);
  }
};

template <class A>
struct AdamW {
  static constexpr int kArrays = 3;
  A decay, rate1, beta2, rate2, step_size, correction2, eps;

  explicit AdamW(const Options& options)
      : decay(1 - options.lr * options.weight_decay),
        rate1(1 - options.beta1),
        beta2(options.beta2),
        rate2(1 - options.beta2),
        step_size(options.lr / (1 - std::pow(options.beta1, options.step))),
        correction2(1 / std::sqrt(1 - std::pow(options.beta2, options.step))),
        eps(options.eps) {}

  template <class V>
  TE_HOST_DEVICE void update(const V& grad, V* values) const {
    values[1] = values[1] + V(rate1) * (grad - values[1]);
    values[2] = V(beta2) * values[2] + V(rate2) * grad * grad;
    const V denominator = square_root(values[2]) * V(correction2) + V(eps);
    values[0] = V(decay) * values[0] - V(step_size) * values[1] / denominator;
  }
};

// A first pass over a row adds the mean of square() to its sum. The second is SGD at its own rate.
template <class A>
struct RowwiseAdagrad {
  static constexpr int kArrays = 1;
  Sgd<A> sgd;
  A eps;

  template <class V>
  TE_HOST_DEVICE V square(const V& grad, const V& parameter) const {
    const V decayed = sgd.decayed(grad, parameter);
    return decayed * decayed;
  }

  TE_HOST_DEVICE Sgd<A> for_row(A sum) const {
    return {sgd.lr / (square_root(sum) + eps), sgd.weight_decay};
  }
};

template <class Update>
constexpr bool kIsRowwise = false;
template <class A>
constexpr bool kIsRowwise<RowwiseAdagrad<A>> = true;

// Calls body(T{}, rule), where T is the type that the parameter stores.
template <class Body>
void dispatch_rule(const StepRowsArgs& args, const Body& body) {
  dispatch_floating(args.dtype, [&]<class T>(T stored) {
    using A = Accumulator<T>;
    const Options& options = args.options;
    const Sgd<A> sgd{static_cast<A>(options.lr), static_cast<A>(options.weight_decay)};
    switch (args.rule) {
      case Rule::Sgd:
        return body(stored, sgd);
      case Rule::Momentum:
        return body(stored, Momentum<A>{sgd, static_cast<A>(options.momentum), options.nesterov});
      case Rule::AdamW:
        return body(stored, AdamW<A>(options));
      case Rule::RowwiseAdagrad:
        return body(stored, RowwiseAdagrad<A>{sgd, static_cast<A>(options.eps)});
    }
  });
}

}  // namespace torch_ext::optim

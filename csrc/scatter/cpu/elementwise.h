// The formulas of math.h over contiguous arrays of at most kChunk elements.
#pragma once

#include "scatter/cpu/load_store.h"

namespace torch_ext::scattering {
namespace {

template <class S>
TE_HOST_DEVICE void merge_run(Mode mode, S* __restrict into, const S* __restrict from,
                              int64_t size) {
  specialise_merge(mode, [&](auto mode) {
    for (int64_t k = 0; k < size; ++k) into[k] = merge(mode, into[k], from[k]);
  });
}

void merge_untyped_run(Mode mode, ScalarType dtype, void* into, const void* from, int64_t size) {
  dispatch_merged(dtype, [&]<class T>(T) {
    merge_run(mode, static_cast<T*>(into), static_cast<const T*>(from), size);
  });
}

// What each value adds to backward's counts, and to a product's factors. Only max and min read
// `output`.
template <class A>
TE_HOST_DEVICE void tally_values(Mode mode, const A* values, const A* output, int64_t size,
                                 A* factors, Count* counts) {
  if (mode == Mode::Prod) {
    for (int64_t k = 0; k < size; ++k) {
      counts[k] = is_counted<A>(Mode::Prod, values[k], 0);
      factors[k] = factor(values[k]);
    }
  } else {
    for (int64_t k = 0; k < size; ++k) counts[k] = is_counted(Mode::Max, values[k], output[k]);
  }
}

// Backward's counts, and a product's factors, before any item is added.
template <class A>
void start_tally(const Problem& problem, const auto& slots, const A* output, A* products,
                 Count* counts) {
  const int64_t size = slots.size();
  if (!problem.include_self || !gradient_needs_values(problem.mode)) {
    std::fill_n(counts, size, problem.include_self ? 1 : 0);
    if (problem.mode == Mode::Prod) std::fill_n(products, size, 1);
    return;
  }
  Buffer<A> buffer;
  tally_values(problem.mode, read(problem.input, slots, buffer), output, size, products, counts);
}

// For a product, max or min. Only a product reads `counts`, and only the others read `output`.
template <class A>
TE_HOST_DEVICE void value_gradients(Mode mode, const A* shares, const A* values, const A* output,
                                    const Count* counts, int64_t size, A* grad) {
  if (mode == Mode::Prod) {
    for (int64_t k = 0; k < size; ++k) {
      grad[k] = value_gradient<A>(Mode::Prod, shares[k], values[k], 0, counts[k]);
    }
  } else {
    for (int64_t k = 0; k < size; ++k) {
      grad[k] = value_gradient(Mode::Max, shares[k], values[k], output[k], 0);
    }
  }
}

// Puts slot_share() into `shares`, where a product's factors are. Writes the input's gradient too.
template <class A>
void share_slots(const Problem& problem, const Gradients& gradients, const auto& slots,
                 const A* output, A* shares, const Count* counts) {
  Buffer<A> grad_buffer, input_buffer, result_buffer;
  const int64_t size = slots.size();
  const A* grad = read(gradients.output, slots, grad_buffer);
  specialise_gradient(problem.mode, [&](auto mode) {
    for (int64_t k = 0; k < size; ++k) {
      shares[k] = slot_share(mode, grad[k], counts[k], mode == Mode::Prod ? shares[k] : 0);
    }
  });

  if (gradients.input.data == nullptr) return;
  if (problem.include_self && !gradient_needs_values(problem.mode)) {
    return write(gradients.input, slots, shares);
  }
  A* result = destination(gradients.input, slots, result_buffer);
  if (problem.include_self) {
    const A* input = read(problem.input, slots, input_buffer);
    value_gradients(problem.mode, shares, input, output, counts, size, result);
  } else {
    for (int64_t k = 0; k < size; ++k) result[k] = kept_gradient(grad[k], counts[k]);
  }
  write(gradients.input, slots, result);
}

}  // namespace
}  // namespace torch_ext::scattering

// Gradients of a reduction over the rows of a [ranks, count] stack. Each function handles `width`
// columns from `start`, at most kLanes: one in a CUDA thread, a vectorisable run on the CPU.
#pragma once

#include "collectives/kernels.h"

namespace torch_ext {
namespace {

// A row's gradient is grad times the product of the rows before it and of those after it. Nothing
// is divided, so zeros are safe.
template <int kLanes, class T>
TE_HOST_DEVICE void product_gradient(const RankGradientArgs& args, int64_t start, int width) {
  const T* __restrict stack = static_cast<const T*>(args.stack) + start;
  const T* __restrict grad = static_cast<const T*>(args.grad) + start;
  T* __restrict output = static_cast<T*>(args.output) + start;
  T product[kLanes];
  for (int i = 0; i < width; ++i) product[i] = grad[i];
  for (int64_t row = 0; row < args.ranks * args.count; row += args.count) {
    for (int i = 0; i < width; ++i) {
      output[row + i] = product[i];
      product[i] *= stack[row + i];
    }
  }
  for (int i = 0; i < width; ++i) product[i] = 1;
  for (int64_t row = (args.ranks - 1) * args.count; row >= 0; row -= args.count) {
    for (int i = 0; i < width; ++i) {
      output[row + i] *= product[i];
      product[i] *= stack[row + i];
    }
  }
}

// The first row that holds the extreme, or NaN, gets grad.
template <int kLanes, class T>
TE_HOST_DEVICE void extreme_gradient(const RankGradientArgs& args, int64_t start, int width) {
  using Wide = Accumulator<T>;
  const T* __restrict stack = static_cast<const T*>(args.stack) + start;
  const T* __restrict grad = static_cast<const T*>(args.grad) + start;
  T* __restrict output = static_cast<T*>(args.output) + start;
  const Wide sign = args.reduction == Reduction::Max ? 1 : -1;
  Wide best[kLanes];
  Wide unclaimed[kLanes];
  for (int i = 0; i < width; ++i) {
    best[i] = sign * static_cast<Wide>(stack[i]);
    unclaimed[i] = grad[i];
  }
  for (int64_t row = args.count; row < args.ranks * args.count; row += args.count) {
    for (int i = 0; i < width; ++i) {
      best[i] = combine<Reduction::Max>(best[i], sign * static_cast<Wide>(stack[row + i]));
    }
  }
  for (int64_t row = 0; row < args.ranks * args.count; row += args.count) {
    for (int i = 0; i < width; ++i) {
      const Wide value = sign * static_cast<Wide>(stack[row + i]);
      const bool holds = value == best[i] || is_nan(value);
      output[row + i] = holds ? unclaimed[i] : Wide{0};
      unclaimed[i] = holds ? Wide{0} : unclaimed[i];
    }
  }
}

template <int kLanes, class T>
TE_HOST_DEVICE void rank_gradient(const RankGradientArgs& args, int64_t start, int width) {
  if constexpr (std::is_floating_point_v<T>) {
    if (args.reduction == Reduction::Prod) return product_gradient<kLanes, T>(args, start, width);
  }
  extreme_gradient<kLanes, T>(args, start, width);
}

}  // namespace
}  // namespace torch_ext

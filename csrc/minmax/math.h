// V is a number, or a compiler vector of numbers. Results are selected, never multiplied by a mask,
// which would turn an infinite gradient into NaN on the other side.
#pragma once

#include "core/kernel.h"

namespace torch_ext::minmax {

template <class V>
TE_HOST_DEVICE V extremum(V x, V y, bool maximum) {
  const V chosen = maximum ? (x >= y ? x : y) : (x <= y ? x : y);
  return x != x ? x : chosen;  // NOLINT(misc-redundant-expression): NaN propagates
}

template <class V>
struct Gradients {
  V of[2];
};

// The first gradient is that of the input which wins where a < b: (a, b) is (x, y) for a minimum
// and (y, x) for a maximum. Beside a NaN the second gets it all; with split ties both do, as in
// PyTorch.
template <class V>
TE_HOST_DEVICE Gradients<V> gradients(V a, V b, V grad, bool split_ties) {
  const V zero{};
  if (!split_ties) return {{a <= b ? grad : zero, a <= b ? zero : grad}};
  const V share = a == b ? grad / 2 : grad;
  return {{a > b ? zero : share, a < b ? zero : share}};
}

}  // namespace torch_ext::minmax

// The two ops behind minimum, maximum and their gradients. Both go through the dispatcher, and
// take tensors of one dtype and device, except that x or y may be a CPU scalar.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "core/dispatcher.h"

namespace torch_ext::minmax {

// As in PyTorch's own ops, such a tensor goes with one on any device.
inline bool is_cpu_scalar(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0;
}

// The dtype and device of the results.
inline at::TensorOptions result_options(const at::Tensor& x, const at::Tensor& y) {
  return (is_cpu_scalar(x) ? y : x).options();
}

inline at::Tensor call_forward(const at::Tensor& x, const at::Tensor& y, bool maximum,
                               bool split_ties) {
  static const auto op = find_op<decltype(call_forward)>("torch_ext::_extremum");
  return op.call(x, y, maximum, split_ties);
}

// Returns those of the two gradients that are `wanted`.
inline std::vector<at::Tensor> call_backward(const at::Tensor& x, const at::Tensor& y,
                                             const at::Tensor& grad, bool maximum, bool split_ties,
                                             std::array<bool, 2> wanted) {
  static const auto op = find_op<decltype(call_backward)>("torch_ext::_extremum_backward");
  return op.call(x, y, grad, maximum, split_ties, wanted);
}

}  // namespace torch_ext::minmax

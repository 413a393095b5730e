// The two ops behind minimum, maximum and their gradients. Both go through the dispatcher, and
// take tensors of one dtype and device, except that x or y may be a CPU scalar.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace torch_ext::minmax {

// As in PyTorch's own ops, such a tensor goes with one on any device.
inline bool is_cpu_scalar(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0;
}

// The dtype and device of the results.
inline at::TensorOptions result_options(const at::Tensor& x, const at::Tensor& y) {
  return (is_cpu_scalar(x) ? y : x).options();
}

at::Tensor call_forward(const at::Tensor& x, const at::Tensor& y, bool maximum, bool split_ties);

// Returns those of the two gradients that are `wanted`.
std::vector<at::Tensor> call_backward(const at::Tensor& x, const at::Tensor& y,
                                      const at::Tensor& grad, bool maximum, bool split_ties,
                                      std::array<bool, 2> wanted);

}  // namespace torch_ext::minmax

// The two ops behind minimum, maximum and their gradients. Both go through the dispatcher, and
// take tensors of one dtype and device.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace torch_ext::minmax {

at::Tensor call_forward(const at::Tensor& x, const at::Tensor& y, bool maximum, bool split_ties);

// Returns those of the two gradients that are `wanted`.
std::vector<at::Tensor> call_backward(const at::Tensor& x, const at::Tensor& y,
                                      const at::Tensor& grad, bool maximum, bool split_ties,
                                      std::array<bool, 2> wanted);

}  // namespace torch_ext::minmax

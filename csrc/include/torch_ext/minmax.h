// Values, broadcasting, type promotion and NaN are as in at::minimum. `ties` says where a tie's
// gradient goes: "first" gives it to x, and "split" gives half to each, as PyTorch does.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch_ext/export.h>

#include <string_view>
#include <tuple>

namespace torch_ext {

TORCH_EXT_API at::Tensor minimum(const at::Tensor& x, const at::Tensor& y,
                                 std::string_view ties = "first");
TORCH_EXT_API at::Tensor maximum(const at::Tensor& x, const at::Tensor& y,
                                 std::string_view ties = "first");

// The gradients of x and y, given the result's, each summed back to its input's shape.
TORCH_EXT_API std::tuple<at::Tensor, at::Tensor> minimum_grad(const at::Tensor& x,
                                                              const at::Tensor& y,
                                                              const at::Tensor& grad,
                                                              std::string_view ties = "first");
TORCH_EXT_API std::tuple<at::Tensor, at::Tensor> maximum_grad(const at::Tensor& x,
                                                              const at::Tensor& y,
                                                              const at::Tensor& grad,
                                                              std::string_view ties = "first");

}  // namespace torch_ext

#pragma once

#include <ATen/core/Tensor.h>
#include <torch_ext/export.h>

#include <string_view>

// Differentiable collectives. `group` is a name given to c10d::register_process_group, or "world"
// for the default group. `op` is "sum", "mean", "prod", "max" or "min".
namespace torch_ext {

TORCH_EXT_API at::Tensor reduce_scatter(const at::Tensor& input, std::string_view op = "sum",
                                        std::string_view group = "world");

TORCH_EXT_API at::Tensor all_gather(const at::Tensor& input, std::string_view group = "world");

TORCH_EXT_API at::Tensor all_reduce(const at::Tensor& input, std::string_view op = "sum",
                                    std::string_view group = "world");

}  // namespace torch_ext

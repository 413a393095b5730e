#pragma once

#include <ATen/core/Tensor.h>
#include <torch_ext/export.h>

#include <optional>
#include <string_view>

namespace torch_ext {

// A copy of `input` with the elements of `src` put at `index` along `dim`. `reduce` is "sum",
// "mean", "prod", "max" or "min"; without it they replace, and the last duplicate wins.
TORCH_EXT_API at::Tensor scatter(const at::Tensor& input, int64_t dim, const at::Tensor& index,
                                 const at::Tensor& src,
                                 std::optional<std::string_view> reduce = std::nullopt,
                                 bool include_self = true);

}  // namespace torch_ext

#pragma once

#include <torch_ext/scatter.h>

#include <array>
#include <tuple>

#include "scatter/kernels.h"

namespace torch_ext::scattering {

Mode parse_mode(std::optional<std::string_view> reduce);
std::optional<std::string_view> name_of(Mode mode);

// The gradients of input and src, where `wanted`. A product needs input and src; max and min need
// output too; without include_self, none needs input.
std::tuple<at::Tensor, at::Tensor> scatter_backward(
    const at::Tensor& grad, int64_t dim, const at::Tensor& index, c10::SymIntArrayRef src_sizes,
    const std::optional<at::Tensor>& input, const std::optional<at::Tensor>& src,
    const std::optional<at::Tensor>& output, std::optional<std::string_view> reduce,
    bool include_self, std::array<bool, 2> wanted);

}  // namespace torch_ext::scattering

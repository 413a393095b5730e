#pragma once

#include <torch_ext/scatter.h>

#include <array>
#include <tuple>

#include "core/dispatcher.h"
#include "scatter/math.h"

namespace torch_ext::scattering {

inline Mode parse_mode(std::optional<std::string_view> reduce) {
  if (!reduce) return Mode::Replace;
  constexpr std::array kModes{Mode::Sum, Mode::Mean, Mode::Prod, Mode::Max, Mode::Min};
  return kModes[static_cast<size_t>(parse_reduction("scatter", "reduce", *reduce))];
}

// The gradients of input and src, where `wanted`. A product needs input and src; max and min need
// output too; without include_self, none needs input. Goes through the dispatcher.
inline std::tuple<at::Tensor, at::Tensor> scatter_backward(
    const at::Tensor& grad, int64_t dim, const at::Tensor& index, c10::SymIntArrayRef src_sizes,
    const std::optional<at::Tensor>& input, const std::optional<at::Tensor>& src,
    const std::optional<at::Tensor>& output, std::optional<std::string_view> reduce,
    bool include_self, std::array<bool, 2> wanted) {
  static const auto op = find_op<decltype(scatter_backward)>("torch_ext::_scatter_backward");
  return op.call(grad, dim, index, src_sizes, input, src, output, reduce, include_self, wanted);
}

}  // namespace torch_ext::scattering

// The one op behind every shuffle and every gradient of a shuffle.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <vector>

#include "core/dispatcher.h"

namespace torch_ext::shuffle {

// Shuffles the `channels` channels of cat({x1, x2}, 1), cuts the result at channel `split`, and
// returns those of the two parts that are `wanted`. Goes through the dispatcher.
inline std::vector<at::Tensor> call(const at::Tensor& x1, const std::optional<at::Tensor>& x2,
                                    c10::SymInt channels, c10::SymInt groups, c10::SymInt split,
                                    std::array<bool, 2> wanted, at::MemoryFormat format) {
  static const auto op = find_op<decltype(call)>("torch_ext::_shuffle");
  return op.call(x1, x2, std::move(channels), std::move(groups), std::move(split), wanted, format);
}

}  // namespace torch_ext::shuffle

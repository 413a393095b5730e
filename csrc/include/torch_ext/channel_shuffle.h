#pragma once

#include <ATen/core/Tensor.h>
#include <torch_ext/export.h>

#include <optional>
#include <tuple>

namespace torch_ext {

// Views the channels (dimension 1) as [groups, channels / groups] and transposes them.
TORCH_EXT_API at::Tensor channel_shuffle(const at::Tensor& input, int64_t groups);

// Shuffles cat({x1, x2}, 1), which must have `in_channels` channels, without building it. If x1
// alone has that many, x2 is absent or holds the same data.
TORCH_EXT_API at::Tensor concat_shuffle(const at::Tensor& x1, const std::optional<at::Tensor>& x2,
                                        int64_t in_channels, int64_t groups);

// The same as two dense tensors: the first in_channels / groups channels, and the rest.
TORCH_EXT_API std::tuple<at::Tensor, at::Tensor> concat_shuffle_split(
    const at::Tensor& x1, const std::optional<at::Tensor>& x2, int64_t in_channels, int64_t groups);

}  // namespace torch_ext

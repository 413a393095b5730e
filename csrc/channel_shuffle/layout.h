// Describes tensors to each device's kernel, and launches it.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace torch_ext::shuffle {

// The second input may be undefined. The outputs are dense in `format`, and take the shuffled
// channels from `first_channel` on.
void fill_outputs(std::array<at::Tensor, 2> inputs, int64_t groups, int64_t first_channel,
                  at::MemoryFormat format, at::TensorList outputs);

}  // namespace torch_ext::shuffle

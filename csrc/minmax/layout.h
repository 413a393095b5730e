// Describes tensors to the kernel, and launches it. Outputs come from `shape.allocate`.
#pragma once

#include "minmax/broadcast.h"
#include "minmax/kernels.h"

namespace torch_ext::minmax {

void fill_result(const Broadcast& shape, const at::Tensor& x, const at::Tensor& y,
                 const at::Tensor& result, bool maximum);

// One of `grads` may be undefined.
void fill_gradients(const Broadcast& shape, const at::Tensor& x, const at::Tensor& y,
                    const at::Tensor& grad, const std::array<at::Tensor, 2>& grads, bool maximum,
                    bool split_ties);

}  // namespace torch_ext::minmax

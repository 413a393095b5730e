#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

namespace torch_ext {

// False where an op may skip its autograd function, which costs more than a small kernel. A
// forward-mode tangent counts, so that the function refuses it and it is not silently dropped.
inline bool needs_autograd(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace torch_ext

// Kernels list dimensions from the innermost out, with neighbours merged where strides allow.
#pragma once

namespace torch_ext {

// The most dimensions that a kernel takes. Tensors with more are copied first.
constexpr int kMaxDims = 8;

}  // namespace torch_ext

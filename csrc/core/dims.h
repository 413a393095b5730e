#pragma once

namespace torch_ext {

// The dimensions that a kernel takes, once neighbours are merged. A tensor with more is copied.
constexpr int kMaxDims = 8;

}  // namespace torch_ext

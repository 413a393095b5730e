// Kernels list dimensions from the innermost out, with neighbours merged where strides allow.
#pragma once

#include <cstdint>
#include <span>

namespace torch_ext {

// The most dimensions that a kernel takes. Tensors with more are copied first.
constexpr int kMaxDims = 8;

// Fills in the dimensions of a kernel's arguments, for several tensors of one shape.
struct DimMerger {
  // Adds the next dimension, with each tensor's stride along it. With `may_merge`, it joins the
  // last one if it continues that in every tensor. False if there would be more than kMaxDims.
  bool add(int64_t size, const int64_t* next_strides, bool may_merge) const {
    bool merges = may_merge && dims > 0;
    for (size_t tensor = 0; merges && tensor < strides.size(); ++tensor) {
      merges = next_strides[tensor] == strides[tensor][dims - 1] * sizes[dims - 1];
    }
    if (merges) {
      sizes[dims - 1] *= size;
      return true;
    }
    if (dims == kMaxDims) return false;
    for (int64_t* of_tensor : strides) of_tensor[dims] = *next_strides++;
    sizes[dims++] = size;
    return true;
  }

  int& dims;
  int64_t* sizes;
  std::span<int64_t* const> strides;
};

}  // namespace torch_ext

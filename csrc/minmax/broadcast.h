// The shape that two tensors broadcast to, and the order of its dimensions in memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext::minmax {

// Shapes are aligned at their last dimension, and padded in front to `dims`.
template <class Int>
Int padded(c10::ArrayRef<Int> values, int64_t dim, size_t dims, int64_t padding) {
  const int64_t index = dim - static_cast<int64_t>(dims - values.size());
  return index < 0 ? Int(padding) : values[index];
}

class Broadcast {
 public:
  Broadcast(const char* op, const at::Tensor& x, const at::Tensor& y);

  c10::SymIntArrayRef sizes() const { return sizes_; }
  c10::IntArrayRef order() const { return order_; }  // innermost first

  // A dense tensor of this shape, or of an input's, with its dimensions in that order.
  at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options) const;

 private:
  void sort_by_stride(const std::array<c10::SymDimVector, 2>& strides);

  c10::SymDimVector sizes_;
  c10::DimVector order_;
};

}  // namespace torch_ext::minmax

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

// Int is c10::SymInt for tracing, and otherwise int64_t, which is several times faster.
template <class Int>
class Broadcast {
 public:
  Broadcast(const char* op, const at::Tensor& x, const at::Tensor& y);

  c10::ArrayRef<Int> sizes() const { return sizes_; }
  c10::IntArrayRef order() const { return order_; }  // innermost first

  // A dense tensor of this shape, or of an input's, with its dimensions in that order.
  at::Tensor allocate(c10::ArrayRef<Int> sizes, const at::TensorOptions& options) const;

 private:
  using Ints = c10::SmallVector<Int, c10::kDimVectorStaticSize>;

  void sort_by_stride(const std::array<Ints, 2>& strides);

  Ints sizes_;
  c10::DimVector order_;
};

}  // namespace torch_ext::minmax

// The shape that two tensors broadcast to, and how a kernel walks it.
#pragma once

#include <ATen/core/Tensor.h>

#include "minmax/kernels.h"

namespace torch_ext::minmax {

class Broadcast {
 public:
  Broadcast(const char* op, const at::Tensor& x, const at::Tensor& y);

  c10::SymIntArrayRef sizes() const { return sizes_; }

  // A dense tensor of this shape, or of an input's, with dimensions ordered in memory as x's and
  // y's are.
  at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options) const;

  // Fills in the dimensions and inputs, given args.summed. False if there are more than kMaxDims.
  bool describe(c10::ArrayRef<const at::Tensor*> inputs, Args& args) const;

 private:
  void sort_by_stride(const at::Tensor& x, const at::Tensor& y);

  c10::SymDimVector sizes_;
  c10::DimVector order_;  // innermost first
};

}  // namespace torch_ext::minmax

// The input's gradient in two products, for a layer that needs none. As in attention, forward sums
// the class vectors by their exponentials, a range of classes at a time. That is the gradient up to
// a factor for each row, and the target's term.
#pragma once

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

class ClassSums {
 public:
  // Sweeps the shard, which has to have classes. `kept` serves each range in turn.
  ClassSums(const Shard& shard, const Batch& batch, int64_t range, const at::Tensor& kept);

  const at::Tensor& stats() const { return stats_; }

  // Writes `grads.input`.
  void backward(const at::Tensor& row_grads, const LayerGrads& grads) const;

 private:
  const Shard& shard_;
  const Batch& batch_;
  at::Tensor stats_;
  at::Tensor sums_;  // [rows, features], with exponentials measured from the maxima in stats_
};

}  // namespace torch_ext::fc_softmax

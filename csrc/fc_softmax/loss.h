// The loss's two internal ops. Each holds its collectives, so a compiler cannot reorder them.
#pragma once

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// The places in the list that forward returns. Backward takes the list from kGatheredInput on.
// The gathered rows are empty unless the ranks bring rows of their own.
enum ForwardOutput : uint8_t {
  kLoss,
  kCorrect,
  kGatheredInput,
  kGatheredTargets,
  kUnitGrads,
  kMeanDivisor,
  kSample,
  kKept,
};

// `input` is [rows, features] and `target` int64. `rank_rows` is the most that any rank has.
// `noise` has a value per class of the shard, if the options ask for sampling.
std::vector<at::Tensor> loss_forward(const at::Tensor& input, const at::Tensor& weight,
                                     const MaybeTensor& bias, const at::Tensor& target,
                                     const MaybeTensor& class_weight,
                                     const MaybeTensor& shard_record, const MaybeTensor& noise,
                                     std::string_view group_name, c10::SymInt rank_rows,
                                     c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                     c10::IntArrayRef integers);

// Returns the gradients of input, weight and bias; those that the options do not ask for are empty.
std::vector<at::Tensor> loss_backward(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& weight, const MaybeTensor& bias,
                                      const at::Tensor& target, const MaybeTensor& class_weight,
                                      at::TensorList saved, std::string_view group_name,
                                      c10::ArrayRef<double> reals, c10::IntArrayRef integers);

}  // namespace torch_ext::fc_softmax

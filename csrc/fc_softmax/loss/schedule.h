// The loss's two internal ops. Each holds its collectives, so a compiler cannot reorder them.
#pragma once

#include "fc_softmax/gradients.h"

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
  kCorrection,
  kGatheredMargins,
  // With block_rows, a gradient for each GradPlace follows, for an incoming one of 1. The layer's
  // have a row for each column of the padded sample. None is in a dtype that would lose digits of a
  // weight's gradient, or underflow, before it is scaled.
  kFinished,
};

// `input` is [rows, features] and `target` int64. `rank_rows` is the most that any rank has.
// `seed` is there if the options ask for sampling. `margins` are a Call's.
std::vector<at::Tensor> loss_forward(
    const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
    const at::Tensor& target, const MaybeTensor& class_weight, const MaybeTensor& shard_record,
    const MaybeTensor& seed, std::string_view group_name, c10::SymInt rank_rows,
    c10::SymInt kept_bytes, c10::ArrayRef<double> reals, c10::IntArrayRef integers,
    const MaybeTensor& margins, const MaybeTensor& class_counts, const MaybeTensor& counted_steps);

// Returns a gradient for each GradPlace. With block_rows, those for which is_scaled_in_place()
// holds are empty, and the factor for forward's follows.
std::vector<at::Tensor> loss_backward(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& weight, const MaybeTensor& bias,
                                      const at::Tensor& target, const MaybeTensor& class_weight,
                                      at::TensorList saved, std::string_view group_name,
                                      c10::ArrayRef<double> reals, c10::IntArrayRef integers);

// The large gradients are left to the caller, since an op must not overwrite its arguments.
inline bool is_scaled_in_place(GradPlace place, const Options& options) {
  const bool is_spread = options.sample_rate < 1 && !options.sparse;
  return options.block_rows > 0 && (place == kInputGrad || (place == kWeightGrad && !is_spread));
}

}  // namespace torch_ext::fc_softmax

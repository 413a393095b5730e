// The two internal ops of the log-probabilities. They always keep logits for backward, as far as
// the workspace allows, since every row's gradient has factors of its own.
#pragma once

#include "fc_softmax/gradients.h"

namespace torch_ext::fc_softmax {

constexpr const char* kLogProbsOp = "fc_log_probs";

// The places in the list that forward returns. Backward takes the list from kAllInput on. The
// "all" ones hold every rank's rows, and the first two of them are empty where those are this
// one's.
enum LogProbsOutput : uint8_t {
  kLogProbs,
  kLogSumExp,
  kEntropy,  // empty unless the formula asks for it
  kAllInput,
  kAllTargets,
  kAllMargins,
  kListed,  // as in SweepInputs
  kFirsts,  // as in ListColumns
  kListedLogits,
  kSoftmaxes,
  kKeptLogits,
};

// `ids` and `margins` are a Call's lists and margins.
std::vector<at::Tensor> log_probs_forward(const at::Tensor& input, const at::Tensor& weight,
                                          const MaybeTensor& bias, const MaybeTensor& margins,
                                          const at::Tensor& ids, const MaybeTensor& shard_record,
                                          std::string_view group_name, c10::SymInt rank_rows,
                                          c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                          c10::IntArrayRef integers);

// `incoming` is as in ListedGrads. Returns a gradient for each GradPlace.
std::vector<at::Tensor> log_probs_backward(const at::Tensor& incoming, const at::Tensor& input,
                                           const at::Tensor& weight, const MaybeTensor& bias,
                                           at::TensorList saved, std::string_view group_name,
                                           c10::ArrayRef<double> reals, c10::IntArrayRef integers);

}  // namespace torch_ext::fc_softmax

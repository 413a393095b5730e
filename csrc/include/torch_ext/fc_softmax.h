#pragma once

#include <ATen/core/Tensor.h>
#include <torch_ext/export.h>

#include <optional>
#include <string>
#include <tuple>

namespace torch_ext {

// As the keywords of the Python function.
struct FCSoftmaxOptions {
  std::optional<at::Tensor> class_weight;
  std::string reduction = "mean";
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  double z_loss = 0;
  std::optional<double> softcap;
  std::optional<double> cosine_scale;
  double arc_margin = 0;
  double cos_margin = 0;
  std::optional<double> workspace_mib;
  double temperature = 1;
  // Each takes the place of the number of that name, and gets a gradient.
  std::optional<at::Tensor> cosine_scale_tensor;
  std::optional<at::Tensor> arc_margin_tensor;
  std::optional<at::Tensor> cos_margin_tensor;
};

// Cross-entropy of linear(input, weight, bias), without the full logits.
TORCH_EXT_API at::Tensor fc_softmax_loss(const at::Tensor& input, const at::Tensor& weight,
                                         const at::Tensor& target,
                                         const std::optional<at::Tensor>& bias = std::nullopt,
                                         const FCSoftmaxOptions& options = {});

struct FCLogProbsOptions {
  int64_t ignore_index = -100;
  std::optional<double> softcap;
  double temperature = 1;
  bool entropy = false;
  std::optional<double> workspace_mib;
};

struct FCLogProbs {
  at::Tensor log_probs;
  at::Tensor logsumexp;
  std::optional<at::Tensor> entropy;
};

// log_softmax of linear(input, weight, bias) at one or more ids a row, without the full logits.
TORCH_EXT_API FCLogProbs fc_log_probs(const at::Tensor& input, const at::Tensor& weight,
                                      const at::Tensor& ids,
                                      const std::optional<at::Tensor>& bias = std::nullopt,
                                      const FCLogProbsOptions& options = {});

}  // namespace torch_ext

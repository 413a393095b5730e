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
  double workspace_mib = 2048;
};

// Cross-entropy of linear(input, weight, bias), without the full logits.
TORCH_EXT_API at::Tensor fc_softmax_loss(const at::Tensor& input, const at::Tensor& weight,
                                         const at::Tensor& target,
                                         const std::optional<at::Tensor>& bias = std::nullopt,
                                         const FCSoftmaxOptions& options = {});

}  // namespace torch_ext

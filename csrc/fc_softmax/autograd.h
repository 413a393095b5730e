// What the autograd functions of the loss and of the log-probabilities share.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/needs_autograd.h"
#include "fc_softmax/gradients.h"
#include "fc_softmax/internal_op.h"

namespace torch_ext::fc_softmax {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline MaybeTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

// Both functions begin with the arguments of GradPlace, and save those first.
struct Differentiable {
  const at::Tensor& input;
  const at::Tensor& weight;
  const MaybeTensor& bias;
  const MaybeTensor& margins;

  // An exported graph holds the options that it was traced with, perhaps without gradients.
  Options wanted(Options options) const {
    const auto add = [&](bool& wanted, const MaybeTensor& tensor) {
      if (wanted || !tensor || !tensor->requires_grad() || !c10::GradMode::is_enabled()) return;
      wanted = true;
      options.block_rows = 0;  // it was planned for other gradients
    };
    add(options.input_grad, input);
    add(options.weight_grad, weight);
    add(options.bias_grad, bias);
    if (!options.margins_grad) {
      add(options.margins_grad, margins);
      options.scale_grad = options.margins_grad;
      options.input_grad |= options.scale_grad;
    }
    return options;
  }

  // A head from a TorchScript file or an exported program comes without the hooks by which Python's
  // tools know its parameters for shards. Where there is Python, it adds them now.
  void mark_shards(const MaybeTensor& record, std::string_view group,
                   const Options& options) const {
    static const auto op =
        find_op<void(const at::Tensor&, const MaybeTensor&, const at::Tensor&, std::string_view,
                     int64_t, bool)>("torch_ext::_mark_shards");
    const bool unmarked = weight.requires_grad() && weight.is_leaf() &&
                          !at::isTensorSubclassLike(weight) &&
                          torch::autograd::impl::post_acc_grad_hooks(weight) == nullptr;
    if (record && unmarked && Group(group).size() > 1 &&
        op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      op.call(weight, bias, *record, group, options.total_classes, options.static_rows);
    }
  }
};

inline void save_call(AutogradContext* context, std::string_view group, const Options& options) {
  context->saved_data["group"] = std::string(group);
  context->saved_data["reals"] = c10::ArrayRef<double>(options.reals()).vec();
  context->saved_data["integers"] = c10::IntArrayRef(options.integers()).vec();
}

// Without the gradients that this backward has no use for.
inline Options options_for_backward(AutogradContext* context) {
  Options options = Options::unpack(context->saved_data["reals"].toDoubleVector(),
                                    context->saved_data["integers"].toIntVector());
  // Other ranks may need this one's part of their input's gradient.
  if (Group(context->saved_data["group"].toStringRef()).size() == 1 && !options.scale_grad) {
    options.input_grad &= context->needs_input_grad(kInputGrad);
  }
  options.weight_grad &= context->needs_input_grad(kWeightGrad);
  options.bias_grad = options.bias_grad && context->needs_input_grad(kBiasGrad);
  return options;
}

// What a function with this many arguments returns for the results of its backward op. `sample` has
// no padding, and is undefined without sampling.
inline variable_list returned_grads(const variable_list& computed, const variable_list& saved,
                                    const at::Tensor& sample, const Options& options,
                                    size_t arguments) {
  const auto of_layer = [&](GradPlace place) {
    const at::Tensor& values = computed[place];
    if (!options.sparse) return values;
    const at::Tensor rows =
        sample.defined() ? sample : at::arange(values.size(0), values.options().dtype(at::kLong));
    return at::_sparse_coo_tensor_unsafe(
        rows.clone().unsqueeze_(0), values.narrow(0, 0, rows.size(0)), saved[place].sizes(),
        values.options().layout(at::kSparse), /*is_coalesced=*/true);
  };
  variable_list result(arguments);
  if (options.input_grad) result[kInputGrad] = computed[kInputGrad];
  if (options.weight_grad) result[kWeightGrad] = of_layer(kWeightGrad);
  if (options.bias_grad) result[kBiasGrad] = of_layer(kBiasGrad);
  if (options.margins_grad) result[kMarginsGrad] = computed[kMarginsGrad];
  return result;
}

// Registers `forward` for the internal op NAME_forward, and an error for a double backward.
template <class Forward>
void implement_autograd(torch::Library& library, const std::string& name, Forward forward) {
  for (const std::string& full_name : internal_names(name + "_forward")) {
    library.impl(full_name.c_str(), forward);
  }
  for (const std::string& full_name : internal_names(name + "_backward")) {
    library.impl(full_name.c_str(), torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace torch_ext::fc_softmax

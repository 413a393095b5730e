#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core/needs_autograd.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/loss.h"
#include "fc_softmax/topk.h"

namespace torch_ext::fc_softmax {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

MaybeTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

template <class... Arguments>
variable_list call_below_autograd(std::string_view group, Arguments&&... arguments) {
  static const InternalOp<decltype(loss_forward)> op("fc_softmax_forward");
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.on(group).call(std::forward<Arguments>(arguments)...);
}

struct FCSoftmaxLoss : torch::autograd::Function<FCSoftmaxLoss> {
  enum Saved : uint8_t { kInput, kWeight, kBias, kTarget, kClassWeight, kFromForward };
  static constexpr size_t kArguments = 13;

  // The op's other outputs have no gradient. They leave by `outputs`, which is much quicker.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const MaybeTensor& bias,
                            const at::Tensor& target, const MaybeTensor& class_weight,
                            const MaybeTensor& shard, const MaybeTensor& noise,
                            std::string_view group, c10::SymInt rank_rows, c10::SymInt kept_bytes,
                            c10::ArrayRef<double> reals, c10::IntArrayRef integers,
                            variable_list* outputs) {
    *outputs =
        call_below_autograd(group, input, weight, bias, target, class_weight, shard, noise, group,
                            std::move(rank_rows), std::move(kept_bytes), reals, integers);
    variable_list saved{input, weight, bias.value_or(at::Tensor()), target,
                        class_weight.value_or(at::Tensor())};
    saved.insert(saved.end(), outputs->begin() + kGatheredInput, outputs->end());
    context->save_for_backward(std::move(saved));
    context->saved_data["group"] = std::string(group);
    context->saved_data["reals"] = reals.vec();
    context->saved_data["integers"] = integers.vec();
    context->set_materialize_grads(false);
    return (*outputs)[kLoss];
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const InternalOp<decltype(loss_backward)> op("fc_softmax_backward");
    variable_list result(kArguments);
    if (!grads[kLoss].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const std::string& group = context->saved_data["group"].toStringRef();
    Options options = Options::unpack(context->saved_data["reals"].toDoubleVector(),
                                      context->saved_data["integers"].toIntVector());
    // Other ranks may need this one's part of their input's gradient.
    if (Group(group).size() == 1) options.input_grad &= context->needs_input_grad(kInput);
    options.weight_grad &= context->needs_input_grad(kWeight);
    options.bias_grad = options.bias_grad && context->needs_input_grad(kBias);

    const variable_list computed = op.on(group).call(
        grads[kLoss], saved[kInput], saved[kWeight], if_defined(saved[kBias]), saved[kTarget],
        if_defined(saved[kClassWeight]), at::TensorList(saved).slice(kFromForward), group,
        options.reals(), options.integers());
    if (options.input_grad) result[kInput] = computed[kInput];
    if (options.weight_grad) result[kWeight] = computed[kWeight];
    if (options.bias_grad) result[kBias] = computed[kBias];
    return result;
  }
};

// A head from a TorchScript file or an exported program comes without the hooks by which Python's
// tools know its parameters for shards. Where there is Python, it adds them now.
void mark_loaded_shards(const at::Tensor& weight, const MaybeTensor& bias, const at::Tensor& record,
                        std::string_view group, const Options& options) {
  static const auto op = find_op<void(const at::Tensor&, const MaybeTensor&, const at::Tensor&,
                                      std::string_view, int64_t, bool)>("torch_ext::_mark_shards");
  const bool unmarked = weight.requires_grad() && weight.is_leaf() &&
                        !at::isTensorSubclassLike(weight) &&
                        torch::autograd::impl::post_acc_grad_hooks(weight) == nullptr;
  if (unmarked && Group(group).size() > 1 &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    op.call(weight, bias, record, group, options.total_classes, options.static_rows);
  }
}

variable_list differentiable_forward(const at::Tensor& input, const at::Tensor& weight,
                                     const MaybeTensor& bias, const at::Tensor& target,
                                     const MaybeTensor& class_weight, const MaybeTensor& shard,
                                     const MaybeTensor& noise, std::string_view group,
                                     c10::SymInt rank_rows, c10::SymInt kept_bytes,
                                     c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  if (!needs_autograd(input) && !needs_autograd(weight) && !(bias && needs_autograd(*bias)) &&
      !(class_weight && needs_autograd(*class_weight))) {
    return call_below_autograd(group, input, weight, bias, target, class_weight, shard, noise,
                               group, std::move(rank_rows), std::move(kept_bytes), reals, integers);
  }
  // An exported graph holds the options that it was traced with, perhaps without gradients.
  Options options = Options::unpack(reals, integers);
  if (c10::GradMode::is_enabled()) {
    options.input_grad |= input.requires_grad();
    options.weight_grad |= weight.requires_grad();
    options.bias_grad |= bias && bias->requires_grad();
  }
  if (shard && !group.empty()) {
    mark_loaded_shards(weight, bias, *shard, group, options);
  }
  const auto updated = options.integers();
  variable_list outputs;
  at::Tensor loss = FCSoftmaxLoss::apply(input, weight, bias, target, class_weight, shard, noise,
                                         group, std::move(rank_rows), std::move(kept_bytes), reals,
                                         c10::IntArrayRef(updated), &outputs);
  outputs[kLoss] = std::move(loss);
  return outputs;
}

// Its results have no gradient.
std::tuple<at::Tensor, at::Tensor> detached_topk(const at::Tensor& input, const at::Tensor& weight,
                                                 const MaybeTensor& bias, const at::Tensor& shard,
                                                 std::string_view group, c10::SymInt rank_rows,
                                                 c10::ArrayRef<double> reals,
                                                 c10::IntArrayRef integers) {
  static const InternalOp<decltype(topk)> op("fc_topk");
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.on(group).call(input, weight, bias, shard, group, std::move(rank_rows), reals,
                           integers);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_mark_shards(Tensor weight, Tensor? bias, Tensor record, str group, int num_classes, "
      "bool static_rows) -> ()");
}

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  for (const std::string& name : internal_names("fc_softmax_forward")) {
    library.impl(name.c_str(), TORCH_FN(differentiable_forward));
  }
  for (const std::string& name : internal_names("fc_softmax_backward")) {
    library.impl(name.c_str(), torch::autograd::autogradNotImplementedFallback());
  }
  for (const std::string& name : internal_names("fc_topk")) {
    library.impl(name.c_str(), TORCH_FN(detached_topk));
  }
}

}  // namespace torch_ext::fc_softmax

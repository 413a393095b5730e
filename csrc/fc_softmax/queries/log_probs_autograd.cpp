#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "fc_softmax/autograd.h"
#include "fc_softmax/queries/log_probs.h"

namespace torch_ext::fc_softmax {
namespace {

struct LogProbsFunction : torch::autograd::Function<LogProbsFunction> {
  static constexpr size_t kArguments = 8;

  // The op's other outputs have no gradient. They leave by `outputs`.
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const at::Tensor& weight, const MaybeTensor& bias,
                               const MaybeTensor& /*margins*/, std::string_view group,
                               const Options& options, c10::function_ref<variable_list()> run,
                               variable_list* outputs) {
    *outputs = run();
    variable_list saved{input, weight, bias.value_or(at::Tensor()), at::Tensor()};
    saved.insert(saved.end(), outputs->begin() + kAllInput, outputs->end());
    context->save_for_backward(std::move(saved));
    save_call(context, group, options);
    return {outputs->begin(), outputs->begin() + kAllInput};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const InternalOp<decltype(log_probs_backward)> op("fc_log_probs_backward");
    const variable_list saved = context->get_saved_variables();
    const std::string& group = context->saved_data["group"].toStringRef();
    const Options options = options_for_backward(context);
    if (!options.formula.entropy) grads[kEntropy] = at::zeros_like(grads[kLogSumExp]);
    const at::Tensor incoming = at::cat(
        {grads[kLogProbs], grads[kLogSumExp].unsqueeze(1), grads[kEntropy].unsqueeze(1)}, 1);
    const variable_list computed = op.on(group).call(
        incoming, saved[kInputGrad], saved[kWeightGrad], if_defined(saved[kBiasGrad]),
        at::TensorList(saved).slice(kGradPlaces), group, options.reals(), options.integers());
    return returned_grads(computed, saved, {}, options, kArguments);
  }
};

variable_list differentiable_log_probs(const at::Tensor& input, const at::Tensor& weight,
                                       const MaybeTensor& bias, const MaybeTensor& margins,
                                       const at::Tensor& ids, const MaybeTensor& shard,
                                       std::string_view group, c10::SymInt rank_rows,
                                       c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                       c10::IntArrayRef integers) {
  static const InternalOp<decltype(log_probs_forward)> op("fc_log_probs_forward");
  const Differentiable arguments{input, weight, bias, margins};
  const Options options = arguments.wanted(Options::unpack(reals, integers));
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return op.on(group).call(input, weight, bias, margins, ids, shard, group, std::move(rank_rows),
                             std::move(kept_bytes), options.reals(), options.integers());
  };
  if (!any_needs_autograd({input, weight, bias, margins})) return run();
  arguments.mark_shards(shard, group, options);
  variable_list outputs;
  const variable_list results =
      LogProbsFunction::apply(input, weight, bias, margins, group, options, run, &outputs);
  std::ranges::copy(results, outputs.begin());
  return outputs;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  implement_autograd(library, "fc_log_probs", TORCH_FN(differentiable_log_probs));
}

}  // namespace torch_ext::fc_softmax

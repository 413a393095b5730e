#include "fc_softmax/autograd.h"

#include <torch/csrc/autograd/graph_task.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/gradient_kernels.h"
#include "fc_softmax/loss/schedule.h"
#include "fc_softmax/sampling/sample.h"

namespace torch_ext::fc_softmax {
namespace {

// A copy would take as much memory again, so it is made only where the graph lives on, or is
// traced.
at::Tensor scale_finished_grad(const at::Tensor& finished, const at::Tensor& factor,
                               ScalarType dtype) {
  if (torch::autograd::get_current_graph_task_keep_graph() || c10::GradMode::is_enabled() ||
      at::areAnyTensorSubclassLike({finished, factor})) {
    return finished.mul(factor).to(dtype);
  }
  if (runs_cuda_kernels(finished.device()) && factor.dim() == 0) {
    const int64_t count = finished.numel();
    at::Tensor out = dtype == finished.scalar_type()
                         ? finished
                         : allocate(finished.sym_sizes(), finished.options().dtype(dtype));
    const RowKernel spans{ceil_div(count, SpanKernel::kSpan), dtype == at::kDouble};
    launch_cuda(out.device(), ScaleValues{{spans, matrix_of(finished.view({1, count})), count,
                                           factor.const_data_ptr()},
                                          matrix_of(out.view({1, count}))});
    return out;
  }
  const bool is_one = factor.is_cpu() && factor.dim() == 0 && factor.item<double>() == 1;
  return (is_one ? finished : finished.mul_(factor)).to(dtype);
}

struct FCSoftmaxLoss : torch::autograd::Function<FCSoftmaxLoss> {
  enum Saved : uint8_t { kTarget = kGradPlaces, kClassWeight, kFromForward };
  static constexpr size_t kArguments = 10;

  // The op's other outputs have no gradient. They leave by `outputs`, which is much quicker.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const MaybeTensor& bias,
                            const MaybeTensor& /*margins*/, const at::Tensor& target,
                            const MaybeTensor& class_weight, std::string_view group,
                            const Options& options, c10::function_ref<variable_list()> run,
                            variable_list* outputs) {
    *outputs = run();
    variable_list saved{input,        weight, bias.value_or(at::Tensor()),
                        at::Tensor(), target, class_weight.value_or(at::Tensor())};
    saved.insert(saved.end(), outputs->begin() + kGatheredInput, outputs->end());
    context->save_for_backward(std::move(saved));
    save_call(context, group, options);
    context->set_materialize_grads(false);
    return (*outputs)[kLoss];
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const InternalOp<decltype(loss_backward)> op("fc_softmax_backward");
    if (!grads[kLoss].defined()) return variable_list(kArguments);
    const variable_list saved = context->get_saved_variables();
    const at::TensorList outputs = at::TensorList(saved).slice(kFromForward);
    const std::string& group = context->saved_data["group"].toStringRef();
    const Options options = options_for_backward(context);
    variable_list computed = op.on(group).call(grads[kLoss], saved[kInputGrad], saved[kWeightGrad],
                                               if_defined(saved[kBiasGrad]), saved[kTarget],
                                               if_defined(saved[kClassWeight]), outputs, group,
                                               options.reals(), options.integers());
    for (const GradPlace place : {kInputGrad, kWeightGrad}) {
      const bool is_wanted = place == kInputGrad ? options.input_grad : options.weight_grad;
      if (!is_wanted || !is_scaled_in_place(place, options)) continue;
      computed[place] = scale_finished_grad(outputs[kFinished - kGatheredInput + place],
                                            computed.back(), saved[place].scalar_type());
    }
    Sample sample;
    if (options.sparse) {
      sample = unpadded({outputs[kSample - kGatheredInput]}, saved[kWeightGrad].size(0), options);
    }
    return returned_grads(computed, saved, sample.classes, options, kArguments);
  }
};

variable_list differentiable_loss(const at::Tensor& input, const at::Tensor& weight,
                                  const MaybeTensor& bias, const at::Tensor& target,
                                  const MaybeTensor& class_weight, const MaybeTensor& shard,
                                  const MaybeTensor& seed, std::string_view group,
                                  c10::SymInt rank_rows, c10::SymInt kept_bytes,
                                  c10::ArrayRef<double> reals, c10::IntArrayRef integers,
                                  const MaybeTensor& margins, const MaybeTensor& class_counts,
                                  const MaybeTensor& counted_steps) {
  static const InternalOp<decltype(loss_forward)> op("fc_softmax_forward");
  const Differentiable arguments{input, weight, bias, margins};
  const Options options = arguments.wanted(Options::unpack(reals, integers));
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return op.on(group).call(input, weight, bias, target, class_weight, shard, seed, group,
                             std::move(rank_rows), std::move(kept_bytes), options.reals(),
                             options.integers(), margins, class_counts, counted_steps);
  };
  if (!any_needs_autograd({input, weight, bias, margins, class_weight})) return run();
  arguments.mark_shards(shard, group, options);
  variable_list outputs;
  at::Tensor loss = FCSoftmaxLoss::apply(input, weight, bias, margins, target, class_weight, group,
                                         options, run, &outputs);
  outputs[kLoss] = std::move(loss);
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_mark_shards(Tensor weight, Tensor? bias, Tensor record, str group, int num_classes, "
      "bool static_rows) -> ()");
}

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  implement_autograd(library, "fc_softmax", TORCH_FN(differentiable_loss));
}

}  // namespace torch_ext::fc_softmax

#include "fc_softmax/cuda/targets.h"

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/target_kernels.h"

namespace torch_ext::fc_softmax {
namespace {

TargetPairs pairs_of(const SweepInputs& inputs) {
  return {matrix_of(inputs.input),   matrix_of(inputs.weight, inputs.sample),
          data_or_null(inputs.bias), inputs.features(),
          inputs.options.formula,    inputs.phase == Phase::Forward};
}

}  // namespace

void prepare_operand(SweepInputs& inputs, const TargetColumns& targets, const at::Tensor& stats) {
  inputs.operand = allocate({inputs.rows(), round_up(inputs.features(), kFeatureStep)},
                            stats.options().dtype(inputs.options.product_dtype));
  launch_cuda(stats.device(), PrepareRows{inputs.items(inputs.rows()), pairs_of(inputs), targets,
                                          inputs.columns.data_ptr<int64_t>(),
                                          matrix_of(inputs.operand), stats.data_ptr()});
}

SweepGrads allocate_sweep_grads(const SweepInputs& inputs, const LayerGrads& grads) {
  const at::TensorOptions accumulator = inputs.accumulator();
  SweepGrads swept{.weight = grads.weight, .bias = grads.bias};
  if (grads.input.defined()) swept.operand = allocate(inputs.operand.sym_sizes(), accumulator);
  // With several rows per class, the targets' terms cancel much of the sweep's, which must not
  // have been rounded by then. Such a weight is no larger than twice the input.
  const bool cancels = inputs.weight.size(0) <= 2 * inputs.rows();
  if (cancels && grads.weight.defined() && grads.weight.dtype() != accumulator.dtype()) {
    swept.weight = allocate(inputs.weight.sym_sizes(), accumulator);
    if (inputs.sample.defined()) swept.weight.zero_();
  }
  return swept;
}

void add_targets(const SweepInputs& inputs, const at::Tensor& row_grads, const SweepGrads& swept,
                 const LayerGrads& grads) {
  const int64_t rows = inputs.rows();
  const TargetPairs pairs = pairs_of(inputs);
  const at::Tensor terms = allocate({rows, 2}, inputs.accumulator());
  launch_cuda(terms.device(),
              FinishRows{inputs.items(rows), pairs, inputs.columns.const_data_ptr<int64_t>(),
                         row_grads.const_data_ptr(), matrix_of(swept.operand), grads.input_factor,
                         matrix_of(grads.input), terms.data_ptr()});
  if (!swept.weight.defined() && !swept.bias.defined()) return;
  const auto [columns, order] = inputs.columns.sort(/*stable=*/true, 0, false);
  const int64_t spans = std::max<int64_t>(ceil_div(inputs.features(), AddTargetGrads::kSpan), 1);
  launch_cuda(
      terms.device(),
      AddTargetGrads{inputs.items(rows * spans), pairs, rows, columns.const_data_ptr<int64_t>(),
                     order.const_data_ptr<int64_t>(), terms.const_data_ptr(),
                     matrix_of(swept.weight, inputs.sample), data_or_null(swept.bias)});
  if (!swept.weight.is_same(grads.weight)) grads.weight.copy_(swept.weight);
}

}  // namespace torch_ext::fc_softmax

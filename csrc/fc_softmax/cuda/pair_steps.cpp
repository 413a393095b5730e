#include "fc_softmax/cuda/pair_steps.h"

#include <ATen/ops/cat.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/list_kernels.h"
#include "fc_softmax/cuda/target_kernels.h"

namespace torch_ext::fc_softmax {
namespace {

Pairs pairs_of(const SweepInputs& inputs) {
  return {.input = matrix_of(inputs.input),
          .weight = matrix_of(inputs.weight, inputs.sample),
          .bias = data_or_null(inputs.bias),
          .row_margins = data_or_null(inputs.margins),
          .features = inputs.features(),
          .formula = inputs.options.formula,
          .needs_logit = inputs.phase == Phase::Forward};
}

Lists lists_of(const SweepInputs& inputs) {
  if (!inputs.listed.defined()) return {};
  return {inputs.listed.const_data_ptr<int64_t>(), inputs.listed.size(1)};
}

int64_t feature_spans(const SweepInputs& inputs) {
  return std::max<int64_t>(ceil_div(inputs.features(), kFeatureSpan), 1);
}

void launch_measure_listed(const SweepInputs& inputs, const PairTerms& terms) {
  launch_cuda(inputs.weight.device(),
              MeasureListed{inputs.items(inputs.listed.numel()), pairs_of(inputs), lists_of(inputs),
                            inputs.columns.const_data_ptr<int64_t>(),
                            data_or_null(inputs.listed_values), terms});
}

// The columns of all pairs, in the order of their terms.
at::Tensor columns_of_pairs(const SweepInputs& inputs) {
  if (!inputs.listed.defined()) return inputs.columns;
  const at::Tensor targets = inputs.columns.unsqueeze(1);
  return at::cat({targets, inputs.listed}, 1).masked_fill_(targets.eq(kIgnored), kIgnored).view(-1);
}

}  // namespace

void prepare_rows(const SweepInputs& inputs, const TargetColumns& targets,
                  const at::Tensor& stats) {
  launch_cuda(stats.device(), PrepareRows{inputs.items(inputs.rows()), pairs_of(inputs), targets,
                                          inputs.columns.data_ptr<int64_t>(),
                                          matrix_of(inputs.gemm_input), stats.data_ptr()});
}

void measure_listed(const SweepInputs& inputs) {
  if (inputs.listed.defined() && inputs.listed_values.defined()) launch_measure_listed(inputs, {});
}

void mask_listed(const SweepInputs& inputs, Slab slab, const at::Tensor& scores) {
  if (!inputs.listed.defined()) return;
  TORCH_INTERNAL_ASSERT(inputs.options.formula.label_smoothing == 0);  // its sums know no masks
  launch_cuda(scores.device(), MaskListed{inputs.items(inputs.listed.numel()), lists_of(inputs),
                                          slab, matrix_of(scores)});
}

at::Tensor add_pairs_to_rows(const SweepInputs& inputs, const at::Tensor& row_grads,
                             const SweepGrads& swept, const LayerGrads& grads) {
  const c10::Device device = inputs.weight.device();
  const int64_t rows = inputs.rows();
  const Pairs pairs = pairs_of(inputs);
  const Lists lists = lists_of(inputs);
  const auto* columns = inputs.columns.const_data_ptr<int64_t>();
  at::Tensor room = allocate({rows, 1 + lists.length, kPairTermFields}, inputs.accumulator());
  const PairTerms terms{room.data_ptr(), room.size(1)};
  if (lists.length > 0) launch_measure_listed(inputs, terms);
  if (lists.length > 0 && swept.gemm_input.defined()) {
    launch_cuda(device, AddListedToRows{inputs.items(rows * feature_spans(inputs)), pairs, lists,
                                        rows, columns, terms, matrix_of(swept.gemm_input)});
  }
  launch_cuda(device, FinishRows{inputs.items(rows), pairs, columns, row_grads.const_data_ptr(),
                                 matrix_of(swept.gemm_input), grads.input_factor,
                                 matrix_of(grads.input), data_or_null(grads.margins), terms});
  return room;
}

void add_pairs_to_classes(const SweepInputs& inputs, const at::Tensor& terms,
                          const SweepGrads& swept) {
  if (!swept.weight.defined() && !swept.bias.defined()) return;
  const auto [columns, order] = columns_of_pairs(inputs).sort(/*stable=*/true, 0, false);
  const at::Tensor rows = terms.size(1) == 1 ? order : order.div(terms.size(1), "floor");
  const int64_t count = columns.size(0);
  const int64_t spans = swept.weight.defined() ? feature_spans(inputs) : 1;
  launch_cuda(columns.device(),
              AddPairsToClasses{inputs.items(count * spans), pairs_of(inputs), count,
                                columns.const_data_ptr<int64_t>(), order.const_data_ptr<int64_t>(),
                                rows.const_data_ptr<int64_t>(), terms.const_data_ptr(),
                                matrix_of(swept.weight), data_or_null(swept.bias)});
}

}  // namespace torch_ext::fc_softmax

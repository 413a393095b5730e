#include "fc_softmax/shard.h"

#include "core/allocate.h"
#include "core/launch.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr int64_t kGapSum = offsetof(RowStats<float>, gap_sum) / sizeof(float);
constexpr int64_t kWeightSum = offsetof(RowStats<float>, weight_sum) / sizeof(float);

// Fills the entry that follows the rows' statistics; see StatsByRank.
void count_classes(const SweepInputs& inputs, const at::Tensor& stats) {
  const at::Tensor entry = stats[-1].fill_(inputs.classes());
  if (inputs.class_weight.defined()) entry[kWeightSum] = inputs.class_weight.sum();
}

// The sweeps correct only the exponentials, but label smoothing also sums the logits.
void correct_gaps(const SweepInputs& inputs, const at::Tensor& stats) {
  const at::Tensor shifts = inputs.correction.log();
  if (inputs.class_weight.defined()) shifts.mul_(inputs.class_weight);
  const at::Tensor of_targets =
      shifts.index_select(0, inputs.columns.clamp_min(0)).mul_(inputs.columns.ge(0));
  stats.select(1, kGapSum)
      .slice(0, 0, -1)
      .add_(of_targets.sub_(shifts.sum()), kWeightScale<double>);
}

}  // namespace

const Sweep& Sweep::on(c10::Device device) {
  return runs_cuda_kernels(device) ? cuda_sweep() : cpu_sweep();
}

void Pass::forward() const {
  if (has_work()) sweep.forward(inputs, stats);
  if (inputs.options.formula.label_smoothing == 0) return;
  count_classes(inputs, stats);
  if (has_work() && inputs.correction.defined()) correct_gaps(inputs, stats);
}

void Pass::backward(const at::Tensor& row_grads, const LayerGrads& grads) {
  inputs.phase = Phase::Backward;
  if (has_work()) return sweep.backward(inputs, row_grads, grads);
  if (grads.input.defined()) grads.input.zero_();
  for (const at::Tensor& grad : {grads.weight, grads.bias}) {
    if (grad.defined() && !grads.accumulates) grad.zero_();
  }
}

Shard::Shard(int64_t first_class, const Options& options, const Layer& layer, const Sample& sample)
    : first_class_(first_class),
      layer_(layer),
      inputs_{.options = options,
              .weight = layer.weight,
              .sample = sample.classes,
              .correction = sample.correction} {
  const auto by_column = [&](const at::Tensor& values) {
    const bool sampled = sample.classes.defined();
    return dense_as(sampled ? values.index_select(0, sample.classes) : values,
                    options.accumulator_dtype());
  };
  if (layer.bias) {
    inputs_.bias = by_column(*layer.bias);
    if (options.formula.dot_scale != 1) inputs_.bias = inputs_.bias.mul(options.formula.dot_scale);
  }
  if (layer.class_weight && options.formula.label_smoothing != 0) {
    inputs_.class_weight =
        by_column(layer.class_weight->narrow(0, first_class, layer.weight.size(0)));
  }
}

Pass Shard::start(Phase phase, const Batch& batch, const at::Tensor& kept) const {
  const int64_t rows = batch.input.size(0);
  const int64_t entries = options().formula.label_smoothing != 0 ? rows + 1 : rows;
  Pass pass{sweep(), inputs_, allocate({entries, kRowStatsFields}, accumulator())};
  SweepInputs& inputs = pass.inputs;
  inputs.phase = phase;
  inputs.input = batch.input;
  inputs.margins = batch.margins;
  inputs.kept = kept;
  inputs.columns = allocate({rows}, accumulator().dtype(at::kLong));
  // Rows without targets carry the id 0. A range that starts past the last class makes that id
  // kElsewhere on every rank, and no logit is masked.
  const int64_t first_class = batch.has_targets ? first_class_ : options().total_classes;
  const auto ids = [](const at::Tensor& tensor) {
    return static_cast<const int64_t*>(data_or_null(tensor));
  };
  pass.sweep.prepare(inputs,
                     {ids(batch.targets), options().ignore_index, options().total_classes,
                      first_class, columns(), ids(inputs.sample)},
                     pass.stats);
  return pass;
}

Shard Shard::narrow(int64_t first, int64_t count) const {
  Shard part = *this;
  SweepInputs& inputs = part.inputs_;
  if (!inputs.sample.defined()) part.first_class_ += first;
  for (at::Tensor* by_column : {inputs.sample.defined() ? &inputs.sample : &inputs.weight,
                                &inputs.bias, &inputs.class_weight, &inputs.correction}) {
    if (by_column->defined()) *by_column = by_column->narrow(0, first, count);
  }
  return part;
}

void Shard::for_each_target_sweep(const Batch& batch, Phase phase,
                                  c10::function_ref<void(int64_t, Pass&)> body) const {
  // Their work grows with the square of the step. This keeps it a small part of a whole sweep's.
  const int64_t step = std::max<int64_t>(64, columns() / 256);
  const int64_t rows = batch.input.size(0);
  for (int64_t first = 0; first < rows; first += step) {
    const Batch part = batch.narrow(first, std::min(step, rows - first));
    const at::Tensor ids = part.targets.sub(first_class_).clamp_(0, layer_.weight.size(0) - 1);
    Pass pass =
        Shard(first_class_, options(), layer_, {std::get<0>(ids.sort())}).start(phase, part);
    body(first, pass);
  }
}

at::Tensor allocate_kept(c10::SymInt bytes, const at::Tensor& weight, const Options& options) {
  if (options.default_workspace) {
    bytes = Sweep::on(weight.device()).affordable(bytes.expect_int(), weight);
  }
  return allocate({std::move(bytes)}, weight.options().dtype(at::kByte));
}

}  // namespace torch_ext::fc_softmax

// The schedule of forward and backward, for every device and any number of ranks.
#include "fc_softmax/loss.h"

#include <torch/library.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/internal_op.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr const char* kOp = "fc_softmax_loss";

// After the gather, so that all ranks raise. On a GPU, PrepareRows asserts.
void check_class_ids(const at::Tensor& targets, const Options& options) {
  if (!targets.is_cpu()) return;
  const TargetColumns ids{targets.const_data_ptr<int64_t>(), options.ignore_index,
                          options.total_classes};
  for (int64_t row = 0, rows = targets.numel(); row < rows; ++row) {
    TORCH_CHECK_INDEX(ids.is_valid(row), kOp, ": expected target to hold class ids in [0, ",
                      options.total_classes, ") or ignore_index (", options.ignore_index,
                      "), but got ", ids.targets[row]);
  }
}

// Fills the entry that follows the rows' statistics; see StatsByRank.
void count_classes(const Shard& shard) {
  const at::Tensor entry = shard.stats[-1].fill_(shard.inputs.classes());
  if (shard.inputs.class_weight.defined()) {
    entry[offsetof(RowStats<float>, weight_sum) / sizeof(float)] = shard.inputs.class_weight.sum();
  }
}

std::vector<at::Tensor> loss_forward_meta(const at::Tensor& input, const at::Tensor& weight,
                                          const MaybeTensor& /*bias*/, const at::Tensor& target,
                                          const MaybeTensor& /*class_weight*/,
                                          const MaybeTensor& /*shard*/,
                                          const MaybeTensor& /*noise*/, std::string_view group_name,
                                          c10::SymInt rank_rows, c10::SymInt kept_bytes,
                                          c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const auto accumulator = weight.options().dtype(options.accumulator_dtype());
  const bool gathers = gathers_rows(group, options);
  const c10::SymInt gathered = gathers ? rank_rows * group.size() : 0;
  const c10::SymInt rows = gathers ? gathered : input.sym_size(0);
  const int64_t classes = classes_of(group.rank(), group.size(), options.total_classes).size();
  const bool per_row = options.reduction == LossReduction::None;
  return {allocate(per_row ? target.sym_sizes() : c10::SymIntArrayRef(), accumulator),
          allocate(target.sym_sizes(), accumulator.dtype(at::kBool)),
          allocate({gathered, weight.sym_size(1)}, weight.options()),
          allocate({gathered}, target.options()),
          allocate({rows, kRowGradFields}, accumulator),
          allocate({}, accumulator),
          allocate({sample_capacity(rows, classes, options)}, target.options()),
          allocate({std::move(kept_bytes)}, accumulator.dtype(at::kByte))};
}

// Each row's RowGrad for this rank's shard. The objective is the mean over ranks of what each
// calls backward on, which under replicated_input is the same on all.
at::Tensor scale_row_grads(const Group& group, const Shard& shard, const at::Tensor& grad,
                           const at::Tensor& unit_grads, const at::Tensor& mean_divisor) {
  const Options& options = shard.inputs.options;
  const int64_t rows = shard.inputs.rows();
  const bool per_row = options.reduction == LossReduction::None;
  at::Tensor incoming = dense_as(grad, options.accumulator_dtype());
  if (gathers_rows(group, options)) {
    incoming = per_row ? group.all_gather(pad_rows(incoming, rows / group.size(), 0))
                       : group.all_reduce(incoming.view({1}), Reduction::Sum);
    incoming.div_(group.size());
  }
  at::Tensor row_grads = allocate({rows, kRowGradFields}, shard.accumulator);
  const bool mean = options.reduction == LossReduction::Mean;
  launch(grad.device(),
         ScaleRowGrads{shard.inputs.items(rows), unit_grads.const_data_ptr(),
                       shard.inputs.columns.const_data_ptr<int64_t>(), incoming.const_data_ptr(),
                       per_row ? 1 : 0, mean ? mean_divisor.const_data_ptr() : nullptr,
                       row_grads.data_ptr()});
  return row_grads;
}

// This shard's part of the gradients. The input's is `input_factor` times the objective's.
LayerGrads shard_gradients(const Shard& shard, const at::Tensor& row_grads, ScalarType input_dtype,
                           int64_t input_factor) {
  const SweepInputs& inputs = shard.inputs;
  const Options& options = inputs.options;
  LayerGrads grads{.input_factor = static_cast<double>(input_factor)};
  if (options.input_grad) {
    grads.input = allocate(inputs.input.sym_sizes(), shard.accumulator.dtype(input_dtype));
  }
  if (options.bias_grad) grads.bias = allocate({inputs.classes()}, shard.accumulator);
  if (options.weight_grad) {
    grads.weight = allocate(inputs.weight.sym_sizes(), inputs.weight.options());
    if (inputs.sample.defined()) grads.weight.zero_();
  }
  if (shard.has_work()) {
    shard.sweep.backward(inputs, row_grads, grads);
  } else {
    for (const at::Tensor& grad : {grads.input, grads.weight, grads.bias}) {
      if (grad.defined()) grad.zero_();
    }
  }
  return grads;
}

std::vector<at::Tensor> loss_backward_meta(const at::Tensor& /*grad*/, const at::Tensor& input,
                                           const at::Tensor& weight, const MaybeTensor& bias,
                                           const at::Tensor& /*target*/,
                                           const MaybeTensor& /*class_weight*/,
                                           at::TensorList /*saved*/,
                                           std::string_view /*group_name*/,
                                           c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const Options options = Options::unpack(reals, integers);
  const auto like = [&](bool wanted, const at::Tensor& tensor) {
    return wanted ? allocate(tensor.sym_sizes(), tensor.options()) : allocate({0}, input.options());
  };
  return {like(options.input_grad, input), like(options.weight_grad, weight),
          like(options.bias_grad, bias.value_or(at::Tensor()))};
}

}  // namespace

std::vector<at::Tensor> loss_forward(const at::Tensor& input, const at::Tensor& weight,
                                     const MaybeTensor& bias, const at::Tensor& target,
                                     const MaybeTensor& class_weight,
                                     const MaybeTensor& shard_record, const MaybeTensor& noise,
                                     std::string_view group_name, c10::SymInt rank_rows,
                                     c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                     c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const bool gathers = gathers_rows(group, options);
  const Declaration declaration{kOp, options, weight, shard_record.value_or(at::Tensor()),
                                rank_rows.expect_int()};
  const Batch batch = share_rows(group, declaration, {input, target.contiguous()});
  check_class_ids(batch.targets, options);

  const ClassRange classes = classes_of(group.rank(), group.size(), options.total_classes);
  const at::Tensor sample = noise ? draw_sample(*noise, batch.targets, classes, options)
                                  : allocate({0}, target.options());
  const at::Tensor kept = allocate({std::move(kept_bytes)}, weight.options().dtype(at::kByte));
  const Shard shard(Phase::Forward, group, options, batch, weight, bias, class_weight, sample,
                    kept);
  if (shard.has_work()) shard.sweep.forward(shard.inputs, shard.stats);
  if (options.formula.label_smoothing != 0) count_classes(shard);

  const int64_t rows = shard.inputs.rows();
  const RankStats stats(group, shard);
  const at::Tensor class_weights =
      class_weight ? dense_as(*class_weight, options.accumulator_dtype()) : at::Tensor();
  const at::Tensor losses = allocate({rows}, shard.accumulator);
  const at::Tensor row_weights = allocate({rows}, shard.accumulator);
  const at::Tensor correct = allocate({rows}, shard.accumulator.dtype(at::kBool));
  const at::Tensor unit_grads = allocate({rows, kRowGradFields}, shard.accumulator);
  launch(weight.device(),
         CombineRanks{shard.inputs.items(rows), stats.view, batch.targets.const_data_ptr<int64_t>(),
                      shard.inputs.columns.const_data_ptr<int64_t>(), data_or_null(class_weights),
                      options.formula, losses.data_ptr(), row_weights.data_ptr(),
                      correct.data_ptr<bool>(), unit_grads.data_ptr()});

  const auto own_rows = [&](const at::Tensor& values) {
    return gathers ? values.narrow(0, group.rank() * declaration.rows, input.size(0)).clone()
                   : values;
  };
  const at::Tensor mean_divisor = row_weights.sum();
  at::Tensor loss = options.reduction == LossReduction::None ? own_rows(losses) : losses.sum();
  if (options.reduction == LossReduction::Mean) loss.div_(mean_divisor);
  return {loss,
          own_rows(correct),
          gathers ? batch.input : allocate({0, weight.size(1)}, weight.options()),
          gathers ? batch.targets : allocate({0}, target.options()),
          unit_grads,
          mean_divisor,
          sample,
          kept};
}

std::vector<at::Tensor> loss_backward(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& weight, const MaybeTensor& bias,
                                      const at::Tensor& target, const MaybeTensor& class_weight,
                                      at::TensorList saved, std::string_view group_name,
                                      c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const bool gathers = gathers_rows(group, options);
  const auto output = [&](ForwardOutput place) { return saved.at(place - kGatheredInput); };
  const Batch batch = gathers ? Batch{output(kGatheredInput), output(kGatheredTargets)}
                              : Batch{input, target.contiguous()};
  const Shard shard(Phase::Backward, group, options, batch, weight, bias, class_weight,
                    output(kSample), output(kKept));
  const at::Tensor& sample = shard.inputs.sample;

  const at::Tensor row_grads =
      scale_row_grads(group, shard, grad, output(kUnitGrads), output(kMeanDivisor));
  // DDP will divide the input's gradient by the number of ranks.
  const LayerGrads grads = shard_gradients(
      shard, row_grads, group.size() > 1 ? options.accumulator_dtype() : input.scalar_type(),
      gathers ? group.size() : 1);
  at::Tensor grad_input = grads.input;
  if (options.input_grad && group.size() > 1) {
    grad_input = gathers
                     ? group.reduce_scatter(grad_input, Reduction::Sum).slice(0, 0, input.size(0))
                     : group.all_reduce(grad_input, Reduction::Sum);
    grad_input = grad_input.to(input.scalar_type());
  }
  const at::Tensor& grad_weight = grads.weight;
  at::Tensor grad_bias;
  if (bias && options.bias_grad) {
    grad_bias = dense_as(grads.bias, bias->scalar_type());
    if (sample.defined())
      grad_bias = bias->new_zeros(bias->sizes()).index_copy_(0, sample, grad_bias);
  }
  if (group.size() > 1) {
    const bool sampled = sample.defined() && options.weight_grad;
    share_overflow(group, {sampled ? grad_weight.index_select(0, sample) : grad_weight, grad_bias},
                   {grad_input, grad_weight, grad_bias}, shard.accumulator);
  }
  const auto or_empty = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor : allocate({0}, input.options());
  };
  return {or_empty(grad_input), or_empty(grad_weight), or_empty(grad_bias)};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(
      library, "fc_softmax_forward",
      "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
      "Tensor? shard, Tensor? noise, str group, SymInt rank_rows, SymInt kept_bytes, "
      "float[] reals, int[] integers) -> Tensor[]",
      TORCH_FN(loss_forward), TORCH_FN(loss_forward_meta));
  define_internal_op(
      library, "fc_softmax_backward",
      "(Tensor grad, Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "Tensor? class_weight, Tensor[] saved, str group, float[] reals, int[] integers) "
      "-> Tensor[]",
      TORCH_FN(loss_backward), TORCH_FN(loss_backward_meta));
}

}  // namespace torch_ext::fc_softmax

// The schedules of forward and backward (planner.h), for every device and any number of ranks.
#include "fc_softmax/loss/schedule.h"

#include <torch/library.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/checks.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/loss/frozen.h"
#include "fc_softmax/loss/kernels.h"
#include "fc_softmax/loss/planner.h"
#include "fc_softmax/sampling/sample.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr const char* kLossOp = "fc_softmax_loss";

TargetColumns ids_of(const Batch& batch, const Options& options) {
  return {batch.targets.const_data_ptr<int64_t>(), options.ignore_index, options.total_classes};
}

// bfloat16 has the range for a gradient that a GradScaler has yet to scale, but float16 has not.
ScalarType finished_input_dtype(const at::Tensor& input) {
  return input.scalar_type() == at::kHalf ? at::kFloat : input.scalar_type();
}

// Each row's RowGrad. An undefined `incoming` is 1.
at::Tensor scale_row_grads(const Batch& batch, const Options& options, const at::Tensor& unit_grads,
                           const at::Tensor& incoming, const at::Tensor& mean_divisor) {
  const int64_t rows = unit_grads.size(0);
  at::Tensor row_grads = allocate({rows, kRowGradFields}, unit_grads.options());
  const bool mean = options.reduction == LossReduction::Mean;
  launch(row_grads.device(),
         ScaleRowGrads{options.items(rows), unit_grads.const_data_ptr(), ids_of(batch, options),
                       data_or_null(incoming), options.reduction == LossReduction::None ? 1 : 0,
                       mean ? mean_divisor.const_data_ptr() : nullptr, row_grads.data_ptr()});
  return row_grads;
}

// Where the blocks of rows begin, and the end of the last. They are evened out. The CPU's sweep
// skips ignored rows, so there those do not count.
std::vector<int64_t> cut_blocks(const Batch& batch, const Options& options) {
  const int64_t rows = batch.input.size(0);
  const TargetColumns ids = ids_of(batch, options);
  const bool skips = !runs_cuda_kernels(batch.targets.device());
  const int64_t counted =
      skips ? rows - std::count(ids.targets, ids.targets + rows, ids.ignore_index) : rows;
  const int64_t blocks = std::max<int64_t>(ceil_div(counted, options.block_rows), 1);
  const int64_t size = round_up(ceil_div(counted, blocks), kBlockRowStep);
  std::vector<int64_t> bounds{0};
  for (int64_t row = 0, filled = 0; row < rows; ++row) {
    if (skips && ids.is_ignored(row)) continue;
    if (filled++ == size) {
      bounds.push_back(row);
      filled = 1;
    }
  }
  bounds.push_back(rows);
  return bounds;
}

// Forward, for all ranks' rows and this rank's classes.
class Forward {
 public:
  Forward(const Group& group, const Shard& shard, const Batch& batch)
      : group_(group), shard_(shard), batch_(batch), options_(shard.options()) {
    const int64_t rows = batch.input.size(0);
    const at::TensorOptions wide = shard.accumulator();
    const MaybeTensor& class_weight = shard.layer().class_weight;
    const at::Tensor by_class =
        class_weight ? dense_as(*class_weight, options_.accumulator_dtype()) : at::Tensor();
    row_weights_ = allocate({rows}, wide);
    launch(wide.device(), WeighRows{options_.items(rows), ids_of(batch, options_),
                                    data_or_null(by_class), row_weights_.data_ptr()});
    mean_divisor = row_weights_.sum();
    losses = allocate({rows}, wide);
    correct = allocate({rows}, wide.dtype(at::kBool));
    unit_grads = allocate({rows, kRowGradFields}, wide);
  }

  void keep(const at::Tensor& kept) const {
    const Pass pass = shard_.start(Phase::Forward, batch_, kept);
    pass.forward();
    combine_ranks(0, batch_, pass.stats);
  }

  // `grads` may have more columns than the shard.
  void finish_in_blocks(const LayerGrads& grads) const {
    const at::Tensor& weight = shard_.layer().weight;
    const bool sums_classes = options_.sums_classes && shard_.columns() > 0;
    const int64_t longest = std::min(options_.block_rows, batch_.input.size(0));
    int64_t range = shard_.columns();
    if (sums_classes) range = std::min(range, classes_per_range(group_, longest, weight, options_));
    const at::Tensor kept = allocate_kept(
        shard_.sweep().kept_bytes(longest, range, weight, options_), weight, options_);
    const std::vector<int64_t> bounds = cut_blocks(batch_, options_);
    for (size_t block = 0; block + 1 < bounds.size(); ++block) {
      const int64_t first = bounds[block];
      const int64_t count = bounds[block + 1] - first;
      const Batch part = batch_.narrow(first, count);
      const bool is_last = block + 2 == bounds.size();
      const LayerGrads of_block{narrow_if_defined(grads.input, first, count),
                                narrow_if_defined(grads.weight, 0, shard_.columns()),
                                narrow_if_defined(grads.bias, 0, shard_.columns()),
                                narrow_if_defined(grads.margins, first, count),
                                grads.input_factor,
                                /*accumulates=*/block > 0,
                                is_last,
                                is_last ? grads.on_input_ready : nullptr};
      const auto row_grads = [&](const at::Tensor& stats) {
        return scale_row_grads(part, options_, combine_ranks(first, part, stats), {}, mean_divisor);
      };
      if (sums_classes) {
        const ClassSums sums(shard_, part, range, kept);
        sums.backward(row_grads(sums.stats()), of_block);
      } else {
        Pass pass = shard_.start(Phase::Forward, part, kept);
        pass.inputs.follows_block = block > 0;
        pass.forward();
        pass.backward(row_grads(pass.stats), of_block);
      }
    }
  }

  at::Tensor mean_divisor;
  at::Tensor losses;
  at::Tensor correct;
  at::Tensor unit_grads;  // RowGrads for an incoming gradient of 1, and a sum

 private:
  // Fills in the results of the rows from `first` on, and returns their unit_grads.
  at::Tensor combine_ranks(int64_t first, const Batch& part, const at::Tensor& own) const {
    const int64_t count = part.input.size(0);
    const auto of_part = [&](const at::Tensor& all) {
      return narrow_if_defined(all, first, count);
    };
    const RankStats stats(group_, own);
    at::Tensor grads = of_part(unit_grads);
    launch(own.device(), CombineRanks{options_.items(count), stats.view, ids_of(part, options_),
                                      of_part(row_weights_).const_data_ptr(), options_.formula,
                                      of_part(losses).data_ptr(), of_part(correct).data_ptr<bool>(),
                                      grads.data_ptr()});
    return grads;
  }

  const Group& group_;
  const Shard& shard_;
  const Batch& batch_;
  const Options& options_;
  at::Tensor row_weights_;
};

std::vector<at::Tensor> loss_forward_meta(const at::Tensor& input, const at::Tensor& weight,
                                          const MaybeTensor& /*bias*/, const at::Tensor& target,
                                          const MaybeTensor& /*class_weight*/,
                                          const MaybeTensor& /*shard*/, const MaybeTensor& /*seed*/,
                                          std::string_view group_name, c10::SymInt rank_rows,
                                          c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                          c10::IntArrayRef integers, const MaybeTensor& /*margins*/,
                                          const MaybeTensor& /*class_counts*/,
                                          const MaybeTensor& /*counted_steps*/) {
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const auto wide = weight.options().dtype(options.accumulator_dtype());
  const bool gathers = gathers_rows(group, options);
  const c10::SymInt gathered = gathers ? rank_rows * group.size() : 0;
  const c10::SymInt rows = gathers ? gathered : input.sym_size(0);
  const int64_t classes = classes_of(group.rank(), group.size(), options.total_classes).size();
  const c10::SymInt capacity = sample_capacity(rows, classes, options);
  const c10::SymInt columns = options.sample_rate < 1 ? capacity : classes;
  const bool per_row = options.reduction == LossReduction::None;
  const auto allocate_if = [&](bool wanted, c10::SymIntArrayRef sizes, at::TensorOptions type) {
    return wanted ? allocate(sizes, type) : or_empty({}, input);
  };
  const auto finished = [&](bool wanted, c10::SymIntArrayRef sizes, at::TensorOptions type) {
    return allocate_if(wanted && options.block_rows > 0, sizes, type);
  };
  return {allocate(per_row ? target.sym_sizes() : c10::SymIntArrayRef(), wide),
          allocate(target.sym_sizes(), wide.dtype(at::kBool)),
          allocate({gathered, weight.sym_size(1)}, weight.options()),
          allocate({gathered}, target.options()),
          allocate({rows, kRowGradFields}, wide),
          allocate({}, wide),
          allocate({capacity}, target.options()),
          allocate({std::move(kept_bytes)}, wide.dtype(at::kByte)),
          allocate({options.corrects_sample ? capacity : 0}, wide),
          allocate_if(options.has_margins, {rows, kMarginsFields}, wide),
          finished(options.input_grad, input.sym_sizes(), wide.dtype(finished_input_dtype(input))),
          finished(options.weight_grad, {columns, weight.sym_size(1)}, wide),
          finished(options.bias_grad, {columns}, wide),
          finished(options.margins_grad, {input.sym_size(0) + 1, kMarginsFields}, wide)};
}

// What backward is left with where forward has finished the gradients. Ignored rows' zeros must not
// meet the incoming gradient, which is infinite if the caller has divided by a count of zero.
std::vector<at::Tensor> scale_finished(const Group& group, const Options& options,
                                       const at::Tensor& grad, const at::Tensor& input,
                                       const at::Tensor& all_rows, const at::Tensor& unit_grads,
                                       const at::Tensor& is_ignored, const Layer& layer,
                                       const at::Tensor& sample, at::TensorList finished) {
  std::vector<at::Tensor> results(kGradPlaces + 1);
  at::Tensor& factor = results.back();
  const at::Tensor& weight_grad = finished[kWeightGrad];
  if (options.reduction == LossReduction::None) {  // only the input's gradient, of this rank's rows
    factor = dense_as(grad, options.accumulator_dtype()).masked_fill(is_ignored, 0).unsqueeze(1);
  } else {
    factor = gather_incoming(group, options, grad, 0).masked_fill(is_ignored.all(), 0);
    if (layer.bias && options.bias_grad) {
      results[kBiasGrad] =
          to_parameter(finished[kBiasGrad].mul(factor), *layer.bias, sample, options);
    }
    if (group.size() > 1) {
      const OverflowSearch search(options, {factor, all_rows, unit_grads.slice(1, 1)});
      share_overflow(group,
                     search.in(weight_grad, layer.weight.scalar_type(), factor)
                         .add_(search.in(results[kBiasGrad])),
                     {factor, results[kBiasGrad]});
    }
    if (options.weight_grad && !is_scaled_in_place(kWeightGrad, options)) {
      results[kWeightGrad] = to_parameter(weight_grad.mul(factor), layer.weight, sample, options);
    }
    if (options.margins_grad) results[kMarginsGrad] = finished[kMarginsGrad].mul(factor);
  }
  for (at::Tensor& result : results) result = or_empty(result, input);
  return results;
}

std::vector<at::Tensor> loss_backward_meta(const at::Tensor& grad, const at::Tensor& input,
                                           const at::Tensor& weight, const MaybeTensor& bias,
                                           const at::Tensor& /*target*/,
                                           const MaybeTensor& /*class_weight*/,
                                           at::TensorList /*saved*/,
                                           std::string_view /*group_name*/,
                                           c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const Options options = Options::unpack(reals, integers);
  std::vector<at::Tensor> results = allocate_like_grads(input, {weight, bias}, options);
  if (options.block_rows == 0) return results;
  for (const GradPlace place : {kInputGrad, kWeightGrad}) {
    if (is_scaled_in_place(place, options)) results[place] = or_empty({}, input);
  }
  const auto wide = weight.options().dtype(options.accumulator_dtype());
  results.push_back(grad.dim() > 0 ? allocate({grad.sym_size(0), 1}, wide) : allocate({}, wide));
  return results;
}

}  // namespace

std::vector<at::Tensor> loss_forward(
    const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
    const at::Tensor& target, const MaybeTensor& class_weight, const MaybeTensor& shard_record,
    const MaybeTensor& seed, std::string_view group_name, c10::SymInt rank_rows,
    c10::SymInt kept_bytes, c10::ArrayRef<double> reals, c10::IntArrayRef integers,
    const MaybeTensor& margins, const MaybeTensor& class_counts, const MaybeTensor& counted_steps) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const bool gathers = gathers_rows(group, options);
  const Declaration declaration{kLossOp, options, weight, shard_record.value_or(at::Tensor()),
                                rank_rows.expect_int()};
  const Batch batch =
      share_rows(group, declaration, {input, target.contiguous(), margins_by_row(margins)});
  check_rows(kLossOp, batch, options);

  const auto wide = weight.options().dtype(options.accumulator_dtype());
  const Sample sample =
      seed ? draw_sample(*seed, batch.targets, group, options, {class_counts, counted_steps})
           : Sample{allocate({0}, target.options()), allocate({0}, wide)};
  const Shard shard(group, options, {weight, bias, class_weight},
                    unpadded(sample, weight.size(0), options));
  const Forward forward(group, shard, batch);
  const at::Tensor kept = allocate_kept(std::move(kept_bytes), weight, options);
  LayerGrads finished;
  if (options.block_rows == 0) {
    forward.keep(kept);
  } else {
    const int64_t columns = seed ? sample.classes.size(0) : weight.size(0);
    finished = allocate_grads(group, shard, batch.input.size(0), columns,
                              finished_input_dtype(input), options.accumulator_dtype());
    for (const at::Tensor& grad : {finished.weight, finished.bias}) {
      if (grad.defined()) grad.slice(0, shard.columns()).zero_();
    }
    // Each rank's rows get their own incoming gradient, which stands for the mean over ranks.
    if (options.reduction == LossReduction::None) finished.input_factor = 1;
    fill_and_reduce(group, options, input.size(0), finished_input_dtype(input), finished,
                    [&] { forward.finish_in_blocks(finished); });
  }

  const auto own = [&](const auto& all) { return own_rows(group, options, all, input.size(0)); };
  at::Tensor loss =
      options.reduction == LossReduction::None ? own(forward.losses) : forward.losses.sum();
  if (options.reduction == LossReduction::Mean) loss.div_(forward.mean_divisor);
  return {loss,
          own(forward.correct),
          gathers ? batch.input : allocate({0, weight.size(1)}, weight.options()),
          gathers ? batch.targets : allocate({0}, target.options()),
          forward.unit_grads,
          forward.mean_divisor,
          sample.classes,
          kept,
          sample.correction,
          or_empty(batch.margins, input),
          or_empty(finished.input, input),
          or_empty(finished.weight, input),
          or_empty(finished.bias, input),
          or_empty(finished.margins, input)};
}

std::vector<at::Tensor> loss_backward(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& weight, const MaybeTensor& bias,
                                      const at::Tensor& target, const MaybeTensor& class_weight,
                                      at::TensorList saved, std::string_view group_name,
                                      c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  // A stored program passes only the places that its options use.
  const auto output = [&](ForwardOutput place, bool is_used = true) {
    return is_used ? saved.at(place - kGatheredInput) : at::Tensor();
  };
  const Layer layer{weight, bias, class_weight};
  const Sample sample = unpadded({output(kSample), output(kCorrection, options.corrects_sample)},
                                 weight.size(0), options);
  const bool gathers = gathers_rows(group, options);
  if (options.block_rows > 0) {
    const bool covers_ranks = gathers && options.reduction != LossReduction::None;
    const at::Tensor targets = covers_ranks ? output(kGatheredTargets) : target;
    return scale_finished(group, options, grad, input, gathers ? output(kGatheredInput) : input,
                          output(kUnitGrads), targets.eq(options.ignore_index), layer,
                          sample.classes, saved.slice(kFinished - kGatheredInput));
  }
  const Batch batch{gathers ? output(kGatheredInput) : input,
                    gathers ? output(kGatheredTargets) : target.contiguous(),
                    output(kGatheredMargins, options.has_margins)};
  const Shard shard(group, options, layer, sample);
  Pass pass = shard.start(Phase::Backward, batch, output(kKept));
  const at::Tensor incoming = gather_incoming(group, options, grad, batch.input.size(0));
  return sweep_back(
      group, shard, pass,
      scale_row_grads(batch, options, output(kUnitGrads), incoming, output(kMeanDivisor)), input);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(
      library, "fc_softmax_forward",
      "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
      "Tensor? shard, Tensor? noise, str group, SymInt rank_rows, SymInt kept_bytes, "
      "float[] reals, int[] integers, Tensor? margins=None, Tensor? class_counts=None, "
      "Tensor? counted_steps=None) -> Tensor[]",
      TORCH_FN(loss_forward), TORCH_FN(loss_forward_meta));
  define_internal_op(
      library, "fc_softmax_backward",
      "(Tensor grad, Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "Tensor? class_weight, Tensor[] saved, str group, float[] reals, int[] integers) "
      "-> Tensor[]",
      TORCH_FN(loss_backward), TORCH_FN(loss_backward_meta));
}

}  // namespace torch_ext::fc_softmax

#include "fc_softmax/shard.h"

#include <ATen/ops/constant_pad_nd.h>

#include "core/allocate.h"
#include "core/launch.h"

namespace torch_ext::fc_softmax {
namespace {

int64_t sample_share(int64_t classes, const Options& options) {
  const int64_t share = std::llround(options.sample_rate * static_cast<double>(classes));
  return std::min(classes, std::max<int64_t>(share, 1));
}

// Whether the batch could hold more of the shard's classes than the sample's share. Finding out
// means waiting for the device; where that is ruled out, the sample simply has the larger size.
bool sample_size_varies(const at::Tensor& sample, int64_t classes, const Options& options) {
  return sample.size(0) > sample_share(classes, options) &&
         (sample.is_cpu() || !options.static_rows);
}

}  // namespace

const Sweep& Sweep::on(c10::Device device) {
  return runs_cuda_kernels(device) ? slab_sweep() : tile_sweep();
}

c10::SymInt sample_capacity(const c10::SymInt& rows, int64_t classes, const Options& options) {
  if (options.sample_rate == 1) return 0;
  return rows.min(classes).max(sample_share(classes, options));
}

at::Tensor draw_sample(const at::Tensor& noise, const at::Tensor& targets, ClassRange classes,
                       const Options& options) {
  const int64_t count = classes.size();
  const int64_t capacity = sample_capacity(targets.size(0), count, options).expect_int();
  const at::Tensor elsewhere = targets.lt(classes.begin)
                                   .logical_or_(targets.ge(classes.end))
                                   .logical_or_(targets.eq(options.ignore_index));
  // Noise is below 1, so the batch's classes come first. The extra place takes all other targets.
  constexpr double kInBatch = 2;
  const at::Tensor scores =
      at::constant_pad_nd(noise, {0, 1})
          .index_fill_(0, targets.sub(classes.begin).masked_fill_(elsewhere, count), kInBatch)
          .narrow(0, 0, count);
  const int64_t share = sample_share(count, options);
  auto [top_scores, sample] = scores.topk(capacity, 0, true, /*sorted=*/capacity > share);
  if (sample_size_varies(sample, count, options)) {
    sample.slice(0, share).masked_fill_(top_scores.slice(0, share).lt(kInBatch), count);
  }
  return std::get<0>(sample.sort());
}

Shard::Shard(Phase phase, const Group& group, const Options& options, const Batch& batch,
             const at::Tensor& weight, const MaybeTensor& bias, const MaybeTensor& class_weight,
             const at::Tensor& sample, const at::Tensor& kept)
    : sweep(Sweep::on(weight.device())),
      accumulator(weight.options().dtype(options.accumulator_dtype())),
      inputs{.phase = phase, .options = options, .weight = weight, .kept = kept} {
  const ClassRange own = classes_of(group.rank(), group.size(), options.total_classes);
  if (options.sample_rate < 1) {
    inputs.sample = sample_size_varies(sample, own.size(), options)
                        ? sample.narrow(0, 0, sample.lt(own.size()).sum().item<int64_t>())
                        : sample;
  }
  const auto by_column = [&](const at::Tensor& values) {
    const bool sampled = inputs.sample.defined();
    return (sampled ? values.index_select(0, inputs.sample) : values).to(accumulator).contiguous();
  };
  if (bias) inputs.bias = by_column(*bias);
  if (class_weight && options.formula.label_smoothing != 0) {
    inputs.class_weight = by_column(class_weight->slice(0, own.begin, own.end));
  }

  const int64_t rows = batch.input.size(0);
  inputs.operand = allocate({rows, round_up(inputs.features(), kFeatureStep)},
                            accumulator.dtype(sweep.operand_dtype(options)));
  inputs.columns = allocate({rows}, batch.targets.options());
  stats = allocate({rows + 1, kRowStatsFields}, accumulator);
  pairs = {matrix_of(batch.input),    matrix_of(weight, inputs.sample),
           data_or_null(inputs.bias), inputs.features(),
           options.formula,           phase == Phase::Forward};
  // topk has no targets: its rows name class 0, and no rank owns that.
  const int64_t first_class = options.best_count > 0 ? options.total_classes : own.begin;
  launch(weight.device(), PrepareRows{items(rows), pairs, batch.targets.const_data_ptr<int64_t>(),
                                      options.ignore_index, options.total_classes, first_class,
                                      inputs.classes(), inputs.columns.data_ptr<int64_t>(),
                                      matrix_of(inputs.operand), stats.data_ptr()});
}

}  // namespace torch_ext::fc_softmax

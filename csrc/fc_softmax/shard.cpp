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
  return runs_cuda_kernels(device) ? cuda_sweep() : cpu_sweep();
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
      inputs{.phase = phase,
             .options = options,
             .input = batch.input,
             .weight = weight,
             .kept = kept} {
  const ClassRange own = classes_of(group.rank(), group.size(), options.total_classes);
  if (options.sample_rate < 1) {
    inputs.sample = sample_size_varies(sample, own.size(), options)
                        ? sample.narrow(0, 0, sample.lt(own.size()).sum().item<int64_t>())
                        : sample;
  }
  const auto by_column = [&](const at::Tensor& values) {
    const bool sampled = inputs.sample.defined();
    return dense_as(sampled ? values.index_select(0, inputs.sample) : values,
                    options.accumulator_dtype());
  };
  if (bias) inputs.bias = by_column(*bias);
  if (class_weight && options.formula.label_smoothing != 0) {
    inputs.class_weight = by_column(class_weight->slice(0, own.begin, own.end));
  }

  const int64_t rows = batch.input.size(0);
  inputs.columns = allocate({rows}, accumulator.dtype(at::kLong));
  const int64_t entries = options.formula.label_smoothing != 0 ? rows + 1 : rows;
  stats = allocate({entries, kRowStatsFields}, accumulator);
  // topk has no targets, so its rows carry the id 0. A range that starts past the last class makes
  // that id kElsewhere on every rank, and no logit is masked.
  const int64_t first_class = options.best_count > 0 ? options.total_classes : own.begin;
  const auto ids = [](const at::Tensor& tensor) {
    return static_cast<const int64_t*>(data_or_null(tensor));
  };
  sweep.prepare(inputs,
                {ids(batch.targets), options.ignore_index, options.total_classes, first_class,
                 inputs.classes(), ids(inputs.sample)},
                stats);
}

}  // namespace torch_ext::fc_softmax

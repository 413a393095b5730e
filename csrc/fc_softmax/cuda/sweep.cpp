// The sweep for any GPU. For each slab of classes, cuBLAS makes the scores and one kernel passes
// over them. Forward keeps the scores of as many classes as the workspace holds, and backward
// recomputes the rest. Where Hopper's kernels apply, they replace these steps.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/pair_steps.h"
#include "fc_softmax/cuda/sm90/sweep.h"

namespace torch_ext::fc_softmax {
namespace {

// Calls body(slab, its kept scores), which are undefined for the slabs that are not kept.
template <class Body>
void for_each_slab(Slabs& slabs, const Body& body) {
  const at::Tensor kept = slabs.take_scores();
  const int64_t count = kept.size(1);
  for (const Slab slab : slabs.cut({0, count}, kept.element_size())) {
    body(slab, kept.narrow(1, slab.first, slab.count));
  }
  for (const Slab slab : slabs.cut({count, slabs.all().count - count}, kept.element_size())) {
    body(slab, at::Tensor());
  }
}

// The `count` largest of each row of `logits`, unsorted. They lie in the groups with the largest
// maxima, so only those groups are searched.
BestLogits best_of_rows(const at::Tensor& logits, int64_t count) {
  const int64_t rows = logits.size(0);
  const int64_t groups = logits.size(1) / kTopkGroup;
  if (groups < kTopkGroupsPerResult * count) {
    const auto [best, columns] = logits.topk(std::min(count, logits.size(1)), 1, true, false);
    return {best, columns};
  }
  const at::Tensor maxima =
      logits.narrow(1, 0, groups * kTopkGroup).unflatten(1, {-1, kTopkGroup}).amax(2);
  const at::Tensor chosen = std::get<1>(maxima.topk(count, 1, true, false)).unsqueeze(2);
  const at::Tensor columns = at::cat(
      {at::arange(kTopkGroup, chosen.options()).add(chosen, kTopkGroup).flatten(1),
       at::arange(groups * kTopkGroup, logits.size(1), chosen.options()).expand({rows, -1})},
      1);
  const auto [best, places] = logits.gather(1, columns).topk(count, 1, true, false);
  return {best, columns.gather(1, places)};
}

// Room for the slabs' part of `grads`.
SweepGrads allocate_sweep_grads(const SweepInputs& inputs, const LayerGrads& grads) {
  const at::TensorOptions accumulator = inputs.accumulator();
  SweepGrads swept{.weight = grads.weight, .bias = grads.bias, .accumulates = grads.accumulates};
  if (grads.input.defined())
    swept.gemm_input = allocate(inputs.gemm_input.sym_sizes(), accumulator);
  // With several rows per class, the targets' terms cancel much of the sweep's, which must not
  // have been rounded by then. Such a weight is no larger than twice the input.
  const bool cancels = inputs.classes() <= 2 * inputs.rows();
  if (cancels && grads.weight.defined() && grads.weight.dtype() != accumulator.dtype()) {
    swept.weight = allocate(grads.weight.sym_sizes(), accumulator);
  }
  if (grads.accumulates && grads.bias.defined()) {
    swept.bias = allocate(grads.bias.sym_sizes(), accumulator);
  }
  return swept;
}

// Calls body(a slab's logits, its scores) for all classes. The scores have the accumulator's dtype.
template <class Body>
void for_each_wide_slab(const SweepInputs& inputs, const Body& body) {
  Slabs slabs(inputs);
  const ScalarType dtype = inputs.options.accumulator_dtype();
  for (const Slab slab : slabs.cut(slabs.all(), static_cast<int64_t>(c10::elementSize(dtype)))) {
    const at::Tensor scores = slabs.scratch_scores(slab, dtype);
    slabs.compute_scores(slab, slabs.vectors(slab), scores);
    body(slabs.logits(slab, scores), scores);
  }
}

class CudaSweep final : public Sweep {
 public:
  c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                         const at::Tensor& weight, const Options& options) const override {
    if (!options.any_grad()) return 0;
    const KeptSizes sizes(rows, classes, weight, options, options.sample_rate < 1);
    return sizes.norms + sizes.copy +
           (sm90::supports(weight, options) ? sm90::kept_bytes(rows, weight, options, sizes)
                                            : sizes.scores);
  }

  std::optional<BlockSizes> block_sizes(const at::Tensor& weight,
                                        const Options& options) const override {
    if (sm90::supports(weight, options) && !sm90::keeps_exponentials(weight, options)) return {};
    const auto bytes = static_cast<int64_t>(c10::elementSize(options.gemm_dtype));
    return BlockSizes{.logit_bytes = ceil_div(bytes * kScratchDivisor, kScratchDivisor - 1),
                      .free_bytes = kFreeLogitBytes,
                      .rows = kBlockRows,
                      .least_rows = bytes == 2 ? kLeastBlockRows16Bit : kLeastBlockRows};
  }

  int64_t affordable(int64_t bytes, const at::Tensor& weight) const override {
    return affordable_bytes(bytes, weight);
  }

  void prepare(SweepInputs& inputs, const TargetColumns& targets,
               const at::Tensor& stats) const override {
    inputs.gemm_input = allocate({inputs.rows(), round_up(inputs.features(), kFeatureStep)},
                                 stats.options().dtype(inputs.options.gemm_dtype));
    prepare_rows(inputs, targets, stats);
  }

  void forward(const SweepInputs& inputs, const at::Tensor& stats) const override {
    measure_listed(inputs);
    Slabs slabs(inputs);
    if (sm90::supports(inputs.weight, inputs.options)) return sm90::forward(slabs, stats);
    for_each_slab(slabs, [&](Slab slab, const at::Tensor& kept) {
      const at::Tensor scores =
          kept.defined() ? kept : slabs.scratch_scores(slab, inputs.options.gemm_dtype);
      slabs.compute_scores(slab, slabs.vectors(slab), scores);
      launch_cuda(scores.device(), SlabStats{slabs.logits(slab, scores), stats.data_ptr()});
    });
  }

  BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                  int64_t count) const override {
    measure_listed(inputs);
    BestLogits best{stats.new_empty({inputs.rows(), 0}),
                    inputs.columns.new_empty({inputs.rows(), 0})};
    for_each_wide_slab(inputs, [&](const SlabLogits& logits, const at::Tensor& scores) {
      launch_cuda(scores.device(), SlabStats{logits, stats.data_ptr(), true});
      const BestLogits found = best_of_rows(scores, count);
      const BestLogits merged = best_of_rows(at::cat({best.logits, found.logits}, 1), count);
      const at::Tensor columns = at::cat({best.columns, found.columns.add(logits.slab.first)}, 1);
      best = {merged.logits, columns.gather(1, merged.columns)};
    });
    const auto [logits, places] = best.logits.sort(1, /*descending=*/true);
    return {logits, best.columns.gather(1, places)};
  }

  at::Tensor count_above(const SweepInputs& inputs, const at::Tensor& /*stats*/,
                         const at::Tensor& thresholds) const override {
    const at::Tensor dense = dense_as(thresholds, inputs.options.accumulator_dtype());
    at::Tensor counts = inputs.columns.new_zeros({inputs.rows()});
    for_each_wide_slab(inputs, [&](const SlabLogits& logits, const at::Tensor& scores) {
      launch_cuda(scores.device(),
                  SlabCount{logits, dense.const_data_ptr(), counts.data_ptr<int64_t>()});
    });
    return counts;
  }

  void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                const LayerGrads& layer_grads) const override {
    const SweepGrads grads = allocate_sweep_grads(inputs, layer_grads);
    sweep_slabs(inputs, row_grads, grads);
    add_pairs(inputs, row_grads, grads, layer_grads);
    if (!grads.weight.is_same(layer_grads.weight)) layer_grads.weight.copy_(grads.weight);
    if (!grads.bias.is_same(layer_grads.bias)) layer_grads.bias.add_(grads.bias);
  }

 private:
  static void sweep_slabs(const SweepInputs& inputs, const at::Tensor& row_grads,
                          const SweepGrads& grads) {
    Slabs slabs(inputs, grads);
    const at::Tensor scaled = slabs.scale_grads(row_grads);
    if (sm90::supports(inputs.weight, inputs.options)) {
      sm90::backward(slabs, scaled, grads);
    } else {
      for_each_slab(slabs, [&](Slab slab, const at::Tensor& kept) {
        // The gradients do not overwrite kept scores, which a second backward may need.
        const at::Tensor scores = slabs.scratch_scores(slab, inputs.options.gemm_dtype);
        const at::Tensor vectors = slabs.vectors(slab);
        if (!kept.defined()) slabs.compute_scores(slab, vectors, scores);
        launch_cuda(scores.device(), SlabGrad{slabs.logits(slab, kept.defined() ? kept : scores),
                                              scaled.const_data_ptr(), matrix_of(scores)});
        slabs.add_grads(slab, scores, vectors, inputs.gemm_input, grads);
      });
    }
    slabs.unscale_grads(grads);
  }
};

}  // namespace

const Sweep& cuda_sweep() {
  static const CudaSweep sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax

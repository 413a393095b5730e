// The sweep for any GPU. For each slab of classes, cuBLAS makes the scores and one kernel passes
// over them. Forward keeps the logits of as many classes as the workspace holds, and backward
// recomputes the rest. Where the fused kernels apply, they replace these steps.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/fused/sweep.h"
#include "fc_softmax/cuda/pair_steps.h"

namespace torch_ext::fc_softmax {
namespace {

// These two merge the logits of the kept classes, and of the rest, into `stats`.
void keep_on_cublas(Slabs& slabs, const Kept& kept, const at::Tensor& stats) {
  for (const Slab slab : slabs.cut(kept.classes, 0)) {
    slabs.compute_scores(slab, slabs.vectors(slab), kept.logits_of(slab));
  }
  if (kept.has_exponentials()) {
    launch_cuda(stats.device(),
                SlabExponentials{slabs.logits(kept.classes, kept.logits),
                                 static_cast<RowStats<float>*>(stats.data_ptr()),
                                 static_cast<RowScale*>(kept.row_scales.data_ptr())});
  } else {
    launch_cuda(stats.device(),
                SlabStats{slabs.logits(kept.classes, kept.logits), stats.data_ptr()});
  }
}

void measure_on_cublas(Slabs& slabs, const Kept& kept, const at::Tensor& stats) {
  const ScalarType dtype = slabs.inputs.options.gemm_dtype;
  for (const Slab slab : slabs.cut(kept.rest, slabs.inputs.gemm_input.element_size())) {
    const at::Tensor scores = slabs.scratch_scores(slab, dtype);
    slabs.compute_scores(slab, slabs.vectors(slab), scores);
    launch_cuda(scores.device(), SlabStats{slabs.logits(slab, scores), stats.data_ptr()});
  }
}

// All of backward but the pairs. `finish_rows` is called as soon as grads.gemm_input is complete.
class SlabBackward {
 public:
  SlabBackward(const SweepInputs& inputs, const at::Tensor& row_grads, const SweepGrads& grads,
               c10::function_ref<void()> finish_rows)
      : grads_(grads),
        finish_rows_(finish_rows),
        slabs_(inputs, grads),
        is_fused_(fused::supports(inputs.weight, inputs.options)),
        kept_(slabs_, is_fused_),
        row_grads_(slabs_.scale_grads(row_grads)) {}

  void run() {
    if (is_fused_ && fused::needs_no_scores(slabs_.inputs, kept_, grads_)) {
      at::Tensor by_rows = grads_.gemm_input;
      if (by_rows.defined()) at::mul_out(by_rows, kept_.sums, kept_.row_factors(row_grads_));
      end_rows();
      fused::write_class_grads(slabs_, row_grads_, grads_);
    } else if (kept_.has_exponentials()) {
      add_exponentials();
      add_scores(kept_.rest);
    } else {
      add_scores(kept_.classes);
      add_scores(kept_.rest);
    }
    slabs_.unscale(grads_.bias);
  }

 private:
  // The rows' factors go into the GEMMs' other operand, or onto their result.
  void add_exponentials() {
    const at::Tensor& input = slabs_.inputs.gemm_input;
    const at::Tensor factors = kept_.row_factors(row_grads_);
    at::Tensor rows;
    if (grads_.weight.defined()) {
      rows = allocate(input.sym_sizes(), input.options());
      at::mul_out(rows, input, factors);
    }
    for (const Slab slab : slabs_.cut(kept_.classes, 0)) {
      const at::Tensor exponentials = kept_.logits_of(slab);
      const at::Tensor vectors = slabs_.vectors(slab);
      add_to_rows(exponentials, vectors);
      if (done_ == kept_.classes.count && grads_.gemm_input.defined()) {
        grads_.gemm_input.mul_(factors);
      }
      if (done_ == slabs_.all().count) end_rows();
      slabs_.add_weight_grad(slab, exponentials, vectors, rows, grads_);
      if (!grads_.bias.defined()) continue;
      gemm_into(grads_.bias.narrow(0, slab.first, slab.count).unsqueeze(0),
                factors.to(input.scalar_type()).view({1, -1}), exponentials);
    }
  }

  void add_scores(Slab range) {
    const at::Tensor& rows = slabs_.inputs.gemm_input;
    for (const Slab slab : slabs_.cut(range, rows.element_size())) {
      const at::Tensor vectors = slabs_.vectors(slab);
      const at::Tensor grad = is_fused_ ? fused::grad_scores(slabs_, slab, vectors, row_grads_)
                                        : grad_scores(slab, vectors);
      add_to_rows(grad, vectors);
      if (done_ == slabs_.all().count) end_rows();
      slabs_.add_weight_grad(slab, grad, vectors, rows, grads_);
      if (!grads_.bias.defined()) continue;
      at::Tensor sums = grads_.bias.narrow(0, slab.first, slab.count);
      at::sum_out(sums, grad, 0, false, sums.scalar_type());
    }
  }

  // They do not overwrite kept scores, which a second backward may need.
  at::Tensor grad_scores(Slab slab, const at::Tensor& vectors) const {
    at::Tensor out = slabs_.scratch_scores(slab, vectors.scalar_type());
    const bool is_kept = slab.first < kept_.classes.count;
    if (!is_kept) slabs_.compute_scores(slab, vectors, out);
    launch_cuda(out.device(), SlabGrad{slabs_.logits(slab, is_kept ? kept_.logits_of(slab) : out),
                                       row_grads_.const_data_ptr(), matrix_of(out)});
    return out;
  }

  void add_to_rows(const at::Tensor& grad, const at::Tensor& vectors) {
    if (grads_.gemm_input.defined()) gemm_into(grads_.gemm_input, grad, vectors, done_ > 0);
    done_ += vectors.size(0);
  }

  void end_rows() const {
    slabs_.unscale(grads_.gemm_input);
    finish_rows_();
  }

  const SweepGrads& grads_;
  c10::function_ref<void()> finish_rows_;
  Slabs slabs_;
  bool is_fused_;
  Kept kept_;
  at::Tensor row_grads_;
  int64_t done_ = 0;  // the classes whose share is in the rows' gradient
};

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
  SweepGrads swept{.weight = grads.weight,
                   .bias = grads.bias,
                   .accumulates = grads.accumulates,
                   .is_last = grads.is_last};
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
    return kept_bytes_of(rows, classes, weight, options, fused::supports(weight, options));
  }

  std::optional<BlockSizes> block_sizes(const at::Tensor& weight, const Options& options,
                                        bool on_any_card) const override {
    const bool is_fused = (on_any_card ? fused::suits : fused::supports)(weight, options);
    const KeptForm form = kept_form(weight, options, is_fused);
    if (form == KeptForm::Nothing || form == KeptForm::Sums) return {};
    const auto bytes = static_cast<int64_t>(c10::elementSize(options.gemm_dtype));
    const bool needs_scratch = form == KeptForm::Scores || !options.default_workspace;
    return BlockSizes{.logit_bytes = needs_scratch
                                         ? ceil_div(bytes * kScratchDivisor, kScratchDivisor - 1)
                                         : bytes,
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
    const bool is_fused = fused::supports(inputs.weight, inputs.options);
    const Kept kept(slabs, is_fused);
    if (kept.classes.count > 0) {
      (is_fused && slabs.has_all_vectors() ? fused::keep : keep_on_cublas)(slabs, kept, stats);
    }
    (is_fused ? fused::measure : measure_on_cublas)(slabs, kept, stats);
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
    at::Tensor pair_terms;
    const auto finish_rows = [&] {
      pair_terms = add_pairs_to_rows(inputs, row_grads, grads, layer_grads);
      if (layer_grads.on_input_ready) layer_grads.on_input_ready();
    };
    SlabBackward(inputs, row_grads, grads, finish_rows).run();
    add_pairs_to_classes(inputs, pair_terms, grads);
    if (!grads.weight.is_same(layer_grads.weight)) layer_grads.weight.copy_(grads.weight);
    if (!grads.bias.is_same(layer_grads.bias)) layer_grads.bias.add_(grads.bias);
  }
};

}  // namespace

const Sweep& cuda_sweep() {
  static const CudaSweep sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax

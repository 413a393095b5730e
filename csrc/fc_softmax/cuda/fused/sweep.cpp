// Up to 128 features, no score reaches memory. Forward also sums the class vectors by their
// exponentials, as attention does, which gives the rows' gradient up to a factor per row. Backward
// is one kernel, for the classes' gradient.
//
// Above that, forward stores exponentials. Their reference has to be guessed before the row's
// maximum is known, and a second launch stores those rows again for which it was too far off.
#include "fc_softmax/cuda/fused/sweep.h"

#include <ATen/ops/zeros.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/fused/kernels.h"

namespace torch_ext::fc_softmax::fused {
namespace {

constexpr int64_t kScale = offsetof(Margins<float>, scale) / sizeof(float);

template <class T>
T* data_as(const at::Tensor& tensor) {
  return static_cast<T*>(data_or_null(tensor));
}

at::Tensor allocate_aux(const Slabs& slabs, int64_t streamed) {
  return allocate({round_up(streamed, kTile), kAuxBytes}, slabs.accumulator.dtype(at::kByte));
}

// The number of ranges of classes that makes the GPU's last wave end soonest.
int choose_splits(const SweepInputs& inputs, Slab slab) {
  const int64_t processors = cuda_context(inputs.weight.device()).multiprocessors;
  const int64_t blocks = ceil_div(inputs.rows(), kTile);
  const int64_t tiles = ceil_div(slab.count, kTile);
  const auto cost = [&](int64_t splits) {
    return ceil_div(blocks * splits, processors) * (ceil_div(tiles, splits) + kStartUpTiles);
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= std::min(tiles, ceil_div(kMaxWaves * processors, blocks));
       ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return static_cast<int>(best);
}

// Of StreamClasses and MergeSplits. Undefined ones are not wanted.
struct Outputs {
  at::Tensor stats;
  at::Tensor sums;
  at::Tensor scores;
  at::Tensor row_scales;
  at::Tensor block_flags;
};

void stream_classes(const Slabs& slabs, Slab slab, const at::Tensor& vectors, const Outputs& out) {
  const SweepInputs& inputs = slabs.inputs;
  const int64_t rows = inputs.rows();
  const int64_t features = inputs.gemm_input.size(1);
  const int splits = choose_splits(inputs, slab);
  const auto partial = [&](const at::Tensor& total, int64_t width) {
    return total.defined() ? allocate({splits, rows, width}, slabs.accumulator) : total;
  };
  const at::Tensor aux = allocate_aux(slabs, slab.count);
  const at::Tensor stats = partial(out.stats, 2);
  const at::Tensor sums = partial(out.sums, features);
  launch_cuda(vectors.device(),
              StreamClasses{{slabs.logits(slab, out.scores), matrix_of(inputs.gemm_input),
                             matrix_of(vectors), data_as<char>(aux)},
                            splits,
                            data_as<float>(stats),
                            data_as<float>(sums),
                            data_as<RowScale>(out.row_scales),
                            data_as<int>(out.block_flags)});
  if (!stats.defined()) return;
  launch_cuda(vectors.device(),
              MergeSplits{rows, features, splits, data_as<float>(stats), data_as<float>(sums),
                          data_as<RowStats<float>>(out.stats), data_as<float>(out.sums),
                          data_as<RowScale>(out.row_scales)});
}

}  // namespace

bool suits(const at::Tensor& weight, const Options& options) {
  // The kernels mask only targets.
  return is_plain_softmax(options) && !options.has_lists &&
         options.formula.scale() >= kLeastScale && c10::elementSize(options.gemm_dtype) == 2 &&
         weight.sym_size(1) > 0 && weight.sym_size(1) <= kMaxFeatures;
}

bool supports(const at::Tensor& weight, const Options& options) {
  bool available = false;
  if (suits(weight, options)) launch_cuda(weight.device(), IsAvailable{&available});
  return available;
}

void keep(Slabs& slabs, const Kept& kept, const at::Tensor& stats) {
  const SweepInputs& inputs = slabs.inputs;
  const at::Tensor references = kept.row_scales.select(1, 0);
  references.fill_(inputs.options.formula.cosine_scale * kGuessedCosine);
  if (inputs.margins.defined()) references.mul_(inputs.margins.select(1, kScale));
  kept.row_scales.select(1, 1).fill_(1);
  const at::Tensor vectors = slabs.vectors(kept.classes);
  Outputs out{.stats = stats, .scores = kept.logits, .row_scales = kept.row_scales};
  stream_classes(slabs, kept.classes, vectors, out);

  out.stats.reset();
  out.block_flags = at::zeros({ceil_div(inputs.rows(), kTile)}, stats.options().dtype(at::kInt));
  launch_cuda(stats.device(),
              CheckReferences{inputs.rows(), data_as<RowStats<float>>(stats),
                              data_as<RowScale>(out.row_scales), data_as<int>(out.block_flags)});
  stream_classes(slabs, kept.classes, vectors, out);
}

void measure(Slabs& slabs, const Kept& kept, const at::Tensor& stats) {
  TORCH_INTERNAL_ASSERT(!slabs.inputs.listed.defined());
  if (kept.sums.defined()) kept.sums.zero_();
  for (const Slab slab : slabs.cut(kept.rest, Slabs::kFusedUse)) {
    stream_classes(slabs, slab, slabs.vectors(slab),
                   {.stats = stats, .sums = kept.sums, .row_scales = kept.row_scales});
  }
}

at::Tensor grad_scores(const Slabs& slabs, Slab slab, const at::Tensor& vectors,
                       const at::Tensor& row_grads) {
  // RowGrad's max and softmax, read as a RowScale, make the stored exponentials the gradients.
  const Outputs out{.scores = slabs.scratch_scores(slab, vectors.scalar_type()),
                    .row_scales = row_grads.slice(1, kGradMax, kGradSoftmax + 1).contiguous()};
  stream_classes(slabs, slab, vectors, out);
  return out.scores;
}

bool needs_no_scores(const SweepInputs& inputs, const Kept& kept, const SweepGrads& grads) {
  const bool writes_pairs =
      !grads.weight.defined() ||
      (inputs.features() % 2 == 0 && (grads.weight.scalar_type() == at::kFloat ||
                                      grads.weight.scalar_type() == inputs.options.gemm_dtype));
  return kept.form == KeptForm::Sums && writes_pairs && !grads.accumulates &&
         (kept.sums.defined() || !grads.gemm_input.defined());
}

void write_class_grads(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads) {
  if (!grads.weight.defined() && !grads.bias.defined()) return;
  const SweepInputs& inputs = slabs.inputs;
  const at::Tensor aux = allocate_aux(slabs, inputs.rows());
  for (const Slab slab : slabs.cut(slabs.all(), Slabs::kFusedUse)) {
    const at::Tensor vectors = slabs.vectors(slab);
    launch_cuda(
        vectors.device(),
        StreamRows{{slabs.logits(slab, {}), matrix_of(inputs.gemm_input), matrix_of(vectors),
                    data_as<char>(aux)},
                   data_as<RowGrad<float>>(row_grads),
                   slabs.finish(slab, vectors, grads.weight),
                   grads.bias.defined() ? data_as<float>(grads.bias) + slab.first : nullptr});
  }
  const double dot_scale = inputs.options.formula.dot_scale;
  if (grads.bias.defined() && dot_scale != 1) grads.bias.mul_(dot_scale);
}

}  // namespace torch_ext::fc_softmax::fused

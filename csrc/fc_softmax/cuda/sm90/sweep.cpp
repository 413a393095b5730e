// Up to 128 features, no score reaches memory. Forward also sums the class vectors by their
// exponentials, as attention does, which gives the rows' gradient up to a factor per row. Backward
// is one kernel, for the classes' gradient.
//
// Above that, forward keeps exp(logit - reference) in bfloat16, with one reference per row. That is
// the scores' gradient up to a factor per row, so cuBLAS reads it as it is. The reference has to be
// guessed before the row's maximum is known, and a second launch stores those rows again for which
// it was too far off. Backward recomputes the classes that did not fit.
#include "fc_softmax/cuda/sm90/sweep.h"

#include <ATen/ops/zeros.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/sm90/kernels.h"

namespace torch_ext::fc_softmax::sm90 {
namespace {

constexpr int64_t kMax = offsetof(RowGrad<float>, max) / sizeof(float);
constexpr int64_t kSoftmax = offsetof(RowGrad<float>, softmax) / sizeof(float);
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

// What forward keeps. At most one of `sums` and `scores` has content.
struct Kept {
  explicit Kept(Slabs& slabs) {
    const SweepInputs& inputs = slabs.inputs;
    row_scales = slabs.take({inputs.rows(), 2}, at::kFloat);
    if (!row_scales.defined()) return;
    if (inputs.features() <= kMaxFusedFeatures) {
      sums = slabs.take(inputs.gemm_input.sizes(), at::kFloat);
    } else if (keeps_exponentials(inputs.weight, inputs.options) && slabs.has_all_vectors()) {
      scores = slabs.take_scores();
      classes = {0, scores.size(1)};
    }
  }

  // [rows, 1]: turns what is kept into gradients.
  at::Tensor row_factors(const at::Tensor& row_grads) const {
    const at::Tensor shift = row_scales.narrow(1, 0, 1).sub(row_grads.narrow(1, kMax, 1));
    return shift.exp_().mul_(row_grads.narrow(1, kSoftmax, 1));
  }

  Slab rest(const Slabs& slabs) const { return {classes.count, slabs.all().count - classes.count}; }

  at::Tensor row_scales;
  at::Tensor sums;
  at::Tensor scores;
  Slab classes{0, 0};
};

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

void store_exponentials(Slabs& slabs, const Kept& kept, const at::Tensor& stats) {
  const SweepInputs& inputs = slabs.inputs;
  const at::Tensor references = kept.row_scales.select(1, 0);
  references.fill_(inputs.options.formula.cosine_scale * kGuessedCosine);
  if (inputs.margins.defined()) references.mul_(inputs.margins.select(1, kScale));
  kept.row_scales.select(1, 1).fill_(1);
  const at::Tensor vectors = slabs.vectors(kept.classes);
  Outputs out{.stats = stats, .scores = kept.scores, .row_scales = kept.row_scales};
  stream_classes(slabs, kept.classes, vectors, out);

  out.stats.reset();
  out.block_flags = at::zeros({ceil_div(inputs.rows(), kTile)}, stats.options().dtype(at::kInt));
  launch_cuda(stats.device(),
              CheckReferences{inputs.rows(), data_as<RowStats<float>>(stats),
                              data_as<RowScale>(out.row_scales), data_as<int>(out.block_flags)});
  stream_classes(slabs, kept.classes, vectors, out);
}

void add_kept_grads(Slabs& slabs, const Kept& kept, const at::Tensor& row_grads,
                    const SweepGrads& grads) {
  const at::Tensor& gemm_input = slabs.inputs.gemm_input;
  const at::Tensor factors = kept.row_factors(row_grads);
  const at::Tensor rows = gemm_input.mul(factors).to(gemm_input.scalar_type());
  for (const Slab slab : slabs.cut(kept.classes, 0)) {
    slabs.add_grads(slab, kept.scores.narrow(1, slab.first, slab.count), slabs.vectors(slab), rows,
                    {grads.gemm_input, grads.weight});
  }
  if (grads.gemm_input.defined()) grads.gemm_input.mul_(factors);
  if (grads.bias.defined()) {
    gemm_into(grads.bias.narrow(0, 0, kept.classes.count).unsqueeze(0),
              factors.to(gemm_input.scalar_type()).view({1, -1}), kept.scores);
  }
}

void stream_rows(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads) {
  const SweepInputs& inputs = slabs.inputs;
  const at::Tensor aux = allocate_aux(slabs, inputs.rows());
  for (const Slab slab : slabs.cut(slabs.all(), 0)) {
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

}  // namespace

bool supports(const at::Tensor& weight, const Options& options) {
  const Formula& formula = options.formula;
  // The kernels serve gradients that are a row's factor times an exponential, and mask only
  // targets.
  if (formula.softcap != 0 || formula.label_smoothing != 0 || formula.entropy ||
      options.has_lists || (options.corrects_sample && !correction_is_bias(options)) ||
      formula.scale() < kLeastScale) {
    return false;
  }
  if (c10::elementSize(options.gemm_dtype) != 2 || weight.sym_size(1) == 0 ||
      weight.sym_size(1) > kMaxFeatures) {
    return false;
  }
  bool available = false;
  launch_cuda(weight.device(), IsAvailable{&available});
  return available;
}

bool keeps_exponentials(const at::Tensor& weight, const Options& options) {
  return weight.sym_size(1) > kMaxFusedFeatures && options.gemm_dtype == at::kBFloat16;
}

c10::SymInt kept_bytes(const c10::SymInt& rows, const at::Tensor& weight, const Options& options,
                       const KeptSizes& sizes) {
  const int64_t features = round_up(weight.sym_size(1).guard_int(__FILE__, __LINE__), kFeatureStep);
  const c10::SymInt row_scales = (rows + kTile - 1) / kTile * kTile * int64_t{sizeof(RowScale)};
  if (features <= kMaxFusedFeatures) {
    return options.input_grad ? row_scales + rows * features * int64_t{sizeof(float)} : 0;
  }
  const bool has_all_vectors = !sizes.copies_weight || sizes.copy > 0;
  return keeps_exponentials(weight, options) && has_all_vectors ? row_scales + sizes.scores : 0;
}

void forward(Slabs& slabs, const at::Tensor& stats) {
  TORCH_INTERNAL_ASSERT(!slabs.inputs.listed.defined());
  const Kept kept(slabs);
  if (kept.classes.count > 0) store_exponentials(slabs, kept, stats);
  if (kept.sums.defined()) kept.sums.zero_();
  for (const Slab slab : slabs.cut(kept.rest(slabs), 0)) {
    stream_classes(slabs, slab, slabs.vectors(slab),
                   {.stats = stats, .sums = kept.sums, .row_scales = kept.row_scales});
  }
}

void backward(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads) {
  const SweepInputs& inputs = slabs.inputs;
  const Kept kept(slabs);
  const bool writes_pairs =
      !grads.weight.defined() ||
      (inputs.features() % 2 == 0 && (grads.weight.scalar_type() == at::kFloat ||
                                      grads.weight.scalar_type() == inputs.options.gemm_dtype));
  if (inputs.features() <= kMaxFusedFeatures && writes_pairs && !grads.accumulates &&
      (kept.sums.defined() || !grads.gemm_input.defined())) {
    if (grads.weight.defined() || grads.bias.defined()) stream_rows(slabs, row_grads, grads);
    if (grads.gemm_input.defined())
      grads.gemm_input.copy_(kept.sums).mul_(kept.row_factors(row_grads));
    return;
  }
  if (kept.classes.count > 0) add_kept_grads(slabs, kept, row_grads, grads);
  // [rows, 2]: RowGrad's max and softmax, read as a RowScale, so that the stored exponentials are
  // the scores' gradients.
  const at::Tensor row_scales = row_grads.slice(1, kMax, kSoftmax + 1).contiguous();
  for (const Slab slab : slabs.cut(kept.rest(slabs), inputs.gemm_input.element_size())) {
    const at::Tensor scores = slabs.scratch_scores(slab, inputs.options.gemm_dtype);
    const at::Tensor vectors = slabs.vectors(slab);
    stream_classes(slabs, slab, vectors, {.scores = scores, .row_scales = row_scales});
    slabs.add_grads(slab, scores, vectors, inputs.gemm_input, grads);
  }
}

}  // namespace torch_ext::fc_softmax::sm90

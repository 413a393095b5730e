#include "fc_softmax/cuda/kept.h"

#include "fc_softmax/cuda/fused/tuning.h"

namespace torch_ext::fc_softmax {

bool is_plain_softmax(const Options& options) {
  const Formula& formula = options.formula;
  return formula.softcap == 0 && formula.label_smoothing == 0 && !formula.entropy &&
         (!options.corrects_sample || correction_is_bias(options));
}

KeptForm kept_form(const at::Tensor& weight, const Options& options, bool is_fused) {
  if (is_fused && weight.sym_size(1) <= fused::kMaxSumFeatures) return KeptForm::Sums;
  if (options.gemm_dtype == at::kBFloat16 && is_plain_softmax(options)) {
    return KeptForm::Exponentials;
  }
  return is_fused ? KeptForm::Nothing : KeptForm::Scores;
}

c10::SymInt kept_bytes_of(const c10::SymInt& rows, const c10::SymInt& classes,
                          const at::Tensor& weight, const Options& options, bool is_fused) {
  const KeptForm form = kept_form(weight, options, is_fused);
  const KeptSizes sizes(rows, classes, weight, options, options.sample_rate < 1);
  c10::SymInt of_weight = sizes.norms + sizes.copy;
  const c10::SymInt row_scales =
      (rows + kSlabStep - 1) / kSlabStep * kSlabStep * int64_t{sizeof(RowScale)};
  if (form == KeptForm::Scores) return of_weight + sizes.scores;
  if (form == KeptForm::Sums && options.input_grad) {
    const int64_t features = weight.sym_size(1).guard_int(__FILE__, __LINE__);
    return of_weight + row_scales + rows * round_up(features, kFeatureStep) * 4;
  }
  if (form == KeptForm::Exponentials) return of_weight + row_scales + sizes.exponentials;
  return of_weight;
}

Kept::Kept(Slabs& slabs, bool is_fused)
    : form(kept_form(slabs.inputs.weight, slabs.inputs.options, is_fused)), rest(slabs.all()) {
  if (form == KeptForm::Nothing) return;
  if (form != KeptForm::Scores) {
    row_scales = slabs.take({slabs.inputs.rows(), 2}, at::kFloat);
    if (!row_scales.defined()) return;
  }
  if (form == KeptForm::Sums) {
    sums = slabs.take(slabs.inputs.gemm_input.sizes(), at::kFloat);
  } else {
    logits = slabs.take_scores();
    classes = {0, logits.size(1)};
    rest = {classes.count, rest.count - classes.count};
  }
}

at::Tensor Kept::row_factors(const at::Tensor& row_grads) const {
  const at::Tensor shift = row_scales.narrow(1, 0, 1).sub(row_grads.narrow(1, kGradMax, 1));
  return shift.exp_().mul_(row_grads.narrow(1, kGradSoftmax, 1));
}

}  // namespace torch_ext::fc_softmax

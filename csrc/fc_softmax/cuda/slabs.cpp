#include "fc_softmax/cuda/slabs.h"

#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/sum.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cuda/fused/tuning.h"
#include "fc_softmax/cuda/pair_steps.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr int64_t kAlignment = 128;

int64_t size_of(ScalarType dtype) {
  return static_cast<int64_t>(c10::elementSize(dtype));
}

// Whether PyTorch refuses a GEMM of this dtype with a float32 result.
bool needs_float32_factors(ScalarType dtype, c10::Device device) {
  if (dtype == ScalarType::Half) return at::globalContext().allowFP16AccumulationCuBLAS();
  return dtype == ScalarType::BFloat16 && cuda_context(device).compute_capability < 80;
}

bool can_allocate(int64_t bytes, c10::Device device) {
  try {
    // PyTorch's allocator keeps the block, and hands it to the allocation that follows.
    if (bytes > kLeastProbeBytes) allocate({bytes}, at::device(device).dtype(at::kByte));
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

}  // namespace

void gemm_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
  const int beta = accumulate ? 1 : 0;
  if (out.scalar_type() == a.scalar_type()) {
    at::addmm_out(out, out, a, b, beta);
  } else if (needs_float32_factors(a.scalar_type(), out.device())) {
    at::addmm_out(out, out, a.to(at::kFloat), b.to(at::kFloat), beta);
  } else {
    at::addmm_out(out, out, a, b, out.scalar_type(), beta);
  }
}

int64_t affordable_bytes(int64_t bytes, const at::Tensor& weight) {
  if (at::isTensorSubclassLike(weight) || can_allocate(bytes, weight.device())) return bytes;
  bytes /= 2;
  while (!can_allocate(bytes, weight.device())) bytes /= 2;
  return bytes / 2;  // memory is short, and the gradients have yet to find room
}

bool correction_is_bias(const Options& options) {
  const Formula& formula = options.formula;
  return !options.needs_correct && formula.softcap == 0 && formula.label_smoothing == 0 &&
         !formula.entropy;
}

KeptSizes::KeptSizes(const c10::SymInt& rows, const c10::SymInt& classes, const at::Tensor& weight,
                     const Options& options, bool sampled)
    : padded_classes((classes + kSlabStep - 1) / kSlabStep * kSlabStep) {
  const int64_t features = weight.sym_size(1).guard_int(__FILE__, __LINE__);
  const bool cosine = options.formula.cosine_scale != 0;
  // Whether cosines are taken with a normalised copy of the weight. In float16, the scores'
  // gradients times the inverse norms could overflow. With few features, the copy costs less than
  // scaling every logit.
  normalizes = cosine &&
               (options.gemm_dtype == ScalarType::Half ||
                (options.gemm_dtype == ScalarType::BFloat16 && features <= fused::kMaxSumFeatures));
  copies_weight = weight.scalar_type() != options.gemm_dtype || sampled ||
                  features % kFeatureStep != 0 || !weight.is_contiguous() ||
                  weight.sym_storage_offset() % kFeatureStep != 0 || normalizes;
  const auto workspace = static_cast<int64_t>(options.workspace_bytes);
  norms = padded_classes * (cosine ? size_of(options.accumulator_dtype()) : 0);
  copy = padded_classes * round_up(features, kFeatureStep) * size_of(options.gemm_dtype);
  if (!copies_weight || copy > workspace / 2) copy = 0;
  scratch = std::min(workspace / kScratchDivisor, kMaxScratchBytes);
  const c10::SymInt room = workspace - scratch;
  const auto logits = [&](const c10::SymInt& count) {
    return count * padded_classes * size_of(options.gemm_dtype);
  };
  scores = logits(rows).min(room);
  // The default limits only the logits. Choices are made by arithmetic, as a branch would fix the
  // number of rows in a trace.
  if (options.default_workspace) {
    const c10::SymInt all_fit = (workspace / logits(rows).max(1)).min(1);
    exponentials = logits(rows).min(room + scratch * all_fit);
    return;
  }
  // Under a cap the copy and the scores compete for the room. A kept byte of scores saves
  // `features` flops, and a kept byte of the copy three bytes of traffic. Up to the widest vectors
  // that the fused kernels take, the copy is worth more, and those kernels need it. Beyond, it is
  // kept only if all scores fit too, those of a whole block if the rows come in blocks.
  if (copy > 0 && features > fused::kMaxFeatures) {
    const c10::SymInt wanted =
        options.block_rows > 0 ? logits(options.block_rows).min(room) : scores;
    copy *= ((room - wanted) / copy).min(1);
  }
  exponentials = scores = scores.min(room - copy);
}

Slabs::Slabs(const SweepInputs& inputs, const SweepGrads& grads)
    : inputs(inputs),
      accumulator(inputs.accumulator()),
      sizes_(inputs.rows(), inputs.classes(), inputs.weight, inputs.options,
             inputs.sample.defined()),
      prepared_(inputs.phase == Phase::Backward || inputs.follows_block),
      accumulates_(grads.accumulates) {
  const Options& options = inputs.options;
  const int64_t padded = sizes_.padded_classes.expect_int();
  if (sizes_.norms > 0) {
    inverse_norms_ = take({padded}, options.accumulator_dtype());
    prepared_ &= inverse_norms_.defined();
    if (!inverse_norms_.defined()) inverse_norms_ = allocate({padded}, accumulator);
    if (!prepared_) inverse_norms_.slice(0, inputs.classes()).zero_();
  }
  if (sizes_.copy > 0) kept_copy_ = take({padded, inputs.gemm_input.size(1)}, options.gemm_dtype);
  needs_raw_grad_ = grads.weight.defined() && !gemm_can_write(grads);
  const auto pad = [&](const at::Tensor& values) {
    return values.defined() ? at::constant_pad_nd(values, {0, padded - inputs.classes()}) : values;
  };
  if (inputs.correction.defined() && correction_is_bias(options)) {
    const at::Tensor shift = inputs.correction.log();
    bias_ = pad(inputs.bias.defined() ? shift.add_(inputs.bias) : shift);
  } else {
    bias_ = pad(inputs.bias);
    correction_ = pad(inputs.correction);
  }
  class_weight_ = pad(inputs.class_weight);
}

std::vector<Slab> Slabs::cut(Slab range, int64_t entry_bytes) const {
  // Beside its scores, a class may need a copy of its vector, and room for its raw gradient.
  const ScalarType dtype = inputs.options.gemm_dtype;
  int64_t vector_bytes = has_all_vectors() ? 0 : size_of(dtype);
  if (needs_raw_grad_) vector_bytes += accumulator.dtype().itemsize();
  if (entry_bytes == kFusedUse) {
    entry_bytes = 0;
  } else if (needs_float32_factors(dtype, inputs.weight.device())) {
    entry_bytes += size_of(at::kFloat);
    vector_bytes += size_of(at::kFloat);
  }
  const int64_t class_bytes =
      inputs.rows() * entry_bytes + inputs.gemm_input.size(1) * vector_bytes;
  int64_t bytes =
      std::min(sizes_.scratch.expect_int(), round_up(range.count, kSlabStep) * class_bytes);
  if (inputs.options.default_workspace) bytes = affordable_bytes(bytes, inputs.weight);
  const int64_t allowance = class_bytes == 0 ? range.count + kSlabStep : bytes / class_bytes;
  const int64_t widest = std::max(allowance / kSlabStep, int64_t{1}) * kSlabStep;
  std::vector<Slab> slabs;
  // cuBLAS is five times slower on a number of classes that is no multiple of 8, so the last few
  // get a small slab of their own. It comes first, as the last one's work hides an exchange.
  const int64_t odd = range.count % kFeatureStep == 0 ? 0 : range.count % kSlabStep;
  if (odd > 0) slabs.push_back({range.end() - odd, odd});
  for (int64_t first = range.first; first < range.end() - odd; first = slabs.back().end()) {
    const int64_t left = range.end() - odd - first;
    const int64_t even = round_up(ceil_div(left, ceil_div(left, widest)), kSlabStep);
    slabs.push_back({first, std::min(even, left)});
  }
  return slabs;
}

at::Tensor Slabs::take(c10::IntArrayRef sizes, ScalarType dtype) {
  const int64_t bytes = c10::multiply_integers(sizes) * size_of(dtype);
  if (bytes == 0 || taken_ + bytes > inputs.kept.numel()) return {};
  const at::Tensor part = inputs.kept.narrow(0, taken_, bytes).view(dtype).view(sizes);
  taken_ += round_up(bytes, kAlignment);
  return part;
}

at::Tensor Slabs::take_scores() {
  const ScalarType dtype = inputs.options.gemm_dtype;
  const int64_t room = (inputs.kept.numel() - taken_) / (inputs.rows() * size_of(dtype));
  const int64_t width = std::min(room / kSlabStep * kSlabStep, sizes_.padded_classes.expect_int());
  if (width <= 0) return inputs.gemm_input.new_empty({inputs.rows(), 0});
  return take({inputs.rows(), width}, dtype).slice(1, 0, inputs.classes());
}

at::Tensor Slabs::vectors(Slab slab) {
  at::Tensor copy;
  if (sizes_.copies_weight) {
    copy = kept_copy_.defined()
               ? kept_copy_.narrow(0, slab.first, slab.count)
               : allocate({slab.count, inputs.gemm_input.size(1)}, inputs.gemm_input.options());
  }
  const bool up_to_date = prepared_ && has_all_vectors();
  if (!up_to_date && (copy.defined() || inverse_norms_.defined())) {
    launch_cuda(inputs.weight.device(),
                PrepareClasses{slab, matrix_of(inputs.weight, inputs.sample), inputs.features(),
                               at_slab(inverse_norms_, slab), matrix_of(copy), sizes_.normalizes});
  }
  return copy.defined() ? copy : inputs.weight.narrow(0, slab.first, slab.count);
}

at::Tensor Slabs::scratch_scores(Slab slab, ScalarType dtype) const {
  return allocate({inputs.rows(), round_up(slab.count, kSlabStep)}, accumulator.dtype(dtype))
      .narrow(1, 0, slab.count);
}

void Slabs::compute_scores(Slab slab, const at::Tensor& vectors, const at::Tensor& scores) const {
  gemm_into(scores, inputs.gemm_input, vectors.t());
  mask_listed(inputs, slab, scores);
}

SlabLogits Slabs::logits(Slab slab, const at::Tensor& scores) const {
  const Formula& formula = inputs.options.formula;
  return {.slab = slab,
          .scores = matrix_of(scores),
          .rows = inputs.rows(),
          .columns = inputs.columns.const_data_ptr<int64_t>(),
          .scale = formula.scale(),
          .class_scale = sizes_.normalizes ? nullptr : at_slab(inverse_norms_, slab),
          .bias = at_slab(bias_, slab),
          .class_weight = at_slab(class_weight_, slab),
          .correction = at_slab(correction_, slab),
          .has_masks = inputs.listed.defined(),
          .formula = formula};
}

void Slabs::add_weight_grad(Slab slab, const at::Tensor& grad_scores, const at::Tensor& vectors,
                            const at::Tensor& rows, const SweepGrads& grads) const {
  if (!grads.weight.defined()) return;
  const bool in_place = !needs_raw_grad_;
  const at::Tensor raw = in_place ? grads.weight.narrow(0, slab.first, slab.count)
                                  : allocate({slab.count, rows.size(1)}, accumulator);
  gemm_into(raw, grad_scores.t(), rows, in_place && accumulates_);
  // Projecting is linear, and leaves the pairs' terms as they are, so a sum needs it only once.
  const bool projects = inverse_norms_.defined() && (grads.is_last || sizes_.normalizes);
  if (in_place && !projects && !inverse_grad_scale_.defined()) return;
  FinishClasses args = finish(slab, vectors, grads.weight);
  args.raw = matrix_of(raw);
  args.accumulates &= !in_place;
  launch_cuda(raw.device(), args);
}

FinishClasses Slabs::finish(Slab slab, const at::Tensor& vectors,
                            const at::Tensor& grad_weight) const {
  return {.slab = slab,
          .vectors = matrix_of(vectors),
          .features = inputs.features(),
          .inverse_norms = at_slab(inverse_norms_, slab),
          .normalized = sizes_.normalizes,
          .factor = data_or_null(inverse_grad_scale_),
          .out = matrix_of(grad_weight),
          .accumulates = accumulates_};
}

at::Tensor Slabs::scale_grads(const at::Tensor& row_grads) {
  if (inputs.options.gemm_dtype != ScalarType::Half) return row_grads;
  constexpr int64_t kSmoothing = offsetof(RowGrad<float>, smoothing) / sizeof(float);
  constexpr int64_t kEntropy = offsetof(RowGrad<float>, entropy) / sizeof(float);
  constexpr double kLargestEntry = 32768;
  const Formula& formula = inputs.options.formula;
  const at::Tensor largest = row_grads.abs().amax(0);
  at::Tensor softmax = largest[kGradSoftmax];
  if (formula.entropy) softmax = softmax.add(largest[kEntropy]);  // as x exp(-x) < 1
  if (correction_.defined()) softmax = softmax.mul(correction_.amax());
  at::Tensor smoothing = largest[kSmoothing];
  if (class_weight_.defined()) smoothing = smoothing.mul(class_weight_.abs().amax());
  const double scale = std::max(formula.scale(), 1.0);
  inverse_grad_scale_ = softmax.add(smoothing).mul_(scale / kLargestEntry).clamp_min_(1e-30);
  at::Tensor scaled = row_grads.clone();
  scaled.slice(1, kGradSoftmax).div_(inverse_grad_scale_);  // every field but `max`
  return scaled;
}

void Slabs::unscale(const at::Tensor& grad) const {
  if (grad.defined() && inverse_grad_scale_.defined()) grad.mul_(inverse_grad_scale_);
}

bool Slabs::gemm_can_write(const SweepGrads& grads) const {
  const ScalarType dtype = inputs.options.gemm_dtype;
  // FinishClasses' factors would also apply to the earlier sum.
  if (grads.accumulates && (sizes_.normalizes || dtype == at::kHalf)) return false;
  const ScalarType grad_dtype = grads.weight.scalar_type();
  return inputs.features() == inputs.gemm_input.size(1) &&
         (grad_dtype == accumulator.dtype() ||
          (grad_dtype == at::kBFloat16 && dtype == grad_dtype));
}

void* Slabs::at_slab(const at::Tensor& values, Slab slab) const {
  if (!values.defined()) return nullptr;
  return static_cast<char*>(values.data_ptr()) + slab.first * accumulator.dtype().itemsize();
}

}  // namespace torch_ext::fc_softmax

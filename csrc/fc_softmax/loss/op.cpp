// The loss's public ops.
#include "fc_softmax/checks.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/loss/planner.h"
#include "fc_softmax/loss/schedule.h"
#include "fc_softmax/sampling/sample.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

// The options that only the head has.
struct Training {
  double sample_rate = 1;
  Counts counts;
  bool sparse = false;
  bool needs_correct = false;
};

std::tuple<at::Tensor, at::Tensor> loss_and_correct(
    const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
    const MaybeTensor& bias, const FCSoftmaxOptions& given, const Placement& placement,
    const Training& training) {
  constexpr const char* kOp = "fc_softmax_loss";
  const double rate = training.sample_rate;
  const Counts counts = rate < 1 ? training.counts : Counts();
  Call call = accept(kOp, input, weight, bias, given, placement, true, [&](Call& call) {
    Options& options = call.options;
    check_ids(kOp, "target", input, target, /*is_list=*/false);
    check_class_weight(kOp, input, given.class_weight, options.total_classes);
    TORCH_CHECK(rate > 0 && rate <= 1, kOp, ": expected sample_rate to be in (0, 1], but got ",
                rate);
    options.sample_rate = rate;
    options.corrects_sample = counts.by_class.has_value();
    if (options.corrects_sample) check_counts(counts, weight);
    options.sparse = training.sparse;
    options.needs_correct = training.needs_correct;
  });
  plan_schedule(Group(placement.group), weight, call);
  const Options& options = call.options;
  const int64_t classes = weight.sym_size(0).guard_int(__FILE__, __LINE__);
  const c10::SymInt columns =
      rate < 1 ? sample_capacity(call.swept_rows, classes, options) : classes;
  const c10::SymInt kept_bytes =
      options.block_rows > 0
          ? 0
          : Sweep::on(weight.device()).kept_bytes(call.swept_rows, columns, weight, options);
  static const InternalOp<decltype(loss_forward)> op("fc_softmax_forward");
  const std::vector<at::Tensor> outputs =
      op.on(placement.group)
          .call(call.input, weight, bias, dense_as(flatten_rows(target, 0), at::kLong),
                given.class_weight, placement.shard,
                rate < 1 ? MaybeTensor(draw_seed(weight)) : std::nullopt, placement.group,
                call.rank_rows, kept_bytes, options.reals(), options.integers(), call.margins,
                counts.by_class, counts.steps);
  const bool per_row = options.reduction == LossReduction::None;
  return {per_row ? unflatten_rows(outputs[kLoss], input) : outputs[kLoss],
          unflatten_rows(outputs[kCorrect], input)};
}

at::Tensor whole_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                      const MaybeTensor& bias, const MaybeTensor& class_weight,
                      std::string_view reduction, int64_t ignore_index, double label_smoothing,
                      double z_loss, std::optional<double> softcap,
                      std::optional<double> cosine_scale, double arc_margin, double cos_margin,
                      std::optional<double> workspace_mib, double temperature,
                      const MaybeTensor& cosine_scale_tensor, const MaybeTensor& arc_margin_tensor,
                      const MaybeTensor& cos_margin_tensor) {
  return fc_softmax_loss(input, weight, target, bias,
                         {class_weight, std::string(reduction), ignore_index, label_smoothing,
                          z_loss, softcap, cosine_scale, arc_margin, cos_margin, workspace_mib,
                          temperature, cosine_scale_tensor, arc_margin_tensor, cos_margin_tensor});
}

std::tuple<at::Tensor, at::Tensor> sharded_loss(
    const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
    const MaybeTensor& bias, const MaybeTensor& class_weight, std::string_view reduction,
    int64_t ignore_index, double label_smoothing, double z_loss, std::optional<double> softcap,
    std::optional<double> cosine_scale, double arc_margin, double cos_margin,
    std::optional<double> workspace_mib, const at::Tensor& shard, int64_t num_classes,
    std::string_view group, bool replicated_input, bool verify_replicas,
    std::optional<int64_t> max_rows, double sample_rate, double temperature,
    const MaybeTensor& cosine_scale_tensor, const MaybeTensor& arc_margin_tensor,
    const MaybeTensor& cos_margin_tensor, const MaybeTensor& class_counts,
    const MaybeTensor& counted_steps, bool sparse, bool needs_correct) {
  return loss_and_correct(input, weight, target, bias,
                          {class_weight, std::string(reduction), ignore_index, label_smoothing,
                           z_loss, softcap, cosine_scale, arc_margin, cos_margin, workspace_mib,
                           temperature, cosine_scale_tensor, arc_margin_tensor, cos_margin_tensor},
                          {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
                          {sample_rate, {class_counts, counted_steps}, sparse, needs_correct});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Stored programs omit a default, so workspace_mib's stays the one that they were made with.
  library.def(
      "fc_softmax_loss(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, "
      "Tensor? class_weight=None, str reduction='mean', int ignore_index=-100, "
      "float label_smoothing=0., float z_loss=0., float? softcap=None, float? cosine_scale=None, "
      "float arc_margin=0., float cos_margin=0., float? workspace_mib=2048., "
      "float temperature=1., Tensor? cosine_scale_tensor=None, Tensor? arc_margin_tensor=None, "
      "Tensor? cos_margin_tensor=None) -> Tensor",
      TORCH_FN(whole_loss));
  define_sharded_op(
      library,
      "sharded_fc_softmax_loss(Tensor input, Tensor weight, Tensor target, Tensor? bias, "
      "Tensor? class_weight, str reduction, int ignore_index, float label_smoothing, float z_loss, "
      "float? softcap, float? cosine_scale, float arc_margin, float cos_margin, "
      "float? workspace_mib, Tensor shard, int num_classes, str group, bool replicated_input, "
      "bool verify_replicas, int? max_rows, float sample_rate, float temperature=1., "
      "Tensor? cosine_scale_tensor=None, Tensor? arc_margin_tensor=None, "
      "Tensor? cos_margin_tensor=None, Tensor? class_counts=None, Tensor? counted_steps=None, "
      "bool sparse=False, bool needs_correct=True) -> (Tensor loss, Tensor correct)",
      TORCH_FN(sharded_loss));
}

}  // namespace fc_softmax

at::Tensor fc_softmax_loss(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const std::optional<at::Tensor>& bias,
                           const FCSoftmaxOptions& options) {
  return std::get<0>(fc_softmax::loss_and_correct(input, weight, target, bias, options, {}, {}));
}

}  // namespace torch_ext

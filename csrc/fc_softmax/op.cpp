// The public ops: they check a call on all ranks, flatten its rows, and run the internal ops.
#include <ATen/ops/rand.h>
#include <torch/library.h>

#include "core/needs_autograd.h"
#include "fc_softmax/checks.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/loss.h"
#include "fc_softmax/topk.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

// Where a head's classes are. The default is a whole layer in one process.
struct Placement {
  MaybeTensor shard;
  std::optional<int64_t> total_classes;
  std::string_view group;
  bool replicated_input = false;
  bool verify_replicas = false;
  std::optional<int64_t> max_rows;
};

// A call that all ranks have accepted.
struct Call {
  Options options;
  at::Tensor input;  // [rows, features]
  c10::SymInt rank_rows;
  c10::SymInt swept_rows;
};

// `finish` makes the op's own checks and settings.
Call accept(const char* op, const at::Tensor& input, const at::Tensor& weight,
            const MaybeTensor& bias, const FCSoftmaxOptions& given, const Placement& placement,
            c10::function_ref<void(Options&)> finish) {
  const Group group(placement.group);
  Declaration declaration{op, {}, weight, placement.shard.value_or(at::Tensor())};
  Options& options = declaration.options;
  const auto place = [&] {
    options.total_classes = placement.total_classes
                                ? *placement.total_classes
                                : weight.sym_size(0).guard_int(__FILE__, __LINE__);
    options.replicated_input = placement.replicated_input;
    options.verify_replicas = placement.verify_replicas;
    options.static_rows = placement.max_rows.has_value();
  };
  Call call;
  try {
    const ScalarType gemm_dtype = check_layer(op, input, weight, bias);
    options = parse_options(op, given, bias.has_value());
    options.gemm_dtype = gemm_dtype;
    place();
    const int64_t classes = classes_of(group.rank(), group.size(), options.total_classes).size();
    TORCH_CHECK(weight.sym_size(0) == classes,
                "DistributedFCSoftmax: expected this rank's weight to have ", classes, " of the ",
                options.total_classes, " classes, but got ", weight.sym_size(0),
                ". head.load_state_dict takes a whole layer, and keeps this rank's part");
    call.input = input.dim() == 2   ? input
                 : input.dim() == 1 ? input.unsqueeze(0)
                                    : input.flatten(0, -2);
    call.rank_rows = call.input.sym_size(0);
    if (placement.max_rows) {
      TORCH_SYM_CHECK(call.rank_rows.sym_le(*placement.max_rows), op,
                      ": expected at most max_rows=", *placement.max_rows, " rows, but got ",
                      call.rank_rows);
    }
    finish(options);
  } catch (const c10::Error& error) {
    if (group.size() == 1) throw;
    declaration.mistake = error.what_without_backtrace();
    place();
    agree(group, declaration);  // raises
  }

  if (group.size() > 1 && !placement.max_rows) {
    declaration.rows = call.rank_rows.guard_int(__FILE__, __LINE__);
    const Agreement agreement = agree(group, declaration);
    call.rank_rows = agreement.max_rows;
    if (agreement.input_grad && !options.any_grad()) {
      call.input = call.input.detach().requires_grad_();
    }
    options.input_grad = agreement.input_grad;
  } else if (gathers_rows(group, options)) {
    call.rank_rows = *placement.max_rows;
    options.input_grad = options.any_grad();  // there is no asking whether another rank needs it
  }
  call.swept_rows = call.rank_rows * (gathers_rows(group, options) ? group.size() : 1);
  call.options = options;
  return call;
}

std::tuple<at::Tensor, at::Tensor> loss_and_correct(
    const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
    const MaybeTensor& bias, const FCSoftmaxOptions& given, const Placement& placement,
    double sample_rate) {
  constexpr const char* kOp = "fc_softmax_loss";
  if (needs_autograd(input) || needs_autograd(weight) || (bias && needs_autograd(*bias))) {
    refuse_torch_func(placement.shard ? "DistributedFCSoftmax (fc_softmax_loss)" : kOp);
  }
  const Call call = accept(kOp, input, weight, bias, given, placement, [&](Options& options) {
    check_target(kOp, input, target, given.class_weight, options.total_classes);
    TORCH_CHECK(sample_rate > 0 && sample_rate <= 1, kOp,
                ": expected sample_rate to be in (0, 1], but got ", sample_rate);
    options.sample_rate = sample_rate;
    const bool grad_mode = c10::GradMode::is_enabled();
    options.input_grad = grad_mode && input.requires_grad();
    options.weight_grad = grad_mode && weight.requires_grad();
    options.bias_grad = grad_mode && bias && bias->requires_grad();
  });
  const Options& options = call.options;
  const int64_t own_classes = weight.sym_size(0).guard_int(__FILE__, __LINE__);
  c10::SymInt classes = own_classes;
  MaybeTensor noise;
  if (sample_rate < 1) {
    // Drawn out here, where compilers and activation checkpointing see that it is random.
    // Every rank draws as much, so that random streams which are in step stay so.
    const int64_t widest = ceil_div(options.total_classes, Group(placement.group).size());
    noise = at::rand({widest}, weight.options().dtype(at::kFloat)).narrow(0, 0, own_classes);
    classes = sample_capacity(call.swept_rows, own_classes, options);
  }
  static const InternalOp<decltype(loss_forward)> op("fc_softmax_forward");
  const std::vector<at::Tensor> outputs =
      op.on(placement.group)
          .call(call.input, weight, bias,
                dense_as(target.dim() == 1 ? target : target.flatten(), at::kLong),
                given.class_weight, placement.shard, noise, placement.group, call.rank_rows,
                Sweep::on(weight.device()).kept_bytes(call.swept_rows, classes, weight, options),
                options.reals(), options.integers());
  const auto shaped = [&](const at::Tensor& rows) {
    return target.dim() == 1 ? rows : rows.view_symint(target.sym_sizes());
  };
  return {options.reduction == LossReduction::None ? shaped(outputs[kLoss]) : outputs[kLoss],
          shaped(outputs[kCorrect])};
}

at::Tensor whole_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                      const MaybeTensor& bias, const MaybeTensor& class_weight,
                      std::string_view reduction, int64_t ignore_index, double label_smoothing,
                      double z_loss, std::optional<double> softcap,
                      std::optional<double> cosine_scale, double arc_margin, double cos_margin,
                      double workspace_mib) {
  return std::get<0>(
      loss_and_correct(input, weight, target, bias,
                       {class_weight, std::string(reduction), ignore_index, label_smoothing, z_loss,
                        softcap, cosine_scale, arc_margin, cos_margin, workspace_mib},
                       {}, 1));
}

std::tuple<at::Tensor, at::Tensor> sharded_loss(
    const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
    const MaybeTensor& bias, const MaybeTensor& class_weight, std::string_view reduction,
    int64_t ignore_index, double label_smoothing, double z_loss, std::optional<double> softcap,
    std::optional<double> cosine_scale, double arc_margin, double cos_margin, double workspace_mib,
    const at::Tensor& shard, int64_t num_classes, std::string_view group, bool replicated_input,
    bool verify_replicas, std::optional<int64_t> max_rows, double sample_rate) {
  return loss_and_correct(input, weight, target, bias,
                          {class_weight, std::string(reduction), ignore_index, label_smoothing,
                           z_loss, softcap, cosine_scale, arc_margin, cos_margin, workspace_mib},
                          {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
                          sample_rate);
}

std::tuple<at::Tensor, at::Tensor> sharded_topk(
    const at::Tensor& input, const at::Tensor& weight, int64_t k, const MaybeTensor& bias,
    std::optional<double> softcap, std::optional<double> cosine_scale, double workspace_mib,
    const at::Tensor& shard, int64_t num_classes, std::string_view group, bool replicated_input,
    bool verify_replicas, std::optional<int64_t> max_rows) {
  const Call call =
      accept("topk", input, weight, bias,
             {.softcap = softcap, .cosine_scale = cosine_scale, .workspace_mib = workspace_mib},
             {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
             [&](Options& options) {
               TORCH_CHECK(k >= 1 && k <= num_classes, "topk: expected k in [1, ", num_classes,
                           "], but got ", k);
               options.best_count = k;
             });
  static const InternalOp<decltype(topk)> op("fc_topk");
  const auto [log_probs, classes] =
      op.on(group).call(call.input, weight, bias, shard, group, call.rank_rows,
                        call.options.reals(), call.options.integers());
  if (input.dim() == 2) return {log_probs, classes};
  std::vector<c10::SymInt> shape = input.sym_sizes().vec();
  shape.back() = k;
  return {log_probs.view_symint(shape), classes.view_symint(shape)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const auto define = [&](const char* schema, auto function) {
    // Conservative analysis keeps TorchScript from dropping or reordering the collectives inside.
    library.def(torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE), function);
  };
  library.def(
      "fc_softmax_loss(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, "
      "Tensor? class_weight=None, str reduction='mean', int ignore_index=-100, "
      "float label_smoothing=0., float z_loss=0., float? softcap=None, float? cosine_scale=None, "
      "float arc_margin=0., float cos_margin=0., float workspace_mib=2048.) -> Tensor",
      TORCH_FN(whole_loss));
  define(
      "sharded_fc_softmax_loss(Tensor input, Tensor weight, Tensor target, Tensor? bias, "
      "Tensor? class_weight, str reduction, int ignore_index, float label_smoothing, float z_loss, "
      "float? softcap, float? cosine_scale, float arc_margin, float cos_margin, "
      "float workspace_mib, Tensor shard, int num_classes, str group, bool replicated_input, "
      "bool verify_replicas, int? max_rows, float sample_rate) -> (Tensor loss, Tensor correct)",
      TORCH_FN(sharded_loss));
  define(
      "sharded_fc_topk(Tensor input, Tensor weight, int k, Tensor? bias, float? softcap, "
      "float? cosine_scale, float workspace_mib, Tensor shard, int num_classes, str group, "
      "bool replicated_input, bool verify_replicas, int? max_rows) "
      "-> (Tensor log_probs, Tensor classes)",
      TORCH_FN(sharded_topk));
}

}  // namespace fc_softmax

at::Tensor fc_softmax_loss(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const std::optional<at::Tensor>& bias,
                           const FCSoftmaxOptions& options) {
  return std::get<0>(fc_softmax::loss_and_correct(input, weight, target, bias, options, {}, 1));
}

}  // namespace torch_ext

#include "fc_softmax/checks.h"

#include <ATen/autocast_mode.h>

#include <numbers>

namespace torch_ext::fc_softmax {
namespace {

void check_floating(const char* op, const char* name, const at::Tensor& tensor,
                    const at::Tensor& input) {
  const ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      op, ": expected ", name, " to be float32, float64, bfloat16 or float16, but got ", dtype);
  TORCH_CHECK(tensor.device() == input.device(), op, ": expected ", name, " on input's device, ",
              input.device(), ", but got ", tensor.device());
}

}  // namespace

Options parse_options(const char* op, const FCSoftmaxOptions& given, bool has_bias) {
  const auto check = [&](const char* name, double value, bool valid, const char* expected) {
    TORCH_CHECK(valid && std::isfinite(value), op, ": expected ", name, " to be ", expected,
                ", but got ", value);
    return value;
  };
  const auto positive = [&](const char* name, std::optional<double> value) {
    return value ? check(name, *value, *value > 0, "positive, or None") : 0;
  };
  const double smoothing = given.label_smoothing;
  const double arc = given.arc_margin;
  Options options;
  options.formula = {
      check("label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1, "in [0, 1]"),
      check("z_loss", given.z_loss, given.z_loss >= 0, "zero or more"),
      positive("softcap", given.softcap),
      positive("cosine_scale", given.cosine_scale),
      check("arc_margin", arc, arc >= 0 && arc <= std::numbers::pi / 2, "in [0, pi / 2]"),
      check("cos_margin", given.cos_margin, true, "finite")};
  TORCH_CHECK(given.cosine_scale || (arc == 0 && given.cos_margin == 0), op,
              ": arc_margin and cos_margin need cosine_scale, but it is None");
  TORCH_CHECK(!given.cosine_scale || !has_bias, op, ": cosine_scale cannot be used with a bias");
  TORCH_CHECK(!given.cosine_scale || !given.softcap, op,
              ": cosine_scale cannot be used with a softcap");

  constexpr double kUnlimitedMib = 1e12;
  const double mib = std::min(given.workspace_mib, kUnlimitedMib);
  options.workspace_bytes = check("workspace_mib", mib, mib >= 0, "zero or more") * (1 << 20);
  options.ignore_index = given.ignore_index;
  const std::string& name = given.reduction;
  TORCH_CHECK(name == "mean" || name == "sum" || name == "none", op,
              R"(: expected reduction to be "mean", "sum" or "none", but got ")", name, '"');
  options.reduction = name == "mean"  ? LossReduction::Mean
                      : name == "sum" ? LossReduction::Sum
                                      : LossReduction::None;
  return options;
}

ScalarType check_layer(const char* op, const at::Tensor& input, const at::Tensor& weight,
                       const MaybeTensor& bias) {
  TORCH_CHECK(weight.dim() == 2, op, ": expected weight of shape [classes, features], but got ",
              weight.sym_sizes());
  TORCH_CHECK(input.dim() >= 1 && input.sym_size(-1) == weight.sym_size(1), op,
              ": expected input of shape [..., ", weight.sym_size(1), "], but got ",
              input.sym_sizes());
  TORCH_CHECK(!bias || (bias->dim() == 1 && bias->sym_size(0) == weight.sym_size(0)), op,
              ": expected bias of shape [", weight.sym_size(0), "], but got ", bias->sym_sizes());

  const c10::DeviceType device = input.device().type();
  const bool autocast = !input.is_meta() && at::autocast::is_autocast_enabled(device);
  const auto gemm_dtype = [&](const char* name, const at::Tensor& tensor) {
    check_floating(op, name, tensor, input);
    const bool casts = autocast && tensor.scalar_type() != at::kDouble;
    return casts ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
  };
  const ScalarType dtype = gemm_dtype("input", input);
  const auto check_same = [&](const char* name, const at::Tensor& tensor) {
    TORCH_CHECK_TYPE(gemm_dtype(name, tensor) == dtype, op, ": expected ", name,
                     " to have input's dtype, ", input.scalar_type(), ", but got ",
                     tensor.scalar_type());
  };
  check_same("weight", weight);
  if (bias) check_same("bias", *bias);
  return dtype;
}

void check_target(const char* op, const at::Tensor& input, const at::Tensor& target,
                  const MaybeTensor& class_weight, int64_t total_classes) {
  TORCH_CHECK_TYPE(c10::isIntegralType(target.scalar_type(), /*includeBool=*/false), op,
                   ": expected target to hold integer class ids, but got ", target.scalar_type());
  const c10::SymIntArrayRef rows = input.sym_sizes().slice(0, input.dim() - 1);
  TORCH_CHECK(target.sym_sizes() == rows, op, ": expected target of shape ", rows, ", but got ",
              target.sym_sizes());
  TORCH_CHECK(target.device() == input.device(), op, ": expected target on input's device, ",
              input.device(), ", but got ", target.device());
  if (!class_weight) return;
  check_floating(op, "class_weight", *class_weight, input);
  TORCH_CHECK(class_weight->dim() == 1 && class_weight->sym_size(0) == total_classes, op,
              ": expected class_weight of shape [", total_classes, "], but got ",
              class_weight->sym_sizes());
  TORCH_CHECK(!class_weight->requires_grad() || !c10::GradMode::is_enabled(), op,
              ": class_weight gets no gradient, but it requires one");
}

}  // namespace torch_ext::fc_softmax

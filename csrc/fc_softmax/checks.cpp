#include "fc_softmax/checks.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_assert_async.h>

#include <numbers>

namespace torch_ext::fc_softmax {
namespace {

void check_floating(const char* op, const char* name, const at::Tensor& tensor,
                    const at::Tensor& input) {
  const ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(is_floating(dtype), op, ": expected ", name,
                   " to be float32, float64, bfloat16 or float16, but got ", dtype);
  TORCH_CHECK(tensor.device() == input.device(), op, ": expected ", name, " on input's device, ",
              input.device(), ", but got ", tensor.device());
}

c10::SymIntArrayRef rows_of(const at::Tensor& tensor) {
  return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

template <class A>
void check_margin_values(const char* op, const at::Tensor& margins, const TargetColumns& ids) {
  const auto* by_row = static_cast<const Margins<A>*>(margins.const_data_ptr());
  A scale = 0;
  for (int64_t row = 0, rows = margins.size(0); row < rows; ++row) {
    if (ids.is_ignored(row)) continue;
    const Margins<A>& given = by_row[row];
    TORCH_CHECK(given.is_valid(), op,
                ": expected cosine_scale to be positive, arc_margin in [-pi / 2, pi / 2] and "
                "cos_margin finite, but got ",
                given.scale, ", ", given.arc, " and ", given.cos);
    // Unlike hardware may round an optimizer's step differently.
    TORCH_CHECK(scale == 0 || std::abs(given.scale - scale) <= scale * A(1e-4), op,
                ": expected the same cosine_scale on all ranks, but got ", scale, " and ",
                given.scale);
    scale = given.scale;
  }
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
  const double temperature =
      check("temperature", given.temperature, given.temperature > 0, "positive");
  const double scale = given.cosine_scale_tensor ? 1 : positive("cosine_scale", given.cosine_scale);
  const double arc = given.arc_margin_tensor ? 0 : given.arc_margin;
  const double cos = given.cos_margin_tensor ? 0 : given.cos_margin;
  Options options;
  options.formula = {
      check("label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1, "in [0, 1]"),
      check("z_loss", given.z_loss, given.z_loss >= 0, "zero or more"),
      positive("softcap", given.softcap) / temperature,
      scale / temperature,
      check("arc_margin", arc, std::abs(arc) <= std::numbers::pi / 2, "in [-pi / 2, pi / 2]"),
      check("cos_margin", cos, true, "finite"),
      scale == 0 ? 1 / temperature : 1};
  options.has_margins =
      given.cosine_scale_tensor || given.arc_margin_tensor || given.cos_margin_tensor;
  TORCH_CHECK(scale != 0 || (arc == 0 && cos == 0 && !options.has_margins), op,
              ": arc_margin and cos_margin need cosine_scale, but it is None");
  TORCH_CHECK(scale == 0 || !has_bias, op, ": cosine_scale cannot be used with a bias");
  TORCH_CHECK(scale == 0 || !given.softcap, op, ": cosine_scale cannot be used with a softcap");
  if (options.has_margins) {  // the numbers join the tensors, in which the ranks may differ
    options.formula.cosine_scale = 1;
    options.formula.arc_margin = options.formula.cos_margin = 0;
  }

  constexpr double kDefaultMib = 2048;
  constexpr double kUnlimitedMib = 1e12;
  const double mib = std::min(given.workspace_mib.value_or(kDefaultMib), kUnlimitedMib);
  options.workspace_bytes = check("workspace_mib", mib, mib >= 0, "zero or more") * (1 << 20);
  options.default_workspace = !given.workspace_mib;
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

void check_ids(const char* op, const char* name, const at::Tensor& input, const at::Tensor& ids,
               bool is_list) {
  TORCH_CHECK_TYPE(c10::isIntegralType(ids.scalar_type(), /*includeBool=*/false), op, ": expected ",
                   name, " to hold integer class ids, but got ", ids.scalar_type());
  const c10::SymIntArrayRef rows = rows_of(input);
  TORCH_CHECK(is_list ? ids.dim() > 0 && rows_of(ids) == rows : ids.sym_sizes() == rows, op,
              ": expected ", name, " of shape ", rows, is_list ? " and one more dimension" : "",
              ", but got ", ids.sym_sizes());
  TORCH_CHECK(ids.device() == input.device(), op, ": expected ", name, " on input's device, ",
              input.device(), ", but got ", ids.device());
}

bool check_margin(const char* op, const char* name, const at::Tensor& margin,
                  const at::Tensor& input, bool may_vary) {
  // As in PyTorch's own ops, a CPU scalar goes with any device.
  check_floating(op, name, margin, margin.dim() == 0 && margin.is_cpu() ? margin : input);
  const bool is_single = margin.dim() == 0 || (margin.dim() == 1 && margin.sym_size(0) == 1);
  const bool varies = may_vary && margin.dim() > 0 && margin.sym_sizes() == rows_of(input);
  TORCH_CHECK(is_single || varies, op, ": expected ", name, " to be a scalar",
              may_vary ? c10::str(" or of shape ", rows_of(input)) : "", ", but got shape ",
              margin.sym_sizes());
  // On a rank that has one row, shape [1] may be either. A Parameter is the same on all ranks.
  return is_single && (!varies || margin.is_leaf());
}

void check_rows(const char* op, const Batch& batch, const Options& options) {
  const int64_t classes = options.total_classes;
  if (batch.lists.defined()) {
    const at::Tensor& lists = batch.lists;
    const at::Tensor valid =
        lists.ge(0).logical_and_(lists.lt(classes)).logical_or_(lists.eq(kNoClass));
    if (!lists.is_cpu()) {
      at::_assert_async(valid.all(), c10::str(op, ": a listed id is not a class id"));
    } else {
      const bool are_wanted = !batch.has_targets && options.best_count == 0;
      TORCH_CHECK_INDEX(valid.all().item<bool>(), op, ": expected ", are_wanted ? "ids" : "exclude",
                        " to hold class ids in [0, ", classes, ") or ",
                        are_wanted ? "ignore_index" : "negative padding", ", but got ",
                        lists.masked_select(valid.logical_not())[0].item<int64_t>());
    }
  }
  if (!batch.input.is_cpu()) return;
  const TargetColumns ids{static_cast<const int64_t*>(data_or_null(batch.targets)),
                          options.ignore_index, classes};
  for (int64_t row = 0, rows = batch.input.size(0); batch.has_targets && row < rows; ++row) {
    TORCH_CHECK_INDEX(ids.is_valid(row), op, ": expected target to hold class ids in [0, ", classes,
                      ") or ignore_index (", options.ignore_index, "), but got ", ids.targets[row]);
  }
  if (!batch.margins.defined()) return;
  batch.margins.scalar_type() == at::kDouble ? check_margin_values<double>(op, batch.margins, ids)
                                             : check_margin_values<float>(op, batch.margins, ids);
}

void check_class_weight(const char* op, const at::Tensor& input, const MaybeTensor& class_weight,
                        int64_t total_classes) {
  if (!class_weight) return;
  check_floating(op, "class_weight", *class_weight, input);
  TORCH_CHECK(class_weight->dim() == 1 && class_weight->sym_size(0) == total_classes, op,
              ": expected class_weight of shape [", total_classes, "], but got ",
              class_weight->sym_sizes());
  TORCH_CHECK(!class_weight->requires_grad() || !c10::GradMode::is_enabled(), op,
              ": class_weight gets no gradient, but it requires one");
}

}  // namespace torch_ext::fc_softmax

#include "fc_softmax/call.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include "core/needs_autograd.h"
#include "fc_softmax/checks.h"

namespace torch_ext::fc_softmax {
namespace {

// Of ordinary ops, so that autograd takes each gradient back to its tensor.
at::Tensor stack_margins(const char* op, const at::Tensor& input, const c10::SymInt& rows,
                         const FCSoftmaxOptions& given, Options& options) {
  const auto wide = input.options().dtype(options.accumulator_dtype());
  const auto column = [&](const char* name, const MaybeTensor& tensor, double number,
                          bool is_scale) {
    if (!tensor) return at::constant_pad_nd_symint(at::full({1}, number, wide), {rows, 0});
    const bool is_scalar = check_margin(op, name, *tensor, input, /*may_vary=*/!is_scale);
    if (is_scalar && !is_scale && needs_autograd(*tensor)) ++options.learned_scalar_margins;
    at::Tensor values = tensor->to(wide, /*non_blocking=*/input.is_cuda()).flatten();
    if (is_scale) values = values.div(given.temperature);
    return is_scalar ? at::constant_pad_nd_symint(values, {rows, 0})
                     : at::constant_pad_nd(values, {0, 1});
  };
  const double scale = given.cosine_scale.value_or(1) / given.temperature;
  return at::stack({column("cosine_scale", given.cosine_scale_tensor, scale, true),
                    column("arc_margin", given.arc_margin_tensor, given.arc_margin, false),
                    column("cos_margin", given.cos_margin_tensor, given.cos_margin, false)},
                   1);
}

void find_wanted_grads(const at::Tensor& weight, const MaybeTensor& bias,
                       const FCSoftmaxOptions& given, Call& call) {
  const auto wants = [](const MaybeTensor& tensor) {
    return tensor && c10::GradMode::is_enabled() && tensor->requires_grad();
  };
  Options& options = call.options;
  options.scale_grad = wants(given.cosine_scale_tensor);
  options.input_grad = wants(call.input) || options.scale_grad;
  options.weight_grad = wants(weight);
  options.bias_grad = wants(bias);
  options.margins_grad = wants(call.margins);
}

// Takes on what the other ranks need of this one.
void join(const Group& group, Declaration& declaration, Call& call) {
  Options& options = call.options;
  declaration.options = options;
  declaration.rows = call.rank_rows.guard_int(__FILE__, __LINE__);
  if (call.lists) declaration.list_size = call.lists->sym_size(1).guard_int(__FILE__, __LINE__);
  call.agreed = agree(group, declaration);
  call.rank_rows = call.agreed.max_rows;
  if (call.agreed.input_grad && !options.any_grad()) {
    call.input = call.input.detach().requires_grad_();
  }
  options.input_grad = call.agreed.input_grad;
  options.margins_grad = call.agreed.margins_grad;
  if (const int64_t missing = call.agreed.list_size - declaration.list_size; missing > 0) {
    const auto ids = call.input.options().dtype(at::kLong);
    call.lists = call.lists ? at::constant_pad_nd(*call.lists, {0, missing}, kNoClass)
                            : at::full({declaration.rows, missing}, kNoClass, ids);
  }
}

}  // namespace

Call accept(const char* op, const at::Tensor& input, const at::Tensor& weight,
            const MaybeTensor& bias, const FCSoftmaxOptions& given, const Placement& placement,
            bool is_differentiable, c10::function_ref<void(Call&)> finish) {
  // Under a transform the ranks could not exchange a mistake.
  if (is_differentiable && any_needs_autograd({input, weight, bias, given.cosine_scale_tensor,
                                               given.arc_margin_tensor, given.cos_margin_tensor})) {
    refuse_torch_func(placement.shard ? c10::str("DistributedFCSoftmax (", op, ")").c_str() : op);
  }
  const Group group(placement.group);
  Declaration declaration{op, {}, weight, placement.shard.value_or(at::Tensor())};
  Call call;
  Options& options = call.options;
  const auto place = [&] {
    options.total_classes = placement.total_classes
                                ? *placement.total_classes
                                : weight.sym_size(0).guard_int(__FILE__, __LINE__);
    options.replicated_input = placement.replicated_input;
    options.verify_replicas = placement.verify_replicas;
    options.static_rows = placement.max_rows.has_value();
  };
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
    call.input = flatten_rows(input, 1);
    call.rank_rows = call.input.sym_size(0);
    if (placement.max_rows) {
      TORCH_SYM_CHECK(call.rank_rows.sym_le(*placement.max_rows), op,
                      ": expected at most max_rows=", *placement.max_rows, " rows, but got ",
                      call.rank_rows);
    }
    if (options.has_margins) {
      call.margins = stack_margins(op, input, call.rank_rows, given, options);
    }
    if (is_differentiable) find_wanted_grads(weight, bias, given, call);
    finish(call);
  } catch (const c10::Error& error) {
    if (group.size() == 1) throw;
    declaration.mistake = error.what_without_backtrace();
    place();
    declaration.options = options;
    agree(group, declaration);  // raises
  }

  if (group.size() > 1 && !placement.max_rows) {
    join(group, declaration, call);
  } else {
    if (gathers_rows(group, options)) {
      call.rank_rows = *placement.max_rows;
      // There is no asking whether another rank needs these.
      options.input_grad = options.any_grad();
      options.margins_grad = options.has_margins && options.any_grad();
    }
    call.agreed = Agreement::of(options);
  }
  options.has_lists = call.lists.has_value();
  call.swept_rows = call.rank_rows * (gathers_rows(group, options) ? group.size() : 1);
  call.planned_rows = call.swept_rows.maybe_as_int();
  // One rank's rows may be symbolic where another's are not.
  if (placement.max_rows && (group.size() > 1 || !call.planned_rows)) {
    call.planned_rows = *placement.max_rows * (gathers_rows(group, options) ? group.size() : 1);
  }
  return call;
}

at::Tensor flatten_rows(const at::Tensor& tensor, int64_t trailing) {
  const int64_t row_dims = tensor.dim() - trailing;
  return row_dims == 1   ? tensor
         : row_dims == 0 ? tensor.unsqueeze(0)
                         : tensor.flatten(0, row_dims - 1);
}

at::Tensor unflatten_rows(const at::Tensor& tensor, const at::Tensor& input) {
  if (input.dim() == 2) return tensor;
  std::vector<c10::SymInt> shape = input.sym_sizes().slice(0, input.dim() - 1).vec();
  if (tensor.dim() == 2) shape.push_back(tensor.sym_size(1));
  return tensor.view_symint(shape);
}

at::Tensor margins_by_row(const MaybeTensor& margins) {
  return margins ? margins->slice(0, 0, -1).add(margins->select(0, -1)).contiguous() : at::Tensor();
}

}  // namespace torch_ext::fc_softmax

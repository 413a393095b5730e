#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core/needs_autograd.h"
#include "scatter/op.h"

namespace torch_ext::scattering {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The arguments that have no gradient.
struct Placement {
  int64_t dim;
  Tensor index;
  c10::SymDimVector src_sizes;
  Mode mode;
  bool include_self;

  Placement with(Mode other) const { return {dim, index, src_sizes, other, true}; }
};

// What the gradient depends on. The op's backward says which tensors a mode needs.
struct Values {
  Tensor input, src, output;
};

std::optional<std::string_view> name_of(Mode mode) {
  constexpr std::array<std::optional<std::string_view>, 6> kNames{std::nullopt, "sum", "mean",
                                                                  "prod",       "max", "min"};
  return kNames[static_cast<size_t>(mode)];
}

Tensor call_forward(const Placement& placement, const Tensor& input, const Tensor& src) {
  return scatter(input, placement.dim, placement.index, src, name_of(placement.mode),
                 placement.include_self);
}

std::tuple<Tensor, Tensor> call_backward(const Placement& placement, const Tensor& grad,
                                         const Values& values, std::array<bool, 2> wanted) {
  const auto optional = [](const Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  };
  return scatter_backward(grad, placement.dim, placement.index, placement.src_sizes,
                          optional(values.input), optional(values.src), optional(values.output),
                          name_of(placement.mode), placement.include_self, wanted);
}

void save(AutogradContext* context, const Placement& placement, const Values& values) {
  const Mode mode = placement.mode;
  variable_list tensors{placement.index};
  if (gradient_needs_values(mode)) {
    tensors.insert(tensors.end(), {placement.include_self ? values.input : Tensor(), values.src,
                                   is_extreme(mode) ? values.output : Tensor()});
  }
  context->save_for_backward(std::move(tensors));
  // In one list, as each entry costs as much as a small kernel.
  c10::SmallVector<c10::SymInt, 8> numbers{placement.dim, static_cast<int64_t>(mode),
                                           placement.include_self ? 1 : 0};
  numbers.append(placement.src_sizes);
  context->saved_data["placement"] = c10::SymIntArrayRef(numbers);
  context->set_materialize_grads(false);
}

std::pair<Placement, Values> restore(AutogradContext* context) {
  const variable_list tensors = context->get_saved_variables();
  const std::vector<c10::SymInt> numbers = context->saved_data["placement"].toSymIntVector();
  return {{numbers[0].expect_int(),
           tensors[0],
           {numbers.begin() + 3, numbers.end()},
           static_cast<Mode>(numbers[1].expect_int()),
           numbers[2].expect_int() != 0},
          tensors.size() > 1 ? Values{tensors[1], tensors[2], tensors[3]} : Values{}};
}

struct Scatter : torch::autograd::Function<Scatter> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& src,
                        const Placement& placement) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    Tensor output = call_forward(placement, input, src);
    save(context, placement, {input, src, output});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(3);
    const auto [placement, values] = restore(context);
    const bool passes_through = placement.mode == Mode::Sum && placement.include_self;
    const std::array wanted{context->needs_input_grad(0) && !passes_through,
                            context->needs_input_grad(1)};
    Tensor grad_input, grad_src;
    if (wanted[0] || wanted[1]) {
      std::tie(grad_input, grad_src) = call_backward(placement, grads[0], values, wanted);
    }
    return {passes_through ? grads[0] : grad_input, grad_src, Tensor()};
  }
};

// Except in a product, each gradient is grad times a weight that is piecewise constant. So the
// gradient with respect to grad is a weighted scatter: for a replace, sum or mean, the op itself.
struct ScatterBackward : torch::autograd::Function<ScatterBackward> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& grad,
                               const Placement& placement, const Values& values,
                               std::array<bool, 2> wanted) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [grad_input, grad_src] = call_backward(placement, grad, values, wanted);
    save(context, placement, values);
    context->saved_data["sizes"] = grad.sym_sizes();
    context->saved_data["has_input"] = wanted[0];
    variable_list results;
    if (wanted[0]) results.push_back(grad_input);
    if (wanted[1]) results.push_back(grad_src);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const bool has_input = context->saved_data["has_input"].toBool();
    Tensor input = has_input ? grads[0] : Tensor();
    Tensor src = has_input && grads.size() == 1 ? Tensor() : grads.back();
    variable_list results(4);
    if (!input.defined() && !src.defined()) return results;

    const auto [placement, values] = restore(context);
    const Tensor zero = (input.defined() ? input : src).new_zeros({});
    if (!input.defined()) input = zero.expand_symint(context->saved_data["sizes"].toSymIntVector());
    if (!src.defined()) src = zero.expand_symint(placement.src_sizes);
    if (!is_extreme(placement.mode)) {
      results[0] = call_forward(placement, input, src);
      return results;
    }
    const auto [input_weights, src_weights] =
        call_backward(placement, at::ones_like(input), values, {true, true});
    const auto weigh = [](const Tensor& tensor, const Tensor& weights) {
      return at::where(weights.eq(0), 0, tensor).mul(weights);
    };
    results[0] = call_forward(placement.with(Mode::Sum), weigh(input, input_weights),
                              weigh(src, src_weights));
    return results;
  }
};

// A product's gradient, from ops that can be differentiated again. A value's gradient is grad times
// the other values: the factors that are not zero, times the other zeros. To first order those
// multiply to 1 if there is none, to their sum if there is one, and else to 0.
std::tuple<Tensor, Tensor> product_gradients(const Placement& placement, const Tensor& grad,
                                             const Values& values, std::array<bool, 2> wanted) {
  const Placement sum = placement.with(Mode::Sum);
  const auto gather = [&](const Tensor& slots) {
    return std::get<1>(call_backward(sum, slots, {}, {false, true}));
  };
  const Tensor ones = at::ones_like(grad);
  const Tensor input = placement.include_self ? values.input : ones;
  const Tensor src = at::where(gather(ones).eq(0), 1, values.src);  // unused elements may be NaN
  const auto fold = [&](const Placement& how, const auto& term) {
    return call_forward(how, term(input), term(src));
  };
  const auto factors = [](const Tensor& x) { return at::where(x.eq(0), 1, x); };
  const Tensor shares = grad.mul(fold(placement.with(Mode::Prod), factors));
  const Tensor zeros = fold(sum, [](const Tensor& x) { return x.eq(0).to(x.scalar_type()); });
  const Tensor zero_sum = fold(sum, [](const Tensor& x) { return at::where(x.eq(0), x, 0); });

  const auto gradient = [&](const Tensor& x, const auto& from_slot) {
    const Tensor others = from_slot(zeros).sub(x.eq(0).to(x.scalar_type()));
    const Tensor other_sum = from_slot(zero_sum).sub(at::where(x.eq(0), x, 0));
    const Tensor other_zeros = at::where(others.eq(0), 1, at::where(others.eq(1), other_sum, 0));
    return from_slot(shares).div(factors(x)).mul(other_zeros);
  };
  Tensor grad_input;
  if (wanted[0]) {
    grad_input = placement.include_self
                     ? gradient(input, [](const Tensor& slots) { return slots; })
                     : call_forward(placement.with(Mode::Replace), grad, at::zeros_like(src));
  }
  return {grad_input, wanted[1] ? gradient(src, gather) : Tensor()};
}

Tensor forward_with_autograd(const Tensor& input, int64_t dim, const Tensor& index,
                             const Tensor& src, std::optional<std::string_view> reduce,
                             bool include_self) {
  if (needs_autograd(input) || needs_autograd(src)) {
    refuse_torch_func("scatter");
    return Scatter::apply(input, src,
                          Placement{dim, index, c10::SymDimVector(src.sym_sizes()),
                                    parse_mode(reduce), include_self});
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  return scatter(input, dim, index, src, reduce, include_self);
}

std::tuple<Tensor, Tensor> backward_with_autograd(
    const Tensor& grad, int64_t dim, const Tensor& index, c10::SymIntArrayRef src_sizes,
    const std::optional<Tensor>& input, const std::optional<Tensor>& src,
    const std::optional<Tensor>& output, std::optional<std::string_view> reduce, bool include_self,
    std::array<bool, 2> wanted) {
  const Mode mode = parse_mode(reduce);
  const bool records =
      needs_autograd(grad) || (mode == Mode::Prod && any_needs_autograd({input, src}));
  if (!records || !(wanted[0] || wanted[1])) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return scatter_backward(grad, dim, index, src_sizes, input, src, output, reduce, include_self,
                            wanted);
  }

  const Placement placement{dim, index, c10::SymDimVector(src_sizes), mode, include_self};
  const auto value = [&](const std::optional<Tensor>& tensor) {
    return !tensor ? Tensor() : mode == Mode::Prod ? *tensor : tensor->detach();
  };
  const Values values{value(input), value(src), value(output)};
  if (mode == Mode::Prod) return product_gradients(placement, grad, values, wanted);
  refuse_torch_func("scatter");
  const variable_list results = ScatterBackward::apply(grad, placement, values, wanted);
  return {wanted[0] ? results.front() : Tensor(), wanted[1] ? results.back() : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  library.impl("scatter", TORCH_FN(forward_with_autograd));
  library.impl("_scatter_backward", TORCH_FN(backward_with_autograd));
}

}  // namespace torch_ext::scattering

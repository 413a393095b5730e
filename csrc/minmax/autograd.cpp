#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core/needs_autograd.h"
#include "minmax/op.h"

namespace torch_ext::minmax {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Wanted = std::array<bool, 2>;

// dx = sum_to_size(share_x * grad), where share_x is 0, 1/2 or 1; dy likewise.
struct Extremum : torch::autograd::Function<Extremum> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& y, bool maximum,
                        bool split_ties) {
    context->save_for_backward({x, y});
    context->saved_data["rule"] = std::tuple(maximum, split_ties);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call_forward(x, y, maximum, split_ties);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [maximum, split_ties] = context->saved_data["rule"].to<std::tuple<bool, bool>>();
    const Wanted wanted{context->needs_input_grad(0), context->needs_input_grad(1)};
    variable_list found = call_backward(saved[0], saved[1], grads[0], maximum, split_ties, wanted);
    variable_list input_grads(4);
    if (wanted[0]) input_grads[0] = std::move(found.front());
    if (wanted[1]) input_grads[1] = std::move(found.back());
    return input_grads;
  }
};

// dgrad = share_x * ddx + share_y * ddy. The shares are constant in x and y.
struct ExtremumBackward : torch::autograd::Function<ExtremumBackward> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& y,
                               const Tensor& grad, bool maximum, bool split_ties, Wanted wanted) {
    context->save_for_backward({x, y});
    context->saved_data["rule"] = std::tuple(maximum, split_ties, wanted[0], wanted[1]);
    context->saved_data["sizes"] = grad.sym_sizes();
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call_backward(x, y, grad, maximum, split_ties, wanted);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list input_grads(6);
    if (!context->needs_input_grad(2)) return input_grads;
    const variable_list saved = context->get_saved_variables();
    const auto [maximum, split_ties, has_dx, has_dy] =
        context->saved_data["rule"].to<std::tuple<bool, bool, bool, bool>>();
    const std::vector<c10::SymInt> sizes = context->saved_data["sizes"].toSymIntVector();
    const Tensor one = saved[0].new_ones({}, result_options(saved[0], saved[1]));
    // Expanded, a CPU scalar would no longer go with a GPU's tensors. fill_() takes it by value.
    const auto full = [&](const Tensor& tensor) {
      const Tensor values = tensor.detach();
      return (is_cpu_scalar(values) ? one.new_empty({}).fill_(values) : values)
          .expand_symint(sizes);
    };
    const variable_list shares =
        call_backward(full(saved[0]), full(saved[1]), one.expand_symint(sizes), maximum, split_ties,
                      {has_dx, has_dy});
    Tensor& sum = input_grads[2];
    for (size_t side = 0; side < shares.size(); ++side) {
      const Tensor term = shares[side].mul(grads[side]).where(shares[side].ne(0), 0);
      sum = sum.defined() ? sum.add(term) : term;
    }
    return input_grads;
  }
};

Tensor forward_with_autograd(const Tensor& x, const Tensor& y, bool maximum, bool split_ties) {
  return with_autograd<Extremum, call_forward>(maximum ? "maximum" : "minimum", x, y, maximum,
                                               split_ties);
}

variable_list backward_with_autograd(const Tensor& x, const Tensor& y, const Tensor& grad,
                                     bool maximum, bool split_ties, Wanted wanted) {
  return with_autograd<ExtremumBackward, call_backward>(maximum ? "maximum_grad" : "minimum_grad",
                                                        x, y, grad, maximum, split_ties, wanted);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  library.impl("_extremum", TORCH_FN(forward_with_autograd));
  library.impl("_extremum_backward", TORCH_FN(backward_with_autograd));
}

}  // namespace torch_ext::minmax

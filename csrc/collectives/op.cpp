// The ops and their gradients. The objective is the sum of all ranks' losses.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <torch_ext/collectives.h>

#include <string>
#include <vector>

#include "collectives/group.h"
#include "core/dispatcher.h"

namespace torch_ext {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor all_to_all(const at::Tensor& input, std::string_view group) {
  static const auto handle = find_op<decltype(all_to_all)>("torch_ext::_all_to_all");
  return handle.call(input, group);
}

// Row r of the result is grad times the product of the other rows. No division, so zeros are safe.
at::Tensor product_gradient(const at::Tensor& stack, const at::Tensor& grad) {
  const at::ScalarType wide = c10::promoteTypes(stack.scalar_type(), at::kFloat);
  const std::vector<at::Tensor> rows = stack.to(wide).unbind();
  std::vector<at::Tensor> gradients{grad.to(wide)};
  for (size_t rank = 1; rank < rows.size(); ++rank) {
    gradients.push_back(gradients.back().mul(rows[rank - 1]));
  }
  at::Tensor later;
  for (size_t rank = rows.size() - 1; rank > 0; --rank) {
    later = later.defined() ? later.mul(rows[rank]) : rows[rank];
    gradients[rank - 1] = gradients[rank - 1].mul(later);
  }
  return at::stack(gradients).to(stack.scalar_type());
}

// The first row that holds the extreme, or NaN, gets grad.
at::Tensor extreme_gradient(const at::Tensor& stack, const at::Tensor& grad, Reduction reduction) {
  const at::Tensor values = stack.detach();
  const at::Tensor winner =
      std::get<1>(reduction == Reduction::Max ? values.max(0) : values.min(0));
  const at::Tensor ranks = at::arange(stack.size(0), winner.options()).unsqueeze(1);
  return at::where(winner.eq(ranks), grad, 0);
}

// For prod, max and min, a rank's gradient depends on the others' inputs. Each rank works out all
// gradients for the block whose `grad` it holds, so traffic does not grow with the group.
at::Tensor blockwise_gradient(const at::Tensor& input, const at::Tensor& grad, Reduction reduction,
                              const std::string& group) {
  const at::Tensor row = grad.flatten();
  const at::Tensor stack =
      all_to_all(input.reshape_symint({Group(group).size(), row.sym_numel()}), group);
  const at::Tensor gradients = reduction == Reduction::Prod
                                   ? product_gradient(stack, row)
                                   : extreme_gradient(stack, row, reduction);
  return all_to_all(gradients, group).reshape_symint(input.sym_sizes());
}

bool is_linear(Reduction reduction) {
  return reduction == Reduction::Sum || reduction == Reduction::Mean;
}

// What backward needs. The input is kept only where the gradient depends on it.
struct Saved {
  static void save(AutogradContext* context, const at::Tensor& input, Reduction reduction,
                   std::string_view group) {
    context->saved_data["reduction"] = static_cast<int64_t>(reduction);
    context->saved_data["group"] = std::string(group);
    if (!is_linear(reduction)) context->save_for_backward({input});
  }

  explicit Saved(AutogradContext* context)
      : reduction(static_cast<Reduction>(context->saved_data["reduction"].toInt())),
        group(context->saved_data["group"].toStringRef()),
        input(is_linear(reduction) ? at::Tensor() : context->get_saved_variables()[0]) {}

  Reduction reduction;
  std::string group;
  at::Tensor input;
};

struct ReduceScatter : torch::autograd::Function<ReduceScatter> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, std::string_view op,
                            std::string_view group) {
    Saved::save(context, input, parse_reduction("reduce_scatter", "op", op), group);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return reduce_scatter(input, op, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [reduction, group, input] = Saved(context);
    const at::Tensor& grad = grads[0];
    if (!is_linear(reduction)) return {blockwise_gradient(input, grad, reduction, group), {}, {}};
    const bool is_mean = reduction == Reduction::Mean;
    return {all_gather(is_mean ? grad.div(Group(group).size()) : grad, group), {}, {}};
  }
};

struct AllReduce : torch::autograd::Function<AllReduce> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, std::string_view op,
                            std::string_view group) {
    Saved::save(context, input, parse_reduction("all_reduce", "op", op), group);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return all_reduce(input, op, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [reduction, group, input] = Saved(context);
    if (is_linear(reduction)) {
      return {all_reduce(grads[0], reduction == Reduction::Mean ? "mean" : "sum", group), {}, {}};
    }
    // An all-reduce is a reduce-scatter of the padded input, then an all-gather.
    const int64_t ranks = Group(group).size();
    const c10::SymInt count = input.sym_numel();
    const c10::SymInt block = (count + (ranks - 1)) / ranks;
    const auto in_blocks = [&](const at::Tensor& tensor) {
      return at::constant_pad_nd_symint(tensor.flatten(), {0, block * ranks - count})
          .reshape_symint({ranks, block});
    };
    const at::Tensor grad = reduce_scatter(in_blocks(grads[0]), "sum", group);
    const at::Tensor padded = blockwise_gradient(in_blocks(input), grad, reduction, group);
    return {padded.flatten().narrow_symint(0, 0, count).reshape_symint(input.sym_sizes()), {}, {}};
  }
};

struct AllGather : torch::autograd::Function<AllGather> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            std::string_view group) {
    context->saved_data["group"] = std::string(group);
    context->saved_data["is_scalar"] = input.dim() == 0;
    const at::AutoDispatchBelowADInplaceOrView guard;
    return all_gather(input, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::string& group = context->saved_data["group"].toStringRef();
    const at::Tensor grad = reduce_scatter(grads[0], "sum", group);
    return {context->saved_data["is_scalar"].toBool() ? grad.squeeze(0) : grad, {}};
  }
};

struct AllToAll : torch::autograd::Function<AllToAll> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            std::string_view group) {
    context->saved_data["group"] = std::string(group);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return all_to_all(input, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {all_to_all(grads[0], context->saved_data["group"].toStringRef()), {}};
  }
};

void register_kernels(torch::Library& library) {
  library.impl(
      "reduce_scatter", [](const at::Tensor& input, std::string_view op, std::string_view group) {
        return Group(group).reduce_scatter(input, parse_reduction("reduce_scatter", "op", op));
      });
  library.impl("all_reduce",
               [](const at::Tensor& input, std::string_view op, std::string_view group) {
                 return Group(group).all_reduce(input, parse_reduction("all_reduce", "op", op));
               });
  library.impl("all_gather", [](const at::Tensor& input, std::string_view group) {
    return Group(group).all_gather(input);
  });
  library.impl("_all_to_all", [](const at::Tensor& input, std::string_view group) {
    return Group(group).all_to_all(input);
  });
}

template <class Function, class... Names>
at::Tensor differentiable(const at::Tensor& input, Names... names) {
  return Function::apply(input, names...);
}

}  // namespace

at::Tensor reduce_scatter(const at::Tensor& input, std::string_view op, std::string_view group) {
  static const auto handle = find_op<decltype(reduce_scatter)>("torch_ext::reduce_scatter");
  return handle.call(input, op, group);
}

at::Tensor all_gather(const at::Tensor& input, std::string_view group) {
  static const auto handle = find_op<decltype(all_gather)>("torch_ext::all_gather");
  return handle.call(input, group);
}

at::Tensor all_reduce(const at::Tensor& input, std::string_view op, std::string_view group) {
  static const auto handle = find_op<decltype(all_reduce)>("torch_ext::all_reduce");
  return handle.call(input, op, group);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  for (const char* schema : {
           R"(reduce_scatter(Tensor input, str op="sum", str group="world") -> Tensor)",
           R"(all_gather(Tensor input, str group="world") -> Tensor)",
           R"(all_reduce(Tensor input, str op="sum", str group="world") -> Tensor)",
           "_all_to_all(Tensor input, str group) -> Tensor",
       }) {
    // Otherwise TorchScript drops a collective whose output is unused, and the other ranks wait.
    library.def(torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE));
  }
}

TORCH_LIBRARY_IMPL(torch_ext, CPU, library) {
  register_kernels(library);
}

TORCH_LIBRARY_IMPL(torch_ext, CUDA, library) {
  register_kernels(library);
}

TORCH_LIBRARY_IMPL(torch_ext, Meta, library) {
  register_kernels(library);
}

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  using Name = std::string_view;
  library.impl("reduce_scatter", differentiable<ReduceScatter, Name, Name>);
  library.impl("all_reduce", differentiable<AllReduce, Name, Name>);
  library.impl("all_gather", differentiable<AllGather, Name>);
  library.impl("_all_to_all", differentiable<AllToAll, Name>);
}

}  // namespace torch_ext

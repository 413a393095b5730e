// The ops and their gradients. The objective is the sum of all ranks' losses.
#include <ATen/OpMathType.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <torch_ext/collectives.h>

#include <string>

#include "collectives/group.h"
#include "collectives/kernels.h"
#include "core/allocate.h"
#include "core/dispatcher.h"
#include "core/launch.h"
#include "core/needs_autograd.h"

namespace torch_ext {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor all_to_all(const at::Tensor& input, std::string_view group) {
  static const auto handle = find_op<decltype(all_to_all)>("torch_ext::_all_to_all");
  return handle.call(input, group);
}

bool is_linear(Reduction reduction) {
  return reduction == Reduction::Sum || reduction == Reduction::Mean;
}

// Row r of the result is rank r's gradient, given every rank's input as a row of `stack`.
at::Tensor rank_gradients(const at::Tensor& stack, const at::Tensor& grad, std::string_view op) {
  const Reduction reduction = parse_reduction("_rank_gradients", "op", op);
  TORCH_CHECK_VALUE(
      !is_linear(reduction) && stack.dim() == 2 && grad.dim() == 1 && stack.sym_size(0) > 0 &&
          stack.sym_size(1) == grad.sym_size(0) && stack.options().type_equal(grad.options()) &&
          stack.device() == grad.device(),
      "_rank_gradients: expected prod, max or min of a [ranks, n] stack and a matching [n] grad, "
      "but got ",
      op, " of ", stack.toString(), stack.sym_sizes(), " and ", grad.toString(), grad.sym_sizes());
  if (stack.is_meta() || stack.numel() == 0) return allocate(stack.sym_sizes(), stack.options());
  const ScalarType dtype =
      reduction == Reduction::Prod ? at::toOpMathType(stack.scalar_type()) : stack.scalar_type();
  const at::Tensor rows = stack.to(dtype).contiguous();
  const at::Tensor row = grad.to(dtype).contiguous();
  const at::Tensor output = allocate(stack.sym_sizes(), rows.options());
  launch(stack.device(),
         RankGradientArgs{rows.const_data_ptr(), row.const_data_ptr(), output.mutable_data_ptr(),
                          stack.size(0), stack.size(1), dtype, reduction});
  return output.to(stack.scalar_type());
}

at::Tensor differentiable_rank_gradients(const at::Tensor& stack, const at::Tensor& grad,
                                         const std::string& op) {
  static const auto handle = find_op<decltype(rank_gradients)>("torch_ext::_rank_gradients");
  if (!at::GradMode::is_enabled()) return handle.call(stack, grad, op);
  // Under create_graph, ATen's ops supply the higher derivatives.
  if (parse_reduction("_rank_gradients", "op", op) != Reduction::Prod) {
    return at::where(handle.call(stack.detach(), at::ones_like(grad), op).ne(0), grad, 0);
  }
  const at::Tensor rows = stack.to(at::toOpMathType(stack.scalar_type()));
  const auto products_before = [](const at::Tensor& factors) {
    return at::constant_pad_nd(factors, {0, 0, 1, -1}, 1).cumprod(0);
  };
  return products_before(rows)
      .mul(grad)
      .mul(products_before(rows.flip(0)).flip(0))
      .to(stack.scalar_type());
}

// For prod, max and min, a rank's gradient depends on the others' inputs. Each rank works out all
// gradients for the block whose `grad` it holds, so traffic does not grow with the group.
at::Tensor blockwise_gradient(const at::Tensor& input, const at::Tensor& grad,
                              const std::string& op, const std::string& group) {
  const at::Tensor row = grad.flatten();
  const at::Tensor stack =
      all_to_all(input.reshape_symint({Group(group).size(), row.sym_numel()}), group);
  const at::Tensor gradients = differentiable_rank_gradients(stack, row, op);
  return all_to_all(gradients, group).reshape_symint(input.sym_sizes());
}

// What backward needs. The input is kept only where the gradient depends on it.
struct Saved {
  static void save(AutogradContext* context, const at::Tensor& input, const char* caller,
                   std::string_view op, std::string_view group) {
    context->saved_data["op"] = std::string(op);
    context->saved_data["group"] = std::string(group);
    if (!is_linear(parse_reduction(caller, "op", op))) context->save_for_backward({input});
  }

  explicit Saved(AutogradContext* context)
      : op(context->saved_data["op"].toStringRef()),
        reduction(parse_reduction("backward", "op", op)),
        group(context->saved_data["group"].toStringRef()),
        input(is_linear(reduction) ? at::Tensor() : context->get_saved_variables()[0]) {}

  std::string op;
  Reduction reduction;
  std::string group;
  at::Tensor input;
};

struct ReduceScatter : torch::autograd::Function<ReduceScatter> {
  static constexpr const char* kName = "reduce_scatter";
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, std::string_view op,
                            std::string_view group) {
    Saved::save(context, input, "reduce_scatter", op, group);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return reduce_scatter(input, op, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [op, reduction, group, input] = Saved(context);
    const at::Tensor& grad = grads[0];
    if (!is_linear(reduction)) return {blockwise_gradient(input, grad, op, group), {}, {}};
    const bool is_mean = reduction == Reduction::Mean;
    return {all_gather(is_mean ? grad.div(Group(group).size()) : grad, group), {}, {}};
  }
};

struct AllReduce : torch::autograd::Function<AllReduce> {
  static constexpr const char* kName = "all_reduce";
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, std::string_view op,
                            std::string_view group) {
    Saved::save(context, input, "all_reduce", op, group);
    const at::AutoDispatchBelowADInplaceOrView guard;
    return all_reduce(input, op, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [op, reduction, group, input] = Saved(context);
    if (is_linear(reduction)) return {all_reduce(grads[0], op, group), {}, {}};
    // An all-reduce is a reduce-scatter of the padded input, then an all-gather.
    const int64_t ranks = Group(group).size();
    const c10::SymInt count = input.sym_numel();
    const c10::SymInt block = (count + (ranks - 1)) / ranks;
    const auto in_blocks = [&](const at::Tensor& tensor) {
      const c10::SymInt padding = block * ranks - count;
      const at::Tensor row = tensor.flatten();
      return (padding.maybe_as_int() == 0 ? row : at::constant_pad_nd_symint(row, {0, padding}))
          .reshape_symint({ranks, block});
    };
    const at::Tensor grad = reduce_scatter(in_blocks(grads[0]), "sum", group);
    const at::Tensor padded = blockwise_gradient(in_blocks(input), grad, op, group);
    return {padded.flatten().narrow_symint(0, 0, count).reshape_symint(input.sym_sizes()), {}, {}};
  }
};

struct AllGather : torch::autograd::Function<AllGather> {
  static constexpr const char* kName = "all_gather";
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
  static constexpr const char* kName = "_all_to_all";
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
  library.impl("_rank_gradients", rank_gradients);
}

template <class Function, auto kOp, class... Names>
at::Tensor differentiable(const at::Tensor& input, Names... names) {
  if (needs_autograd(input)) {
    refuse_torch_func(Function::kName);
    return Function::apply(input, names...);
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  return kOp(input, names...);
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
  library.def("_rank_gradients(Tensor stack, Tensor grad, str op) -> Tensor");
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
  library.impl("reduce_scatter", differentiable<ReduceScatter, reduce_scatter, Name, Name>);
  library.impl("all_reduce", differentiable<AllReduce, all_reduce, Name, Name>);
  library.impl("all_gather", differentiable<AllGather, all_gather, Name>);
  library.impl("_all_to_all", differentiable<AllToAll, all_to_all, Name>);
}

}  // namespace torch_ext

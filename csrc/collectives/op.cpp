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
using Name = std::string_view;  // of a reduction or a group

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

// An all-reduce is a reduce-scatter of the padded input, then an all-gather.
at::Tensor all_reduce_gradient(const at::Tensor& input, const at::Tensor& grad,
                               const std::string& op, const std::string& group) {
  const int64_t ranks = Group(group).size();
  const c10::SymInt count = input.sym_numel();
  const c10::SymInt block = (count + (ranks - 1)) / ranks;
  const auto in_blocks = [&](const at::Tensor& tensor) {
    const c10::SymInt padding = block * ranks - count;
    const at::Tensor row = tensor.flatten();
    return (padding.maybe_as_int() == 0 ? row : at::constant_pad_nd_symint(row, {0, padding}))
        .reshape_symint({ranks, block});
  };
  const at::Tensor own_grad = reduce_scatter(in_blocks(grad), "sum", group);
  const at::Tensor padded = blockwise_gradient(in_blocks(input), own_grad, op, group);
  return padded.flatten().narrow_symint(0, 0, count).reshape_symint(input.sym_sizes());
}

enum class Kind : uint8_t { ReduceScatter, AllReduce, AllGather, AllToAll };

// For the kinds that reduce nothing, `op` is "sum": the reduction in an all-gather's gradient.
at::Tensor call(const at::Tensor& input, Kind kind, Name op, Name group) {
  if (kind == Kind::ReduceScatter) return reduce_scatter(input, op, group);
  if (kind == Kind::AllReduce) return all_reduce(input, op, group);
  return kind == Kind::AllGather ? all_gather(input, group) : all_to_all(input, group);
}

struct Collective : torch::autograd::Function<Collective> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, Kind kind, Name op,
                            Name group) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    at::Tensor output = call(input, kind, op, group);
    context->saved_data["call"] = std::tuple(static_cast<int64_t>(kind), std::string(op),
                                             std::string(group), input.dim() == 0);
    if (!is_linear(parse_reduction("forward", "op", op))) context->save_for_backward({input});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [number, op, group, is_scalar] =
        context->saved_data["call"].to<std::tuple<int64_t, std::string, std::string, bool>>();
    const auto kind = static_cast<Kind>(number);
    const Reduction reduction = parse_reduction("backward", "op", op);
    at::Tensor grad = grads[0];
    if (!is_linear(reduction)) {
      const auto gradient = kind == Kind::ReduceScatter ? blockwise_gradient : all_reduce_gradient;
      grad = gradient(context->get_saved_variables()[0], grad, op, group);
    } else if (kind == Kind::ReduceScatter) {
      grad = all_gather(reduction == Reduction::Mean ? grad.div(Group(group).size()) : grad, group);
    } else if (kind == Kind::AllGather) {
      grad = reduce_scatter(grad, op, group);
      if (is_scalar) grad = grad.squeeze(0);
    } else {
      grad = call(grad, kind, op, group);  // these two are their own gradients
    }
    return {grad, {}, {}, {}};
  }
};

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
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    const auto define = [&](const char* name, auto kernel) {
      library.impl(name, torch::dispatch(key, kernel));
    };
    define("reduce_scatter", [](const at::Tensor& input, Name op, Name group) {
      return Group(group).reduce_scatter(input, parse_reduction("reduce_scatter", "op", op));
    });
    define("all_reduce", [](const at::Tensor& input, Name op, Name group) {
      return Group(group).all_reduce(input, parse_reduction("all_reduce", "op", op));
    });
    define("all_gather",
           [](const at::Tensor& input, Name group) { return Group(group).all_gather(input); });
    define("_all_to_all",
           [](const at::Tensor& input, Name group) { return Group(group).all_to_all(input); });
    define("_rank_gradients", TORCH_FN(rank_gradients));
  }
}

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  library.impl("reduce_scatter", [](const at::Tensor& input, Name op, Name group) {
    return with_autograd<Collective, call>("reduce_scatter", input, Kind::ReduceScatter, op, group);
  });
  library.impl("all_reduce", [](const at::Tensor& input, Name op, Name group) {
    return with_autograd<Collective, call>("all_reduce", input, Kind::AllReduce, op, group);
  });
  library.impl("all_gather", [](const at::Tensor& input, Name group) {
    return with_autograd<Collective, call>("all_gather", input, Kind::AllGather, Name("sum"),
                                           group);
  });
  library.impl("_all_to_all", [](const at::Tensor& input, Name group) {
    return with_autograd<Collective, call>("_all_to_all", input, Kind::AllToAll, Name("sum"),
                                           group);
  });
}

}  // namespace torch_ext

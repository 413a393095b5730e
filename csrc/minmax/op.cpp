#include "minmax/op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>
#include <torch_ext/minmax.h>

#include "minmax/layout.h"

namespace torch_ext {
namespace minmax {
namespace {

using at::Tensor;

const char* forward_name(bool maximum) {
  return maximum ? "maximum" : "minimum";
}

const char* backward_name(bool maximum) {
  return maximum ? "maximum_grad" : "minimum_grad";
}

bool splits_ties(const char* op, std::string_view ties) {
  TORCH_CHECK(ties == "first" || ties == "split", op, R"(: ties must be "first" or "split", got ")",
              ties, '"');
  return ties == "split";
}

void check_dtype(const char* op, const char* name, const Tensor& tensor) {
  const ScalarType dtype = tensor.scalar_type();
  const bool is_integer =
      c10::isIntegralType(dtype, /*includeBool=*/true) && !c10::isBarebonesUnsignedType(dtype);
  TORCH_CHECK(is_floating(dtype) || is_integer, op, ": ", name,
              " must be float16, bfloat16, float32, float64, bool, uint8 or a signed integer, got ",
              dtype);
}

void check_like_x(const char* op, const char* name, const Tensor& tensor,
                  const at::TensorOptions& x, bool on_any_device = false) {
  TORCH_CHECK(on_any_device || tensor.device() == x.device(), op, ": ", name,
              " must be on x's device, ", x.device(), ", got ", tensor.device());
  TORCH_CHECK(tensor.dtype() == x.dtype(), op, ": ", name, " must have x's dtype, ", x.dtype(),
              ", got ", tensor.dtype());
}

// Returns the results' dtype and device.
at::TensorOptions check_inputs(const char* op, const Tensor& x, const Tensor& y) {
  check_dtype(op, "x", x);
  check_like_x(op, "y", y, x.options(), is_cpu_scalar(x) || is_cpu_scalar(y));
  return result_options(x, y);
}

// Also the Meta kernel.
Tensor forward(const Tensor& x, const Tensor& y, bool maximum, bool /*split_ties*/) {
  const char* op = forward_name(maximum);
  const at::TensorOptions options = check_inputs(op, x, y);
  const Broadcast shape(op, x, y);
  Tensor result = shape.allocate(shape.sizes(), options);
  if (!result.is_meta()) fill_result(shape, x, y, result, maximum);
  return result;
}

// Also the Meta kernel.
std::vector<Tensor> backward(const Tensor& x, const Tensor& y, const Tensor& grad, bool maximum,
                             bool split_ties, std::array<bool, 2> wanted) {
  const char* op = backward_name(maximum);
  const at::TensorOptions options = check_inputs(op, x, y);
  check_like_x(op, "grad", grad, options);
  TORCH_CHECK(grad.is_floating_point() || (grad.scalar_type() == at::kLong && !split_ties), op,
              R"(: grad must be floating-point with ties="split", got an integer dtype)");
  const Broadcast shape(op, x, y);
  TORCH_CHECK(grad.sym_sizes() == shape.sizes(), op, ": grad must have the result's shape, ",
              shape.sizes(), ", got ", grad.sym_sizes());

  std::array<Tensor, 2> grads;
  std::vector<Tensor> results;
  results.reserve(2);
  for (const int side : {kX, kY}) {
    if (!wanted[side]) continue;
    grads[side] = shape.allocate((side == kX ? x : y).sym_sizes(), options);
    results.push_back(grads[side]);
  }
  if (grad.is_meta() || results.empty()) return results;
  fill_gradients(shape, x, y, grad, grads, maximum, split_ties);
  return results;
}

// Gives x and y one dtype.
std::pair<Tensor, Tensor> promote(const char* op, const Tensor& x, const Tensor& y) {
  check_dtype(op, "x", x);
  check_dtype(op, "y", y);
  if (x.dtype() == y.dtype()) return {x, y};
  const ScalarType dtype = at::result_type(x, y);
  return {x.to(dtype), y.to(dtype)};
}

Tensor extremum(const Tensor& x, const Tensor& y, bool maximum, std::string_view ties) {
  const char* op = forward_name(maximum);
  const bool split_ties = splits_ties(op, ties);
  const auto [a, b] = promote(op, x, y);
  return call_forward(a, b, maximum, split_ties);
}

std::tuple<Tensor, Tensor> extremum_grad(const Tensor& x, const Tensor& y, const Tensor& grad,
                                         bool maximum, std::string_view ties) {
  const char* op = backward_name(maximum);
  check_dtype(op, "grad", grad);
  auto [a, b] = promote(op, x, y);
  ScalarType dtype = c10::promoteTypes(a.scalar_type(), grad.scalar_type());
  if (!c10::isFloatingType(dtype)) {
    dtype = at::kLong;
  } else if (!a.is_floating_point()) {
    // Large integers would tie as floats, so only their order is converted.
    const Broadcast checked(op, a, b);
    std::tie(a, b) = std::pair(a.gt(b), a.lt(b));
  }
  const std::vector<Tensor> grads = call_backward(a.to(dtype), b.to(dtype), grad.to(dtype), maximum,
                                                  splits_ties(op, ties), {true, true});
  const auto like = [&](const Tensor& input, const Tensor& gradient) {
    const Tensor& model = input.is_floating_point() ? input : grad;
    return at::sum_to(gradient, input.sym_sizes()).to(input.device(), model.scalar_type());
  };
  return {like(x, grads[kX]), like(y, grads[kY])};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("minimum(Tensor x, Tensor y, str ties='first') -> Tensor", minimum);
  library.def("maximum(Tensor x, Tensor y, str ties='first') -> Tensor", maximum);
  library.def("minimum_grad(Tensor x, Tensor y, Tensor grad, str ties='first') -> (Tensor, Tensor)",
              minimum_grad);
  library.def("maximum_grad(Tensor x, Tensor y, Tensor grad, str ties='first') -> (Tensor, Tensor)",
              maximum_grad);
  library.def("_extremum(Tensor x, Tensor y, bool maximum, bool split_ties) -> Tensor");
  library.def(
      "_extremum_backward(Tensor x, Tensor y, Tensor grad, bool maximum, bool split_ties, "
      "bool[2] wanted) -> Tensor[]");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl("_extremum", torch::dispatch(key, TORCH_FN(forward)));
    library.impl("_extremum_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace minmax

at::Tensor minimum(const at::Tensor& x, const at::Tensor& y, std::string_view ties) {
  return minmax::extremum(x, y, /*maximum=*/false, ties);
}

at::Tensor maximum(const at::Tensor& x, const at::Tensor& y, std::string_view ties) {
  return minmax::extremum(x, y, /*maximum=*/true, ties);
}

std::tuple<at::Tensor, at::Tensor> minimum_grad(const at::Tensor& x, const at::Tensor& y,
                                                const at::Tensor& grad, std::string_view ties) {
  return minmax::extremum_grad(x, y, grad, /*maximum=*/false, ties);
}

std::tuple<at::Tensor, at::Tensor> maximum_grad(const at::Tensor& x, const at::Tensor& y,
                                                const at::Tensor& grad, std::string_view ties) {
  return minmax::extremum_grad(x, y, grad, /*maximum=*/true, ties);
}

}  // namespace torch_ext

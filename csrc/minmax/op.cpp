#include "minmax/op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>
#include <torch_ext/minmax.h>

#include "core/dispatcher.h"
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
  const bool supported =
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf ||
      (c10::isIntegralType(dtype, /*includeBool=*/true) && !c10::isBarebonesUnsignedType(dtype));
  TORCH_CHECK(supported, op, ": ", name,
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

// With symbolic sizes, the Meta kernel.
template <class Int>
Tensor forward(const Tensor& x, const Tensor& y, bool maximum, bool /*split_ties*/) {
  const char* op = forward_name(maximum);
  const at::TensorOptions options = check_inputs(op, x, y);
  const Broadcast<Int> shape(op, x, y);
  Tensor result = shape.allocate(shape.sizes(), options);
  if constexpr (std::is_integral_v<Int>) fill_result(shape, x, y, result, maximum);
  return result;
}

// With symbolic sizes, the Meta kernel.
template <class Int>
std::vector<Tensor> backward(const Tensor& x, const Tensor& y, const Tensor& grad, bool maximum,
                             bool split_ties, std::array<bool, 2> wanted) {
  const char* op = backward_name(maximum);
  const at::TensorOptions options = check_inputs(op, x, y);
  check_like_x(op, "grad", grad, options);
  TORCH_CHECK(grad.is_floating_point() || (grad.scalar_type() == at::kLong && !split_ties), op,
              R"(: grad must be floating-point with ties="split", got an integer dtype)");
  const Broadcast<Int> shape(op, x, y);
  TORCH_CHECK(at::symint::sizes<Int>(grad) == shape.sizes(), op,
              ": grad must have the result's shape, ", shape.sizes(), ", got ", grad.sym_sizes());

  std::array<Tensor, 2> grads;
  std::vector<Tensor> results;
  results.reserve(2);
  for (const int side : {kX, kY}) {
    if (!wanted[side]) continue;
    grads[side] = shape.allocate(at::symint::sizes<Int>(side == kX ? x : y), options);
    results.push_back(grads[side]);
  }
  if constexpr (std::is_integral_v<Int>) {
    if (!results.empty()) fill_gradients(shape, x, y, grad, grads, maximum, split_ties);
  }
  return results;
}

Tensor converted(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// Gives x and y one dtype.
std::pair<Tensor, Tensor> promote(const char* op, const Tensor& x, const Tensor& y) {
  check_dtype(op, "x", x);
  check_dtype(op, "y", y);
  if (x.dtype() == y.dtype()) return {x, y};
  const ScalarType dtype = at::result_type(x, y);
  return {converted(x, dtype), converted(y, dtype)};
}

template <bool kMaximum>
Tensor extremum(const Tensor& x, const Tensor& y, std::string_view ties) {
  const char* op = forward_name(kMaximum);
  const bool split_ties = splits_ties(op, ties);
  if (x.dtype() == y.dtype()) return call_forward(x, y, kMaximum, split_ties);
  const auto [a, b] = promote(op, x, y);
  return call_forward(a, b, kMaximum, split_ties);
}

template <bool kMaximum>
std::tuple<Tensor, Tensor> extremum_grad(const Tensor& x, const Tensor& y, const Tensor& grad,
                                         std::string_view ties) {
  const char* op = backward_name(kMaximum);
  check_dtype(op, "grad", grad);
  auto [a, b] = promote(op, x, y);
  ScalarType dtype = c10::promoteTypes(a.scalar_type(), grad.scalar_type());
  if (!c10::isFloatingType(dtype)) {
    dtype = at::kLong;
  } else if (!a.is_floating_point()) {
    // Large integers would tie as floats, so only their order is converted.
    const Broadcast<c10::SymInt> checked(op, a, b);
    std::tie(a, b) = std::pair(a.gt(b), a.lt(b));
  }
  const std::vector<Tensor> grads =
      call_backward(converted(a, dtype), converted(b, dtype), converted(grad, dtype), kMaximum,
                    splits_ties(op, ties), {true, true});
  const auto like = [&](const Tensor& input, const Tensor& gradient) {
    const Tensor& model = input.is_floating_point() ? input : grad;
    const Tensor summed = at::sum_to(gradient, input.sym_sizes());
    return input.device() == grad.device() ? converted(summed, model.scalar_type())
                                           : summed.to(input.device(), model.scalar_type());
  };
  return {like(x, grads[kX]), like(y, grads[kY])};
}

}  // namespace

Tensor call_forward(const Tensor& x, const Tensor& y, bool maximum, bool split_ties) {
  static const auto op = find_op<decltype(call_forward)>("torch_ext::_extremum");
  return op.call(x, y, maximum, split_ties);
}

std::vector<Tensor> call_backward(const Tensor& x, const Tensor& y, const Tensor& grad,
                                  bool maximum, bool split_ties, std::array<bool, 2> wanted) {
  static const auto op = find_op<decltype(call_backward)>("torch_ext::_extremum_backward");
  return op.call(x, y, grad, maximum, split_ties, wanted);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("minimum(Tensor x, Tensor y, str ties='first') -> Tensor", extremum<false>);
  library.def("maximum(Tensor x, Tensor y, str ties='first') -> Tensor", extremum<true>);
  library.def("minimum_grad(Tensor x, Tensor y, Tensor grad, str ties='first') -> (Tensor, Tensor)",
              extremum_grad<false>);
  library.def("maximum_grad(Tensor x, Tensor y, Tensor grad, str ties='first') -> (Tensor, Tensor)",
              extremum_grad<true>);
  library.def("_extremum(Tensor x, Tensor y, bool maximum, bool split_ties) -> Tensor");
  library.def(
      "_extremum_backward(Tensor x, Tensor y, Tensor grad, bool maximum, bool split_ties, "
      "bool[2] wanted) -> Tensor[]");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("_extremum", torch::dispatch(key, TORCH_FN(forward<int64_t>)));
    library.impl("_extremum_backward", torch::dispatch(key, TORCH_FN(backward<int64_t>)));
  }
}

TORCH_LIBRARY_IMPL(torch_ext, Meta, library) {
  library.impl("_extremum", TORCH_FN(forward<c10::SymInt>));
  library.impl("_extremum_backward", TORCH_FN(backward<c10::SymInt>));
}

}  // namespace minmax

at::Tensor minimum(const at::Tensor& x, const at::Tensor& y, std::string_view ties) {
  static const auto op = find_op<decltype(minimum)>("torch_ext::minimum");
  return op.call(x, y, ties);
}

at::Tensor maximum(const at::Tensor& x, const at::Tensor& y, std::string_view ties) {
  static const auto op = find_op<decltype(maximum)>("torch_ext::maximum");
  return op.call(x, y, ties);
}

std::tuple<at::Tensor, at::Tensor> minimum_grad(const at::Tensor& x, const at::Tensor& y,
                                                const at::Tensor& grad, std::string_view ties) {
  static const auto op = find_op<decltype(minimum_grad)>("torch_ext::minimum_grad");
  return op.call(x, y, grad, ties);
}

std::tuple<at::Tensor, at::Tensor> maximum_grad(const at::Tensor& x, const at::Tensor& y,
                                                const at::Tensor& grad, std::string_view ties) {
  static const auto op = find_op<decltype(maximum_grad)>("torch_ext::maximum_grad");
  return op.call(x, y, grad, ties);
}

}  // namespace torch_ext

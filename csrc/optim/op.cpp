// The two halves of a step on some of a parameter's rows. An optimizer calls _sparse_rows on all
// of its gradients before the first _step_rows, so that a bad id leaves everything unwritten.
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "core/launch.h"
#include "optim/kernels.h"

namespace torch_ext::optim {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

std::span<const int64_t> on_host(const Tensor& ids) {
  return {ids.const_data_ptr<int64_t>(), static_cast<size_t>(ids.numel())};
}

void check_ids(std::string_view optimizer, const Tensor& ids, const Tensor& grad, int64_t dim) {
  const int64_t size = grad.size(dim);
  const auto expected = [&] {
    return c10::str(optimizer, ": expected ids in [0, ", size, ") along dimension ", dim,
                    " of a sparse gradient of shape ", grad.sizes());
  };
  if (runs_cuda_kernels(ids.device())) {  // the host does not wait, and no later kernel runs
    return at::_assert_async(((ids >= 0) & (ids < size)).all(), expected());
  }
  for (const int64_t id : on_host(ids)) {
    TORCH_CHECK_INDEX(id >= 0 && id < size, expected(), ", but got ", id);
  }
}

// The values, ids and order of a Gradient. Values are not copied, unless they are parts of rows.
std::tuple<Tensor, Tensor, OptionalTensor> sparse_rows(const Tensor& grad,
                                                       std::string_view optimizer) {
  TORCH_CHECK(grad.is_sparse() && grad.sparse_dim() > 0, optimizer,
              ": expected a gradient that is dense, or sparse COO along its first dimension");
  const Tensor indices = grad._indices().contiguous();
  const Tensor values = grad._values();
  for (int64_t dim = 0; dim < grad.sparse_dim(); ++dim) {
    check_ids(optimizer, indices[dim], grad, dim);
  }
  const Tensor ids = indices[0];
  if (grad.sparse_dim() > 1) {
    const auto [distinct, places] = at::_unique(ids, /*sorted=*/true, /*return_inverse=*/true);
    c10::List<OptionalTensor> elements({places});
    for (int64_t dim = 1; dim < grad.sparse_dim(); ++dim) elements.push_back(indices[dim]);
    c10::DimVector shape(grad.sizes());
    shape[0] = distinct.numel();
    return {
        values.new_zeros(shape).index_put_(elements, values, /*accumulate=*/true), distinct, {}};
  }
  // Autograd drops the flag that says so. On a GPU, sorting the ids is cheaper than a wait.
  if (!runs_cuda_kernels(ids.device()) && std::ranges::is_sorted(on_host(ids))) {
    return {values, ids, {}};
  }
  const auto [sorted, order] = ids.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  return {values, sorted, order};
}

// Describes tensors as Rows, with columns in the order in which the parameter stores them.
class RowViews {
 public:
  explicit RowViews(const Tensor& parameter) : dims_(parameter.dim()) {
    std::iota(dims_.begin(), dims_.end(), 0);
    std::stable_sort(dims_.begin() + 1, dims_.end(), [&](int64_t a, int64_t b) {
      return parameter.stride(a) > parameter.stride(b);
    });
  }

  Rows of(const Tensor& tensor, void* data) {
    const Tensor row = tensor.permute(dims_)[0];
    if (row.is_contiguous()) return {data, tensor.stride(0)};
    Tensor offsets = tensor.new_zeros({}, at::kLong);
    for (int64_t dim = 0; dim < row.dim(); ++dim) {
      offsets = offsets.unsqueeze(-1).add(at::arange(row.size(dim), offsets.options()),
                                          /*alpha=*/row.stride(dim));
    }
    offsets_.push_back(offsets.contiguous());
    return {data, tensor.stride(0), offsets_.back().const_data_ptr<int64_t>()};
  }

 private:
  c10::DimVector dims_;
  std::vector<Tensor> offsets_;
};

Rule parse_rule(std::string_view optimizer, size_t states) {
  if (optimizer == "SGD" && states <= 1) return states == 0 ? Rule::Sgd : Rule::Momentum;
  if (optimizer == "AdamW" && states == 2) return Rule::AdamW;
  TORCH_CHECK(optimizer == "RowwiseAdagrad" && states == 1, "_step_rows: got ", states,
              " states for ", optimizer);
  return Rule::RowwiseAdagrad;
}

// `values`, `ids` and `order` come from _sparse_rows, or `values` alone is a dense gradient.
void step_rows(std::string_view optimizer, const Tensor& parameter, at::TensorList states,
               const Tensor& values, const OptionalTensor& ids, const OptionalTensor& order,
               double lr, double weight_decay, double momentum, bool nesterov, double beta1,
               double beta2, double eps, double step) {
  const auto check = [&](const char* name, const Tensor& tensor, at::IntArrayRef shape,
                         ScalarType dtype) {
    TORCH_CHECK(tensor.sizes() == shape && tensor.scalar_type() == dtype &&
                    tensor.device() == parameter.device(),
                optimizer, ": expected ", name, " of shape ", shape, " and dtype ", dtype, " on ",
                parameter.device(), ", but got ", tensor.sizes(), " and ", tensor.scalar_type(),
                " on ", tensor.device());
  };
  const auto address = [&](const char* name, const OptionalTensor& list) -> const int64_t* {
    if (!list) return nullptr;
    check(name, *list, values.size(0), at::kLong);
    TORCH_CHECK(list->is_contiguous(), optimizer, ": expected contiguous ", name);
    return list->const_data_ptr<int64_t>();
  };
  const ScalarType dtype = parameter.scalar_type();
  c10::DimVector shape(parameter.sizes());
  const int64_t rows = parameter.size(0);
  if (ids) shape[0] = values.size(0);
  check("a gradient", values, shape, dtype);
  if (values.numel() == 0) return;

  RowViews views(parameter);
  const auto written = [&](const Tensor& tensor) {
    at::assert_no_internal_overlap(tensor);
    return tensor.mutable_data_ptr();
  };
  StepRowsArgs args{.rule = parse_rule(optimizer, states.size()),
                    .options = {lr, weight_decay, momentum, nesterov, beta1, beta2, eps, step},
                    .grad = {views.of(values, const_cast<void*>(values.const_data_ptr())),
                             address("ids", ids), address("order", order), shape[0]},
                    .arrays = {views.of(parameter, written(parameter))},
                    .columns = parameter.numel() / rows,
                    .dtype = dtype};
  if (args.rule == Rule::RowwiseAdagrad) {
    check("a state", states[0], rows, c10::promoteTypes(dtype, at::kFloat));
    args.row_sums = {written(states[0]), states[0].stride(0)};
  } else {
    for (size_t state = 0; state < states.size(); ++state) {
      check("a state", states[state], parameter.sizes(), dtype);
      args.arrays[state + 1] = views.of(states[state], written(states[state]));
    }
  }
  launch(parameter.device(), args);
}

// For a GPU, which cannot skip the summing of repeated rows without making the host wait.
Tensor row_norms(const Tensor& ids, const Tensor& values) {
  TORCH_CHECK(runs_cuda_kernels(values.device()) && values.scalar_type() == at::kFloat &&
                  values.dim() == 2 && ids.scalar_type() == at::kLong &&
                  ids.sizes() == values.sizes().slice(0, 1) && ids.device() == values.device(),
              "_row_norms: expected an id for each row of a float32 matrix on a GPU");
  const auto [sorted, order] = ids.contiguous().sort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor rows = values.contiguous();
  Tensor norms = values.new_empty({ids.numel()});
  launch_cuda(values.device(),
              RowNormsArgs{{{const_cast<void*>(rows.const_data_ptr()), rows.size(1)},
                            sorted.const_data_ptr<int64_t>(),
                            order.const_data_ptr<int64_t>(),
                            ids.numel()},
                           rows.size(1),
                           norms.data_ptr<float>()});
  return norms;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_sparse_rows(Tensor grad, str optimizer) -> (Tensor, Tensor, Tensor?)", sparse_rows);
  library.def("_row_norms(Tensor ids, Tensor values) -> Tensor");
  library.def(
      "_step_rows(str optimizer, Tensor(a!) parameter, Tensor(b!)[] states, Tensor values, "
      "Tensor? ids=None, Tensor? order=None, *, float lr, float weight_decay, float momentum=0., "
      "bool nesterov=False, float beta1=0., float beta2=0., float eps=0., float step=0.) -> ()");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("_step_rows", torch::dispatch(key, TORCH_FN(step_rows)));
    library.impl("_row_norms", torch::dispatch(key, TORCH_FN(row_norms)));
  }
}

}  // namespace torch_ext::optim

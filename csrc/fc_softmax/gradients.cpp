#include "fc_softmax/gradients.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/gradient_kernels.h"

namespace torch_ext::fc_softmax {
namespace {

// The smallest value of the accumulator's type that rounds to infinity in `dtype`.
double least_overflow(ScalarType dtype) {
  if (dtype == at::kHalf) return 0x1.ffep15;
  return dtype == at::kBFloat16 ? 0x1.ffp127 : std::numeric_limits<double>::infinity();
}

}  // namespace

LayerGrads allocate_grads(const Group& group, const Shard& shard, int64_t rows, int64_t columns,
                          ScalarType input_dtype, ScalarType weight_dtype) {
  const Options& options = shard.options();
  const at::TensorOptions wide = shard.accumulator();
  const int64_t features = shard.layer().weight.size(1);
  // DDP will divide the input's gradient by the number of ranks.
  LayerGrads grads{.input_factor =
                       gathers_rows(group, options) ? static_cast<double>(group.size()) : 1};
  if (options.input_grad) {
    grads.input = allocate({rows, features}, group.size() > 1 ? wide : wide.dtype(input_dtype));
  }
  if (options.weight_grad) grads.weight = allocate({columns, features}, wide.dtype(weight_dtype));
  if (options.bias_grad) grads.bias = allocate({columns}, wide);
  if (options.margins_grad) grads.margins = at::zeros({rows, kMarginsFields}, wide);
  return grads;
}

void fill_and_reduce(const Group& group, const Options& options, int64_t own_rows,
                     ScalarType input_dtype, LayerGrads& grads, c10::function_ref<void()> fill) {
  const bool gathers = gathers_rows(group, options);
  Group::Pending sum;
  if (options.input_grad && group.size() > 1) {
    grads.on_input_ready = [&] { sum = group.start_sum(grads.input, /*scatters=*/gathers); };
  }
  fill();
  if (const auto start = std::exchange(grads.on_input_ready, nullptr)) {
    if (!sum) start();
    grads.input = sum().slice(0, 0, own_rows).to(input_dtype);
  }
  if (!options.margins_grad) return;
  const at::Tensor all =
      group.size() > 1 ? group.all_reduce(grads.margins, Reduction::Sum) : grads.margins;
  const int64_t first = gathers ? all.size(0) / group.size() * group.rank() : 0;
  grads.margins = at::cat(
      {all.narrow(0, first, own_rows).mul(grads.input_factor), all.sum(0, /*keepdim=*/true)});
}

OverflowSearch::OverflowSearch(const Options& options, at::TensorList factors)
    : options_(options),
      magnitude_(at::ones({}, factors[0].options().dtype(options.accumulator_dtype()))) {
  for (const at::Tensor& factor : factors) {
    if (!factor.defined() || factor.numel() == 0) continue;
    magnitude_.addcmul_(magnitude_,
                        at::linalg_vector_norm(factor, std::numeric_limits<double>::infinity()));
  }
}

at::Tensor OverflowSearch::in(const at::Tensor& grad, std::optional<ScalarType> dtype,
                              const at::Tensor& factor) const {
  if (!grad.defined()) return at::zeros({1}, magnitude_.options());
  const ScalarType rounded = dtype.value_or(grad.scalar_type());
  const at::Tensor marks =
      allocate({ceil_div(grad.numel(), SpanKernel::kSpan)}, magnitude_.options());
  launch(grad.device(),
         FindOverflow{{options_.items(marks.numel()), matrix_of(grad.view({1, grad.numel()})),
                       grad.numel(), data_or_null(factor)},
                      rounded == at::kHalf ? nullptr : magnitude_.const_data_ptr(),
                      least_overflow(rounded),
                      marks.data_ptr()});
  return marks.sum(0, /*keepdim=*/true);
}

at::Tensor gather_incoming(const Group& group, const Options& options, const at::Tensor& own,
                           int64_t rows) {
  at::Tensor wide = dense_as(own, options.accumulator_dtype());
  if (!gathers_rows(group, options)) return wide;
  const at::Tensor all = own.dim() > 0
                             ? group.all_gather(pad_rows(wide, rows / group.size(), 0))
                             : group.all_reduce(wide.view({1}), Reduction::Sum).view(own.sizes());
  return all.div_(group.size());
}

at::Tensor to_parameter(const at::Tensor& by_column, const at::Tensor& parameter,
                        const at::Tensor& sample, const Options& options) {
  at::Tensor values = by_column.to(parameter.scalar_type());
  if (!sample.defined() || options.sparse) return values;
  return allocate(parameter.sym_sizes(), parameter.options())
      .zero_()
      .index_copy_(0, sample, values.narrow(0, 0, sample.size(0)));
}

std::vector<at::Tensor> sweep_back(const Group& group, const Shard& shard, Pass& pass,
                                   const at::Tensor& row_grads, const at::Tensor& input) {
  const Options& options = shard.options();
  const Layer& layer = shard.layer();
  LayerGrads grads = allocate_grads(group, shard, pass.inputs.rows(), shard.columns(),
                                    input.scalar_type(), layer.weight.scalar_type());
  fill_and_reduce(group, options, input.size(0), input.scalar_type(), grads,
                  [&] { pass.backward(row_grads, grads); });
  if (layer.bias && options.bias_grad) grads.bias = grads.bias.to(layer.bias->scalar_type());
  if (group.size() > 1) {
    // A RowGrad's first field is no factor.
    const OverflowSearch search(
        options, {row_grads.slice(1, 1), pass.inputs.input, pass.inputs.listed_values});
    share_overflow(group, search.in(grads.weight).add_(search.in(grads.bias)),
                   {grads.input, grads.weight, grads.bias});
  }
  const auto whole = [&](const at::Tensor& by_column, const MaybeTensor& parameter) {
    if (!by_column.defined() || !parameter) return or_empty({}, input);
    return to_parameter(by_column, *parameter, pass.inputs.sample, options);
  };
  return {or_empty(grads.input, input), whole(grads.weight, layer.weight),
          whole(grads.bias, layer.bias), or_empty(grads.margins, input)};
}

std::vector<at::Tensor> allocate_like_grads(const at::Tensor& input, const Layer& layer,
                                            const Options& options) {
  TORCH_CHECK(!options.sparse || !(options.weight_grad || options.bias_grad),
              "DistributedFCSoftmax: a sparse gradient cannot be traced. Use sparse=False");
  const auto like = [&](bool wanted, const MaybeTensor& tensor) {
    return wanted && tensor ? allocate(tensor->sym_sizes(), tensor->options())
                            : or_empty({}, input);
  };
  return {like(options.input_grad, input), like(options.weight_grad, layer.weight),
          like(options.bias_grad, layer.bias),
          options.margins_grad ? allocate({input.sym_size(0) + 1, kMarginsFields},
                                          input.options().dtype(options.accumulator_dtype()))
                               : or_empty({}, input)};
}

at::Tensor or_empty(const at::Tensor& tensor, const at::Tensor& like) {
  return tensor.defined() ? tensor : allocate({0}, like.options());
}

}  // namespace torch_ext::fc_softmax

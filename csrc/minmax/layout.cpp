#include "minmax/layout.h"

#include <cstring>

#include "core/allocate.h"
#include "core/launch.h"
#include "minmax/op.h"

namespace torch_ext::minmax {
namespace {

using at::Tensor;
using Inputs = c10::ArrayRef<const Tensor*>;
using Outputs = std::array<const Tensor*, 2>;  // null where there is none

// Fills in the dimensions and strides, given args.summed. False if there are more than kMaxDims.
bool describe(const Broadcast& shape, Inputs inputs, Args& args) {
  const size_t dims = shape.sizes().size();
  args.sizes[0] = 1;
  for (const int64_t dim : shape.order()) {
    const int64_t size = shape.sizes()[dim].expect_int();
    if (size == 1) continue;
    int64_t strides[3] = {};
    uint8_t broadcast = 0;
    for (size_t input = 0; input < inputs.size(); ++input) {
      const bool is_one = padded(inputs[input]->sizes(), dim, dims, 1) == 1;
      if (!is_one) strides[input] = padded(inputs[input]->strides(), dim, dims, 0);
      const bool summed = args.summed == kBoth || std::cmp_equal(args.summed, input);
      if (input != kGrad && (args.summed == kNone ? strides[input] == 0 : summed && is_one)) {
        broadcast |= 1 << input;
      }
    }
    // It joins the last dimension if it continues that in every input.
    const int last = args.dims - 1;
    const auto continues = [&](int input) {
      return strides[input] == args.inputs[input].strides[last] * args.sizes[last];
    };
    if (last >= 0 && args.broadcast[last] == broadcast && continues(kX) && continues(kY) &&
        continues(kGrad)) {
      args.sizes[last] *= size;
      continue;
    }
    if (args.dims == kMaxDims) return false;
    for (const int input : {kX, kY, kGrad}) args.inputs[input].strides[args.dims] = strides[input];
    args.broadcast[args.dims] = broadcast;
    args.sizes[args.dims++] = size;
  }
  args.dims = std::max(args.dims, 1);
  return true;
}

// False if there are too many dimensions.
bool try_to_run(const Broadcast& shape, Inputs inputs, Outputs outputs, int summed, bool maximum,
                bool split_ties) {
  const Tensor& x = *inputs[kX];
  Args args{
      .dtype = x.scalar_type(), .maximum = maximum, .split_ties = split_ties, .summed = summed};
  if (!describe(shape, inputs, args)) return false;
  for (size_t input = 0; input < inputs.size(); ++input) {
    args.inputs[input].data = inputs[input]->const_data_ptr();
  }
  const at::TensorOptions options = result_options(x, *inputs[kY]);
  for (const int side : {kX, kY}) {
    if (!runs_cuda_kernels(options.device()) || !is_cpu_scalar(*inputs[side])) continue;
    Input& input = args.inputs[side];
    std::memcpy(&input.scalar, std::exchange(input.data, nullptr), x.element_size());
  }
  if (maximum && inputs.size() > kGrad) std::swap(args.inputs[kX], args.inputs[kY]);
  for (const int side : {kX, kY}) {
    if (outputs[side] != nullptr) args.outputs[side] = outputs[side]->mutable_data_ptr();
  }
  c10::SmallVector<Tensor, 2> scratch;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.emplace_back(allocate({bytes}, options.dtype(at::kByte))).mutable_data_ptr();
  };
  args.allocate_scratch = allocate_scratch;
  launch(options.device(), args);
  return true;
}

// A copy in the full shape. Where there are too many dimensions, such copies merge into one.
Tensor dense(const Broadcast& shape, const Tensor& input) {
  return is_cpu_scalar(input) ? input : shape.allocate(shape.sizes(), input.options()).copy_(input);
}

}  // namespace

void fill_result(const Broadcast& shape, const Tensor& x, const Tensor& y, const Tensor& result,
                 bool maximum) {
  if (result.numel() == 0) return;
  if (try_to_run(shape, {&x, &y}, {&result}, kNone, maximum, /*split_ties=*/false)) return;
  fill_result(shape, dense(shape, x), dense(shape, y), result, maximum);
}

void fill_gradients(const Broadcast& shape, const Tensor& x, const Tensor& y, const Tensor& grad,
                    const std::array<Tensor, 2>& grads, bool maximum, bool split_ties) {
  Outputs outputs{};
  int summed = kNone;
  for (const int side : {kX, kY}) {
    if (!grads[side].defined()) continue;
    outputs[side] = &grads[side];
    if (grads[side].numel() != grad.numel()) summed = summed == kNone ? side : kBoth;
    if (grad.numel() == 0) grads[side].zero_();
  }
  if (grad.numel() == 0) return;
  const auto run = [&](Outputs targets, int summed_target) {
    return try_to_run(shape, {&x, &y, &grad}, targets, summed_target, maximum, split_ties);
  };
  // A GPU thread keeps a sum in registers, and no order of work lets it keep both.
  const bool in_turn = summed == kBoth && runs_cuda_kernels(grad.device());
  const bool done = in_turn ? run({outputs[kX], nullptr}, kX) && run({nullptr, outputs[kY]}, kY)
                            : run(outputs, summed);
  if (done) return;

  // The kernel gives the terms in the full shape, and ATen sums them.
  std::array<Tensor, 2> terms;
  for (Tensor& of_side : terms) of_side = shape.allocate(shape.sizes(), grad.options());
  fill_gradients(shape, dense(shape, x), dense(shape, y), dense(shape, grad), terms, maximum,
                 split_ties);
  for (const int side : {kX, kY}) {
    if (grads[side].defined()) grads[side].copy_(terms[side].sum_to_size(grads[side].sizes()));
  }
}

}  // namespace torch_ext::minmax

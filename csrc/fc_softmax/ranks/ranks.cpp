#include "fc_softmax/ranks/ranks.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

namespace torch_ext::fc_softmax {
namespace {

// So that one collective can carry several dtypes.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.contiguous().as_strided({tensor.numel()}, {1}).view(at::kByte);
}

void verify_replicas(const Group& group, std::string_view op, const Batch& batch) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& part : {batch.targets, batch.lists, batch.margins, batch.input}) {
    if (part.defined()) parts.push_back(as_bytes(part));
  }
  const at::Tensor own = at::cat(parts);
  const at::Tensor all = group.all_gather(own).view({group.size(), own.numel()});
  TORCH_CHECK(all.eq(own).all().item<bool>(), op,
              ": with replicated_input=True, or a DTensor weight, every rank must pass the same "
              "plain input and target, but they differ");
}

}  // namespace

at::Tensor pad_rows(const at::Tensor& tensor, int64_t rows, const c10::Scalar& filler) {
  if (tensor.size(0) == rows) return tensor;
  std::vector<int64_t> padding(2 * tensor.dim());
  padding.back() = rows - tensor.size(0);
  return at::constant_pad_nd(tensor, padding, filler);
}

Batch share_rows(const Group& group, const Declaration& declaration, const Batch& own) {
  const int64_t rank_rows = declaration.rows;
  const Options& options = declaration.options;
  if (group.size() == 1) return own;
  // Otherwise the public op has done this, to learn rank_rows.
  if (options.static_rows) agree(group, declaration);
  if (options.replicated_input) {
    if (options.verify_replicas) verify_replicas(group, declaration.op, own);
    return own;
  }
  Batch all = own;
  // Under autocast the ranks' inputs may differ in dtype; the weight's is common to all.
  all.input = own.input.to(declaration.weight.scalar_type(), false, /*copy=*/rank_rows == 0);
  if (rank_rows == 0) {
    all.targets = own.targets.clone();
    return all;
  }
  const std::array<std::pair<at::Tensor*, int64_t>, 4> parts{{{&all.targets, options.ignore_index},
                                                              {&all.lists, kNoClass},
                                                              {&all.margins, 1},
                                                              {&all.input, 0}}};
  std::vector<at::Tensor> bytes;
  for (const auto& [part, filler] : parts) {
    if (part->defined()) bytes.push_back(as_bytes(pad_rows(*part, rank_rows, filler)));
  }
  const at::Tensor gathered = group.all_gather(at::cat(bytes)).view({group.size(), -1});
  int64_t offset = 0;
  for (auto next = bytes.begin(); const auto& [part, filler] : parts) {
    if (!part->defined()) continue;
    const int64_t size = (next++)->numel();
    std::vector<int64_t> shape = part->sizes().vec();
    shape[0] = group.size() * rank_rows;
    *part = at::empty(shape, part->options());
    as_bytes(*part).view({group.size(), size}).copy_(gathered.narrow(1, offset, size));
    offset += size;
  }
  return all;
}

at::Tensor own_rows(const Group& group, const Options& options, const at::Tensor& all,
                    int64_t count) {
  if (!gathers_rows(group, options)) return all;
  return all.narrow(0, all.size(0) / group.size() * group.rank(), count).clone();
}

void share_overflow(const Group& group, const at::Tensor& zero_or_nan, at::TensorList grads) {
  const at::Tensor of_all = group.all_reduce(zero_or_nan, Reduction::Sum);
  for (const at::Tensor& grad : grads) {
    if (grad.defined() && grad.numel() > 0) grad.as_strided({1}, {1}).add_(of_all);
  }
}

}  // namespace torch_ext::fc_softmax

#include "fc_softmax/ranks.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include <algorithm>

namespace torch_ext::fc_softmax {
namespace {

struct Header {
  int64_t mistaken;
  int64_t settings;
  int64_t rows;
  int64_t input_grad;
  int64_t any_grad;
  int64_t grad_mode;
  int64_t shard[3];  // filled in on the device
};

// What must be the same on all ranks.
int64_t hash_settings(const Declaration& declaration) {
  Options options = declaration.options;
  // With static rows, a rank that needs no gradient cannot be given a backward to run.
  const bool runs_backward = options.static_rows && options.any_grad();
  options.workspace_bytes = 0;
  options.input_grad = options.weight_grad = options.bias_grad = false;
  const size_t hash =
      c10::get_hash(c10::ArrayRef<double>(options.reals()), c10::IntArrayRef(options.integers()),
                    declaration.weight.size(-1), declaration.weight.scalar_type(),
                    options.static_rows ? declaration.rows : 0, runs_backward);
  return static_cast<int64_t>(hash >> 1);
}

constexpr const char* kMixedShards =
    "the head holds another rank's shard. If it is inside DistributedDataParallel, call "
    "te.exclude_from_ddp(model) before wrapping the model";

Agreement agree_without_waiting(const Group& group, const Declaration& declaration) {
  const Options& options = declaration.options;
  const at::Tensor& shard = declaration.shard;
  const ClassRange own = classes_of(group.rank(), group.size(), options.total_classes);
  const int64_t word = declaration.mistake.empty() ? hash_settings(declaration) : -1;
  const at::Tensor words = group.all_gather(
      at::full({1}, word, shard.options()).masked_fill_(shard[0].ne(own.begin), -2));
  TORCH_CHECK(declaration.mistake.empty(), declaration.mistake);
  at::_assert_async(words.ne(-2).all(), kMixedShards);
  at::_assert_async(words.eq(word).all(), "another rank passed a bad argument or other options");
  return {declaration.rows, options.input_grad};
}

[[noreturn]] void raise_mistake(const Group& group, const Declaration& declaration, int64_t rank) {
  constexpr int64_t kLength = 512;
  std::string text = declaration.mistake;
  text.resize(kLength);
  const at::Tensor own = at::from_blob(text.data(), {kLength}, at::kChar);
  const at::Tensor texts = group.all_gather(own.to(declaration.shard.device())).cpu();
  text.assign(static_cast<const char*>(texts.const_data_ptr()) + rank * kLength, kLength);
  TORCH_CHECK(false, text.substr(0, text.find('\0')), " (on rank ", rank, " of the group)");
}

// So that one collective can carry several dtypes.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.contiguous().as_strided({tensor.numel()}, {1}).view(at::kByte);
}

void verify_replicas(const Group& group, const char* op, const Batch& batch) {
  const at::Tensor own = at::cat({as_bytes(batch.targets), as_bytes(batch.input)});
  const at::Tensor all = group.all_gather(own).view({group.size(), own.numel()});
  TORCH_CHECK(all.eq(own).all().item<bool>(), op,
              ": with replicated_input=True every rank must pass the same input and target, but "
              "they differ");
}

}  // namespace

ClassRange classes_of(int64_t rank, int64_t ranks, int64_t total_classes) {
  const int64_t share = ceil_div(total_classes, ranks);
  return {std::min(rank * share, total_classes), std::min((rank + 1) * share, total_classes)};
}

Agreement agree(const Group& group, const Declaration& declaration) {
  const Options& options = declaration.options;
  const at::Tensor& shard = declaration.shard;
  if (options.static_rows && !shard.is_cpu()) return agree_without_waiting(group, declaration);

  const bool mistaken = !declaration.mistake.empty();
  Header own{mistaken,           mistaken ? 0 : hash_settings(declaration),
             declaration.rows,   options.input_grad,
             options.any_grad(), c10::GradMode::is_enabled()};
  const at::Tensor known =
      at::from_blob(&own, {offsetof(Header, shard) / sizeof(int64_t)}, at::kLong);
  const at::Tensor gathered = group.all_gather(at::cat({known.to(shard.device()), shard})).cpu();
  const c10::ArrayRef headers(static_cast<const Header*>(gathered.const_data_ptr()), group.size());

  Agreement agreement{};
  bool any_grad = false;
  for (int64_t rank = 0; const Header& header : headers) {
    if (header.mistaken != 0) raise_mistake(group, declaration, rank);
    agreement.max_rows = std::max(agreement.max_rows, header.rows);
    agreement.input_grad |= header.input_grad != 0;
    any_grad |= header.any_grad != 0;
    ++rank;
  }
  const char* op = declaration.op;
  for (int64_t rank = 0; const Header& header : headers) {
    TORCH_CHECK(header.settings == headers[0].settings, op, ": ranks 0 and ", rank,
                " differ in their options, sizes, dtype, autocast or training mode, or under "
                "max_rows in whether they need any gradient");
    const ClassRange expected = classes_of(rank, group.size(), options.total_classes);
    TORCH_CHECK(header.shard[0] == expected.begin && header.shard[1] == expected.end, op,
                ": on rank ", rank, ", ", kMixedShards);
    TORCH_CHECK(!options.replicated_input || header.rows == headers[0].rows, op,
                ": with replicated_input=True every rank must pass the same rows, but rank 0 has ",
                headers[0].rows, " and rank ", rank, " has ", header.rows);
    TORCH_CHECK(options.static_rows || !any_grad || header.grad_mode != 0, op,
                ": gradients are disabled on rank ", rank, ", but another rank needs them");
    agreement.input_grad |= any_grad && header.any_grad == 0;
    ++rank;
  }
  return agreement;
}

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
  // Under autocast the ranks' inputs may differ in dtype; the weight's is common to all.
  const ScalarType dtype = declaration.weight.scalar_type();
  const int64_t features = own.input.size(1);
  const int64_t rows = group.size() * rank_rows;
  if (rows == 0) return {own.input.to(dtype, false, /*copy=*/true), own.targets.clone()};
  const at::Tensor targets = as_bytes(pad_rows(own.targets, rank_rows, options.ignore_index));
  const at::Tensor input = as_bytes(pad_rows(own.input.to(dtype), rank_rows, 0));
  const at::Tensor all = group.all_gather(at::cat({targets, input})).view({group.size(), -1});
  return {as_bytes(all.slice(1, targets.numel())).view(dtype).view({rows, features}),
          as_bytes(all.slice(1, 0, targets.numel())).view(at::kLong)};
}

void share_overflow(const Group& group, at::TensorList checked, at::TensorList grads,
                    const at::TensorOptions& options) {
  at::Tensor zero_or_nan = at::zeros({1}, options);
  for (const at::Tensor& values : checked) {
    if (!values.defined() || values.numel() == 0) continue;
    const auto [least, most] = values.aminmax();
    zero_or_nan.add_(least.mul_(0)).add_(most.mul_(0));
  }
  zero_or_nan = group.all_reduce(zero_or_nan, Reduction::Sum);
  for (const at::Tensor& grad : grads) {
    if (grad.defined() && grad.numel() > 0) grad.as_strided({1}, {1}).add_(zero_or_nan);
  }
}

}  // namespace torch_ext::fc_softmax

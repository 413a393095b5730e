#include "collectives/group.h"

#include <utility>
#include <vector>

#include "collectives/kernels.h"
#include "collectives/names.h"
#include "collectives/transport.h"
#include "core/allocate.h"

namespace torch_ext {
namespace {

void check_reducible(const char* op, const at::Tensor& input, Reduction reduction) {
  const ScalarType dtype = input.scalar_type();
  TORCH_CHECK_TYPE(can_reduce(dtype), op,
                   ": expected input to be float32, float64, bfloat16, float16, an integer or "
                   "bool, but got ",
                   dtype);
  TORCH_CHECK_TYPE(dtype != at::kBool || reduction != Reduction::Mean, op,
                   ": expected input to hold numbers for a mean, but got Bool");
}

void check_divisible(const char* op, const at::Tensor& input, int64_t ranks) {
  TORCH_CHECK_VALUE(
      input.dim() > 0 && (input.sym_size(0) % ranks).sym_eq(0).expect_true(__FILE__, __LINE__), op,
      ": expected input's first dimension to divide by the group's ", ranks,
      " ranks, but got shape ", input.sym_sizes());
}

// Keeps autograd and autocast away from the calls into ATen and c10d.
class PlainTensors {
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace

Group::Group(std::string_view name) {
  if (name.empty()) return;
  ProcessGroupPtr group = resolve_group(name);
  rank_ = group->getRank();
  size_ = group->getSize();
  if (size_ > 1) transport_ = std::make_shared<Transport>(std::move(group));
}

at::Tensor Group::all_gather(const at::Tensor& input) const {
  const PlainTensors plain;
  std::vector<c10::SymInt> shape = input.sym_sizes().vec();
  if (shape.empty()) shape.emplace_back(1);
  shape[0] *= size_;
  if (input.is_meta()) return allocate(shape, input.options());
  if (!transport_) return allocate(shape, input.options()).copy_(input);
  const at::Tensor staged = transport_->stage(input);
  const at::Tensor output = allocate(shape, staged.options());
  transport_->all_gather(staged, output);
  return output.to(input.device());
}

at::Tensor Group::reduce_scatter(const at::Tensor& input, Reduction reduction) const {
  const PlainTensors plain;
  check_reducible("reduce_scatter", input, reduction);
  check_divisible("reduce_scatter", input, size_);
  std::vector<c10::SymInt> shape = input.sym_sizes().vec();
  shape[0] /= size_;
  if (input.is_meta()) return allocate(shape, input.options());
  if (!transport_) return copy_of(input);
  const at::Tensor staged = transport_->stage(input);
  const at::Tensor output = allocate(shape, staged.options());
  transport_->reduce_scatter(staged, output, reduction);
  return output.to(input.device());
}

at::Tensor Group::all_reduce(const at::Tensor& input, Reduction reduction) const {
  const PlainTensors plain;
  check_reducible("all_reduce", input, reduction);
  if (input.is_meta()) return allocate(input.sym_sizes(), input.options());
  if (!transport_) return copy_of(input);
  return transport_->all_reduce(transport_->stage(input), reduction).to(input.device());
}

at::Tensor Group::all_to_all(const at::Tensor& input) const {
  const PlainTensors plain;
  check_divisible("all_to_all", input, size_);
  if (input.is_meta()) return allocate(input.sym_sizes(), input.options());
  if (!transport_) return copy_of(input);
  const at::Tensor staged = transport_->stage(input);
  const at::Tensor output = allocate(input.sym_sizes(), staged.options());
  transport_->all_to_all(staged, output);
  return output.to(input.device());
}

}  // namespace torch_ext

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

// Calls the transport's `collective` on the staged input, a new output of `shape`, and `args`.
template <class Method, class... Args>
at::Tensor run(const Transport* transport, Method collective, const at::Tensor& input,
               c10::SymIntArrayRef shape, Args... args) {
  // Keeps autograd and autocast away from the calls into ATen and c10d.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (input.is_meta()) return allocate(shape, input.options());
  if (transport == nullptr) return allocate(shape, input.options()).copy_(input);
  const at::Tensor staged = transport->stage(input);
  at::Tensor output = allocate(shape, staged.options());
  (transport->*collective)(staged, output, args...);
  return output.to(input.device());
}

}  // namespace

Group::Group(std::string_view name) {
  if (name.empty()) return;
  ProcessGroupPtr group = resolve_group(name);
  rank_ = group->getRank();
  size_ = group->getSize();
  if (size_ > 1) transport_ = std::make_shared<Transport>(std::move(group));
}

at::Tensor Group::all_gather(const at::Tensor& input) const {
  c10::SymDimVector shape(input.sym_sizes());
  if (shape.empty()) shape.emplace_back(1);
  shape[0] *= size_;
  return run(transport_.get(), &Transport::all_gather, input, shape);
}

at::Tensor Group::reduce_scatter(const at::Tensor& input, Reduction reduction) const {
  check_reducible("reduce_scatter", input, reduction);
  check_divisible("reduce_scatter", input, size_);
  c10::SymDimVector shape(input.sym_sizes());
  shape[0] /= size_;
  return run(transport_.get(), &Transport::reduce_scatter, input, shape, reduction);
}

at::Tensor Group::all_reduce(const at::Tensor& input, Reduction reduction) const {
  check_reducible("all_reduce", input, reduction);
  return run(transport_.get(), &Transport::all_reduce, input, input.sym_sizes(), reduction);
}

Group::Pending Group::start_sum(const at::Tensor& input, bool scatters) const {
  if (transport_ == nullptr || !transport_->has_own_stream(input)) {
    return [*this, input, scatters] {
      return scatters ? reduce_scatter(input, Reduction::Sum) : all_reduce(input, Reduction::Sum);
    };
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::SymDimVector shape(input.sym_sizes());
  shape[0] /= size_;
  at::Tensor output = scatters ? allocate(shape, input.options()) : input;
  return [work = transport_->start_sum(input, output), output] {
    work->wait();
    return output;
  };
}

at::Tensor Group::all_to_all(const at::Tensor& input) const {
  check_divisible("all_to_all", input, size_);
  const std::vector<int64_t> equal_parts;
  return run(transport_.get(), &Transport::all_to_all, input, input.sym_sizes(), equal_parts);
}

}  // namespace torch_ext

#include "collectives/group.h"

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <string>
#include <utility>

#include "collectives/kernels.h"
#include "core/allocate.h"
#include "core/launch.h"

// Newer releases rename these calls, but only the older names exist in all of them.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace torch_ext {
namespace {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// Up to here one all-gather beats a reduce-scatter and an all-gather.
constexpr size_t kLatencyBoundBytes = size_t{256} << 10;

ProcessGroupPtr registered(std::string_view name) {
  try {
    return c10d::resolve_process_group(std::string(name));
  } catch (const c10::Error&) {
    return nullptr;
  }
}

// torch_ext/_groups.py describes the names.
ProcessGroupPtr resolve(std::string_view name) {
  if (name == "world" || name.starts_with("world:")) {
    auto world = registered("0");
    TORCH_CHECK(world,
                "torch_ext: expected a default process group, but there is none. Call "
                "torch.distributed.init_process_group first");
    TORCH_CHECK(name == "world" || name.substr(6) == std::to_string(world->getSize()),
                "torch_ext: this model expects ", name.substr(6), " ranks, but the job has ",
                world->getSize());
    return world;
  }
  if (auto group = registered(name)) return group;
  TORCH_CHECK(name.starts_with("ranks:"), "torch_ext: no process group is named \"", name, '"');
  const std::string_view list = name.substr(0, name.find('@'));
  auto group = registered(list);
  TORCH_CHECK(group, "torch_ext: this process is in no group of the ranks [", list.substr(6),
              "]. Only those ranks take part, and for a scripted or loaded model each must first "
              "call torch_ext.distributed.group([",
              list.substr(6), "])");
  return group;
}

c10d::ReduceOp to_reduce_op(Reduction reduction) {
  switch (reduction) {
    case Reduction::Mean:
      return c10d::ReduceOp::AVG;
    case Reduction::Prod:
      return c10d::ReduceOp::PRODUCT;
    case Reduction::Max:
      return c10d::ReduceOp::MAX;
    case Reduction::Min:
      return c10d::ReduceOp::MIN;
    default:
      return c10d::ReduceOp::SUM;
  }
}

template <class Options>
Options blocking() {
  Options options;
  options.asyncOp = false;
  return options;
}

// NCCL returns no work for a call that it put on the current stream.
void wait_for(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

at::Tensor flat(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

at::Tensor bytes(const at::Tensor& dense) {
  return flat(dense).view(at::kByte);
}

at::Tensor copy_of(const at::Tensor& input) {
  return allocate(input.sym_sizes(), input.options()).copy_(input);
}

// Reduces the rows of `stack`, seen as [ranks, output.numel()].
void reduce_stack(const at::Tensor& stack, int64_t ranks, Reduction reduction,
                  const at::Tensor& output) {
  const int64_t count = output.numel();
  if (!stack.is_cpu()) {
    const at::Tensor rows = stack.view({ranks, count});
    at::Tensor result = flat(output);
    if (reduction == Reduction::Sum) at::sum_out(result, rows, 0, false, rows.scalar_type());
    if (reduction == Reduction::Mean) at::mean_out(result, rows, 0);
    if (reduction == Reduction::Prod) at::prod_out(result, rows, 0, false, rows.scalar_type());
    if (reduction == Reduction::Max) at::amax_out(result, rows, 0);
    if (reduction == Reduction::Min) at::amin_out(result, rows, 0);
    return;
  }
  const auto* rows = static_cast<const char*>(stack.const_data_ptr());
  auto* result = static_cast<char*>(output.mutable_data_ptr());
  const int64_t width = output.element_size();
  at::parallel_for(0, count, int64_t{1} << 17, [&](int64_t begin, int64_t end) {
    c10::SmallVector<const void*, 8> sources;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      sources.push_back(rows + (rank * count + begin) * width);
    }
    launch_cpu(ReduceRanksArgs{{sources.data(), sources.size()},
                               result + begin * width,
                               end - begin,
                               output.scalar_type(),
                               reduction});
  });
}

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

bool is_integer_mean(const at::Tensor& input, Reduction reduction) {
  return reduction == Reduction::Mean && !input.is_floating_point();
}

// The mean of integers is summed in 64 bits and rounded down, as in torch.scatter_reduce.
at::Tensor integer_mean(const at::Tensor& sum, int64_t ranks, ScalarType dtype) {
  return sum.div(ranks, "floor").to(dtype);
}

// Keeps autograd and autocast away from the calls into ATen and c10d.
class PlainTensors {
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace

// Chooses, for dense tensors, between a backend's own reduction and moving bytes to reduce here.
class Group::Transport {
 public:
  explicit Transport(ProcessGroupPtr group) : group_(std::move(group)), ranks_(group_->getSize()) {}

  // Gloo would copy device tensors to the host anyway, and there the faster paths apply.
  at::Tensor stage(const at::Tensor& input) const {
    const bool via_host =
        !input.is_cpu() && kind(input.device()) != Kind::Other && kind(at::kCPU) != Kind::Other;
    return (via_host ? input.cpu() : input).contiguous().resolve_conj().resolve_neg();
  }

  void all_gather(at::Tensor input, at::Tensor output) const {
    // shm compares the ranks' dtypes and sizes. The others know only some dtypes.
    if (kind(input.device()) != Kind::Shm) {
      if (input.numel() == 0) return;
      input = bytes(input);
      output = bytes(output);
    }
    wait_for(group_->_allgather_base(output, input, blocking<c10d::AllgatherOptions>()));
  }

  void all_to_all(const at::Tensor& input, const at::Tensor& output) const {
    if (input.numel() == 0) return;
    at::Tensor sent = bytes(input);
    at::Tensor received = bytes(output);
    std::vector<int64_t> equal_parts;
    wait_for(group_->alltoall_base(received, sent, equal_parts, equal_parts,
                                   blocking<c10d::AllToAllOptions>()));
  }

  void reduce_scatter(at::Tensor input, at::Tensor output, Reduction reduction) const {
    if (reduces_natively(input, reduction)) {
      auto options = blocking<c10d::ReduceScatterOptions>();
      options.reduceOp = to_reduce_op(reduction);
      return wait_for(group_->_reduce_scatter_base(output, input, options));
    }
    const at::Tensor stack = allocate({input.numel()}, input.options());
    all_to_all(input, stack);
    reduce_stack(stack, ranks_, reduction, output);
  }

  at::Tensor all_reduce(const at::Tensor& input, Reduction reduction) const {
    if (reduces_natively(input, reduction)) {
      std::vector<at::Tensor> in_place{copy_of(input)};
      auto options = blocking<c10d::AllreduceOptions>();
      options.reduceOp = to_reduce_op(reduction);
      wait_for(group_->allreduce(in_place, options));
      return in_place[0];
    }
    const int64_t count = input.numel();
    if (input.nbytes() * ranks_ <= kLatencyBoundBytes) {
      const at::Tensor stack = allocate({ranks_ * count}, input.options());
      at::Tensor output = allocate(input.sym_sizes(), input.options());
      all_gather(input, stack);
      reduce_stack(stack, ranks_, reduction, output);
      return output;
    }
    const int64_t padding = round_up(count, ranks_) - count;
    const at::Tensor share = allocate({ceil_div(count, ranks_)}, input.options());
    reduce_scatter(padding == 0 ? input : at::constant_pad_nd(flat(input), {0, padding}), share,
                   reduction);
    at::Tensor output = allocate({count + padding}, input.options());
    all_gather(share, output);
    return output.resize_(input.sizes());
  }

 private:
  enum class Kind : uint8_t { Shm, Gloo, Other };

  Kind kind(c10::Device device) const {
    const std::vector<c10::Device> devices = group_->getDeviceTypes();
    if (std::ranges::count(devices, c10::Device(device.type())) == 0) return Kind::Other;
    const std::string name = group_->getBackend(device.type())->getBackendName();
    if (name == "shm" && device.is_cpu()) return Kind::Shm;
    return name == "shm" || name == "gloo" ? Kind::Gloo : Kind::Other;
  }

  // Gloo's reductions are slower than an exchange of bytes. NCCL's round 16-bit floats at every
  // hop, and may lose NaN in max and min.
  bool reduces_natively(const at::Tensor& input, Reduction reduction) const {
    const Kind backend = kind(input.device());
    if (backend != Kind::Other) return backend == Kind::Shm;
    if (input.numel() == 0) return false;
    const bool is_arithmetic = reduction == Reduction::Sum || reduction == Reduction::Prod;
    switch (input.scalar_type()) {
      case at::kFloat:
      case at::kDouble:
        return is_arithmetic;
      case at::kHalf:
      case at::kBFloat16:
        return is_arithmetic && ranks_ == 2;
      case at::kByte:
      case at::kChar:
      case at::kInt:
      case at::kLong:
        return true;
      default:
        return false;
    }
  }

  ProcessGroupPtr group_;
  int64_t ranks_;
};

Group::Group(std::string_view name) {
  if (name.empty()) return;
  ProcessGroupPtr group = resolve(name);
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
  if (is_integer_mean(input, reduction)) {
    return integer_mean(reduce_scatter(input.to(at::kLong), Reduction::Sum), size_,
                        input.scalar_type());
  }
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
  if (is_integer_mean(input, reduction)) {
    return integer_mean(all_reduce(input.to(at::kLong), Reduction::Sum), size_,
                        input.scalar_type());
  }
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

#include "collectives/group.h"

#include <ATen/Parallel.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <array>
#include <climits>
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
  using Op = c10d::ReduceOp;
  constexpr std::array kOps{Op::SUM, Op::AVG, Op::PRODUCT, Op::MAX, Op::MIN};
  return kOps[static_cast<size_t>(reduction)];
}

// Whether any backend's own reduction will do. Gloo and NCCL lack some dtypes, round 16-bit floats
// at every hop, and may lose NaN in max and min.
bool is_portable(ScalarType dtype, Reduction reduction, int64_t ranks) {
  switch (dtype) {
    case at::kFloat:
    case at::kDouble:
      return reduction != Reduction::Max && reduction != Reduction::Min;
    case at::kHalf:
    case at::kBFloat16:
      return reduction == Reduction::Sum && ranks == 2;
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kLong:
      return reduction != Reduction::Mean;
    default:
      return false;
  }
}

template <class Options>
Options blocking() {
  Options options;
  options.asyncOp = false;
  return options;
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

// Dense tensors of the output's size, one for each rank. The output may be one of them.
void reduce_on_cpu(const std::vector<at::Tensor>& parts, Reduction reduction,
                   const at::Tensor& output) {
  const int64_t width = output.element_size();
  auto* result = static_cast<char*>(output.mutable_data_ptr());
  at::parallel_for(0, output.numel(), int64_t{1} << 17, [&](int64_t begin, int64_t end) {
    std::vector<const void*> sources;
    sources.reserve(parts.size());
    for (const at::Tensor& part : parts) {
      sources.push_back(static_cast<const char*>(part.const_data_ptr()) + begin * width);
    }
    launch_cpu(ReduceRanksArgs{sources, result + begin * width, end - begin, output.scalar_type(),
                               reduction});
  });
}

void reduce_rows(const at::Tensor& rows, Reduction reduction, const at::Tensor& output) {
  if (rows.is_cpu()) return reduce_on_cpu(rows.unbind(), reduction, output);
  at::Tensor result = flat(output);
  if (reduction == Reduction::Sum) at::sum_out(result, rows, 0, false, rows.scalar_type());
  if (reduction == Reduction::Mean && rows.is_floating_point()) {
    at::mean_out(result, rows, 0);
  } else if (reduction == Reduction::Mean) {
    result.copy_(rows.sum(0).div(rows.size(0), "floor"));
  }
  if (reduction == Reduction::Prod) at::prod_out(result, rows, 0, false, rows.scalar_type());
  if (reduction == Reduction::Max) at::amax_out(result, rows, 0);
  if (reduction == Reduction::Min) at::amin_out(result, rows, 0);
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

// Keeps autograd and autocast away from the calls into ATen and c10d.
class PlainTensors {
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace

// Chooses, for dense tensors, between a backend's own reduction and moving bytes to reduce here.
class Group::Transport {
 public:
  explicit Transport(ProcessGroupPtr group)
      : group_(std::move(group)), rank_(group_->getRank()), ranks_(group_->getSize()) {}

  // Gloo would copy device tensors to the host anyway, and there the faster paths apply.
  at::Tensor stage(const at::Tensor& input) const {
    const bool via_host =
        !input.is_cpu() && kind(input.device()) != Kind::Other && kind(at::kCPU) != Kind::Other;
    return (via_host ? input.cpu() : input).contiguous().resolve_conj().resolve_neg();
  }

  // The input may be this rank's block of the output.
  void all_gather(at::Tensor input, at::Tensor output) const {
    // shm compares the ranks' dtypes and sizes. The others know only some dtypes.
    if (kind(input.device()) != Kind::Shm) {
      if (input.numel() == 0) return;
      input = bytes(input);
      output = bytes(output);
    }
    if (is_gloo_pair(input)) {
      const at::Tensor halves = output.view({2, -1});
      swap(input, halves[1 - rank_]);
      halves[rank_].copy_(input);
      return;
    }
    wait_for(group_->_allgather_base(output, input, blocking<c10d::AllgatherOptions>()));
  }

  // `parts` gives the bytes to and from each rank, unless they are equal.
  void all_to_all(const at::Tensor& input, const at::Tensor& output,
                  std::vector<int64_t> parts = {}) const {
    if (input.numel() == 0) return;
    at::Tensor sent = bytes(input);
    at::Tensor received = bytes(output);
    wait_for(
        group_->alltoall_base(received, sent, parts, parts, blocking<c10d::AllToAllOptions>()));
  }

  void reduce_scatter(at::Tensor input, at::Tensor output, Reduction reduction) const {
    const Kind backend = kind(input.device());
    if (backend != Kind::Shm && input.numel() == 0) return;
    // Gloo's own is a whole all-reduce.
    if (backend == Kind::Shm ||
        (backend == Kind::Other && is_portable(input.scalar_type(), reduction, ranks_))) {
      return reduce_natively<c10d::ReduceScatterOptions>(
          output, reduction, [&](const auto& options) {
            return group_->_reduce_scatter_base(output, input, options);
          });
    }
    if (is_gloo_pair(input)) {
      std::vector<at::Tensor> halves = input.view({2, -1}).unbind();
      swap(std::exchange(halves[1 - rank_], output), output);
      return reduce_on_cpu(halves, reduction, output);
    }
    const at::Tensor rows = allocate({ranks_, output.numel()}, input.options());
    all_to_all(input, rows);
    reduce_rows(rows, reduction, output);
  }

  at::Tensor all_reduce(const at::Tensor& input, Reduction reduction) const {
    if (kind(input.device()) == Kind::Shm) {
      std::vector<at::Tensor> output{allocate(input.sym_sizes(), input.options())};
      reduce_natively<c10d::AllreduceOptions>(output[0], reduction, [&](auto options) {
        options.sparseIndices = input;  // which shm takes as a separate input, saving a copy
        return group_->getBackend(at::kCPU)->allreduce(output, options);
      });
      return output[0];
    }
    if (prefers_native_all_reduce(input, reduction)) {
      std::vector<at::Tensor> in_place{copy_of(input)};
      reduce_natively<c10d::AllreduceOptions>(in_place[0], reduction, [&](const auto& options) {
        return group_->allreduce(in_place, options);
      });
      return in_place[0];
    }
    const int64_t count = input.numel();
    if (is_latency_bound(input)) {
      const at::Tensor rows = allocate({ranks_, count}, input.options());
      at::Tensor output = allocate(input.sym_sizes(), input.options());
      all_gather(input, rows);
      reduce_rows(rows, reduction, output);
      return output;
    }
    const int64_t padding = round_up(count, ranks_) - count;
    const at::Tensor output = allocate({count + padding}, input.options());
    const at::Tensor share = output.view({ranks_, -1})[rank_];
    reduce_scatter(padding == 0 ? input : at::constant_pad_nd(flat(input), {0, padding}), share,
                   reduction);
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

  // NCCL returns no work for a call that it put on the current stream.
  void wait_for(const c10::intrusive_ptr<c10d::Work>& work) const {
    try {
      if (work) work->wait();
    } catch (const std::exception&) {
      if (kind(at::kCPU) == Kind::Gloo) hang_up();
      throw;
    }
  }

  // In Gloo's rings only a dead rank's neighbours notice, and the rest wait for them until the
  // timeout. A receive that times out closes all of this rank's connections, which tells the rest.
  void hang_up() const {
    std::vector<at::Tensor> never_sent{at::empty({1})};
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      try {
        group_->recv(never_sent, peer, INT_MAX)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failing is the aim
      }
    }
  }

  // Two ranks can do without the scratch tensors through which Gloo copies everything.
  bool is_gloo_pair(const at::Tensor& input) const {
    return ranks_ == 2 && input.is_cpu() && kind(at::kCPU) == Kind::Gloo;
  }

  void swap(const at::Tensor& sent, const at::Tensor& received) const {
    std::vector<int64_t> parts(2);
    parts[1 - rank_] = static_cast<int64_t>(sent.nbytes());
    all_to_all(sent, received, parts);
  }

  bool is_latency_bound(const at::Tensor& input) const {
    return input.nbytes() * ranks_ <= kLatencyBoundBytes;
  }

  bool prefers_native_all_reduce(const at::Tensor& input, Reduction reduction) const {
    if (input.numel() == 0 || !is_portable(input.scalar_type(), reduction, ranks_)) return false;
    return kind(input.device()) == Kind::Other || (ranks_ > 2 && !is_latency_bound(input));
  }

  template <class Options, class Call>
  void reduce_natively(const at::Tensor& output, Reduction reduction, const Call& call) const {
    // Not every backend has a mean.
    const bool divides = reduction == Reduction::Mean && kind(output.device()) != Kind::Shm;
    auto options = blocking<Options>();
    options.reduceOp = to_reduce_op(divides ? Reduction::Sum : reduction);
    wait_for(call(options));
    if (divides) output.div_(ranks_);
  }

  ProcessGroupPtr group_;
  int rank_;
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

// Python cannot read a backend's timeout, which the groups made for rank lists inherit.
TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_timeout_ms(str group) -> int", [](std::string_view name) -> int64_t {
    const ProcessGroupPtr group = resolve(name);
    return group->getBackend(group->getDeviceTypes().at(0).type())
        ->getBackendOptions()
        ->timeout.count();
  });
}

}  // namespace torch_ext

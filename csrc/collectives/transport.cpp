#include "collectives/transport.h"

#include <ATen/Parallel.h>

#include <algorithm>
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

// Up to here one all-gather beats a reduce-scatter and an all-gather.
constexpr size_t kLatencyBoundBytes = size_t{256} << 10;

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

}  // namespace

Transport::Transport(ProcessGroupPtr group)
    : group_(std::move(group)), rank_(group_->getRank()), ranks_(group_->getSize()) {}

// Gloo would copy device tensors to the host anyway, and there the faster paths apply.
at::Tensor Transport::stage(const at::Tensor& input) const {
  const bool via_host =
      !input.is_cpu() && kind(input.device()) != Kind::Other && kind(at::kCPU) != Kind::Other;
  return (via_host ? input.cpu() : input).contiguous().resolve_conj().resolve_neg();
}

void Transport::all_gather(at::Tensor input, at::Tensor output) const {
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

void Transport::all_to_all(const at::Tensor& input, const at::Tensor& output,
                           std::vector<int64_t> parts) const {
  if (input.numel() == 0) return;
  at::Tensor sent = bytes(input);
  at::Tensor received = bytes(output);
  wait_for(group_->alltoall_base(received, sent, parts, parts, blocking<c10d::AllToAllOptions>()));
}

void Transport::reduce_scatter(at::Tensor input, at::Tensor output, Reduction reduction) const {
  const Kind backend = kind(input.device());
  if (backend != Kind::Shm && input.numel() == 0) return;
  // Gloo's own is a whole all-reduce.
  if (backend == Kind::Shm ||
      (backend == Kind::Other && is_portable(input.scalar_type(), reduction, ranks_))) {
    return reduce_natively<c10d::ReduceScatterOptions>(output, reduction, [&](const auto& options) {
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

void Transport::all_reduce(const at::Tensor& input, at::Tensor& output, Reduction reduction) const {
  if (kind(input.device()) == Kind::Shm) {
    std::vector<at::Tensor> outputs{output};
    return reduce_natively<c10d::AllreduceOptions>(output, reduction, [&](auto options) {
      options.sparseIndices = input;  // which shm takes as a separate input, saving a copy
      return group_->getBackend(at::kCPU)->allreduce(outputs, options);
    });
  }
  if (prefers_native_all_reduce(input, reduction)) {
    std::vector<at::Tensor> in_place{output.copy_(input)};
    return reduce_natively<c10d::AllreduceOptions>(output, reduction, [&](const auto& options) {
      return group_->allreduce(in_place, options);
    });
  }
  const int64_t count = input.numel();
  if (is_latency_bound(input)) {
    const at::Tensor rows = allocate({ranks_, count}, input.options());
    all_gather(input, rows);
    return reduce_rows(rows, reduction, output);
  }
  const int64_t padding = round_up(count, ranks_) - count;
  if (padding > 0) {
    output.reset();  // so that both do not take memory at once
    output = allocate({count + padding}, input.options());
  }
  const at::Tensor share = output.view({ranks_, -1})[rank_];
  reduce_scatter(padding == 0 ? input : at::constant_pad_nd(flat(input), {0, padding}), share,
                 reduction);
  all_gather(share, output);
  output.resize_(input.sizes());
}

bool Transport::has_own_stream(const at::Tensor& input) const {
  return runs_cuda_kernels(input.device()) && input.numel() > 0 &&
         kind(input.device()) != Kind::Gloo;
}

c10::intrusive_ptr<c10d::Work> Transport::start_sum(at::Tensor input, at::Tensor output) const {
  if (!output.is_same(input)) return group_->_reduce_scatter_base(output, input);
  std::vector<at::Tensor> in_place{input};
  return group_->allreduce(in_place);
}

Transport::Kind Transport::kind(c10::Device device) const {
  const std::vector<c10::Device> devices = group_->getDeviceTypes();
  if (!std::ranges::contains(devices, c10::Device(device.type()))) return Kind::Other;
  const std::string name = group_->getBackend(device.type())->getBackendName();
  if (name == "shm" && device.is_cpu()) return Kind::Shm;
  return name == "shm" || name == "gloo" ? Kind::Gloo : Kind::Other;
}

// NCCL returns no work for a call that it put on the current stream.
void Transport::wait_for(const c10::intrusive_ptr<c10d::Work>& work) const {
  try {
    if (work) work->wait();
  } catch (const std::exception&) {
    if (kind(at::kCPU) == Kind::Gloo) hang_up();
    throw;
  }
}

// In Gloo's rings only a dead rank's neighbours notice, and the rest wait for them until the
// timeout. A receive that times out closes all of this rank's connections, which tells the rest.
void Transport::hang_up() const {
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
bool Transport::is_gloo_pair(const at::Tensor& input) const {
  return ranks_ == 2 && input.is_cpu() && kind(at::kCPU) == Kind::Gloo;
}

void Transport::swap(const at::Tensor& sent, const at::Tensor& received) const {
  std::vector<int64_t> parts(2);
  parts[1 - rank_] = static_cast<int64_t>(sent.nbytes());
  all_to_all(sent, received, parts);
}

bool Transport::is_latency_bound(const at::Tensor& input) const {
  return input.nbytes() * ranks_ <= kLatencyBoundBytes;
}

bool Transport::prefers_native_all_reduce(const at::Tensor& input, Reduction reduction) const {
  if (input.numel() == 0 || !is_portable(input.scalar_type(), reduction, ranks_)) return false;
  return kind(input.device()) == Kind::Other || (ranks_ > 2 && !is_latency_bound(input));
}

template <class Options, class Call>
void Transport::reduce_natively(const at::Tensor& output, Reduction reduction,
                                const Call& call) const {
  // Not every backend has a mean.
  const bool divides = reduction == Reduction::Mean && kind(output.device()) != Kind::Shm;
  auto options = blocking<Options>();
  options.reduceOp = kReduceOps[std::to_underlying(divides ? Reduction::Sum : reduction)];
  wait_for(call(options));
  if (divides) output.div_(ranks_);
}

}  // namespace torch_ext

// The "shm" backend of torch.distributed: shared memory where it applies, and Gloo for the rest.
#include <ATen/ThreadLocalState.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <atomic>
#include <tuple>
#include <utility>

#include "collectives/names.h"
#include "shm/channel.h"
#include "shm/connect.h"
#include "shm/request.h"
#include "shm/sequencer.h"
#include "shm/work.h"

namespace torch_ext::shm {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using std::chrono::milliseconds;

// How long pending work may hold up a process that exits, and a group that an exception destroys.
// The other ranks may never make the matching calls, and a launcher ends them only once one exits.
constexpr milliseconds kExitGrace{1000};
constexpr milliseconds kExceptionGrace{200};

// Whether this thread is inside an `except` or `finally` with an exception. The library does not
// link to Python, so torch_ext/_groups.py registers an op that tells.
bool python_is_handling_exception() {
  const auto op =
      c10::Dispatcher::singleton().findSchema({"torch_ext::_is_handling_exception", ""});
  return op && op->typed<bool()>().call();
}

std::optional<Reduction> to_reduction(const c10d::ReduceOp& op) {
  const auto found = std::ranges::find(kReduceOps, op.op_);
  if (found == kReduceOps.end()) return std::nullopt;
  return static_cast<Reduction>(found - kReduceOps.begin());
}

// These give no operands for lists that do not match, which leaves the error to Gloo.
std::vector<Operands> each_alone(const Tensors& own) {
  std::vector<Operands> operands;
  operands.reserve(own.size());
  for (const at::Tensor& tensor : own) operands.push_back({tensor, {}});
  return operands;
}

std::vector<Operands> pairwise(const Tensors& own, const Tensors& wholes) {
  if (own.size() != wholes.size()) return {};
  std::vector<Operands> operands;
  operands.reserve(own.size());
  for (size_t i = 0; i < own.size(); ++i) operands.push_back({own[i], {wholes[i]}});
  return operands;
}

std::vector<Operands> listed(const Tensors& own, const std::vector<Tensors>& lists, size_t ranks) {
  if (own.size() != 1 || lists.size() != 1 || lists[0].size() != ranks) return {};
  return {{own[0], lists[0]}};
}

// No `splits` means equal ones.
Tensors split_rows(const at::Tensor& tensor, std::vector<int64_t> splits, int ranks) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.dim() == 0) return {};
  if (splits.empty()) splits.assign(ranks, tensor.size(0) / ranks);
  if (c10::sum_integers(splits) != tensor.size(0)) return {};
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return tensor.split_with_sizes(splits);
}

// An error is left for whoever holds the work: other ranks may not see it at this point.
void wait_for_end(c10d::Work& work) {
  try {
    work.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// What ends a group's pending work. It keeps neither part alive until it is called.
std::function<void()> aborter(const std::shared_ptr<Channel>& channel, const BackendPtr& gloo) {
  return [weak_channel = std::weak_ptr(channel),
          weak_gloo = c10::weak_intrusive_ptr<c10d::Backend>(gloo)] {
    if (const auto channel = weak_channel.lock()) channel->abort();
    // Gloo cannot abort, and its destructor would wait for what was forwarded to it. So it leaks.
    std::ignore = weak_gloo.lock().release();
  };
}

// Without a channel, every call goes straight to Gloo.
class Backend final : public c10d::Backend {
 public:
  explicit Backend(BackendPtr gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::move(gloo)),
        channel_(connect_ranks(*gloo_)),
        timeout_(gloo_->getBackendOptions()->timeout) {}

  ~Backend() override { sequencer_->close(); }

  // NOLINTNEXTLINE(readability-const-return-type): the base class says so
  const std::string getBackendName() const override { return channel_ ? "shm" : "gloo"; }

  // Through shared memory, unless the arguments need Gloo.

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const bool is_single = tensors.size() == 1 && options.rootTensor == 0;
    return route(
        {Collective::Broadcast, each_alone(is_single ? tensors : Tensors()), {}, options.rootRank},
        tensors, options, [&] { return gloo_->broadcast(tensors, options); });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    auto operands = each_alone(tensors.size() == 1 ? tensors : Tensors());
    // c10d has no all-reduce into a new tensor, so Group passes its input in the one spare field.
    if (options.sparseIndices && !operands.empty()) operands[0].blocks = {*options.sparseIndices};
    return route({Collective::AllReduce, std::move(operands), to_reduction(options.reduceOp)},
                 tensors, options, [&] { return gloo_->allreduce(tensors, options); });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return route({Collective::AllReduce, each_alone(tensors), to_reduction(options.reduceOp)},
                 tensors, options, [&] { return gloo_->allreduce_coalesced(tensors, options); });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return route({Collective::AllGather, listed(inputs, outputs, size_)},
                 outputs.empty() ? Tensors() : outputs[0], options,
                 [&] { return gloo_->allgather(outputs, inputs, options); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return route({Collective::AllGather, {{input, {output}}}}, {output}, options, [&] {
      // Gloo takes only concatenated outputs, which SyncBatchNorm knows of "gloo" but not of "shm".
      const bool can_flatten = input.is_contiguous() && output.is_contiguous();
      at::Tensor whole = can_flatten ? output.view(-1) : output;
      at::Tensor own = can_flatten ? input.view(-1) : input;
      return gloo_->_allgather_base(whole, own, options);
    });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return route({Collective::AllGather, pairwise(inputs, outputs)}, outputs, options,
                 [&] { return gloo_->allgather_into_tensor_coalesced(outputs, inputs, options); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return route(
        {Collective::ReduceScatter, listed(outputs, inputs, size_), to_reduction(options.reduceOp)},
        outputs, options, [&] { return gloo_->reduce_scatter(outputs, inputs, options); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return route({Collective::ReduceScatter, {{output, {input}}}, to_reduction(options.reduceOp)},
                 {output}, options,
                 [&] { return gloo_->_reduce_scatter_base(output, input, options); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return route(
        {Collective::ReduceScatter, pairwise(outputs, inputs), to_reduction(options.reduceOp)},
        outputs, options,
        [&] { return gloo_->reduce_scatter_tensor_coalesced(outputs, inputs, options); });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    auto operands =
        pairwise(split_rows(input, input_splits, size_), split_rows(output, output_splits, size_));
    return route({Collective::AllToAll, std::move(operands)}, {output}, options, [&] {
      return gloo_->alltoall_base(output, input, output_splits, input_splits, options);
    });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return route({Collective::AllToAll, pairwise(inputs, outputs)}, outputs, options,
                 [&] { return gloo_->alltoall(outputs, inputs, options); });
  }

  // Like Gloo's, it first waits for this rank's earlier collectives.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    if (!channel_) return gloo_->barrier(options);
    return start("barrier", {}, options,
                 [earlier = started_.take_unfinished()](Channel& channel, milliseconds timeout) {
                   for (const WorkPtr& work : earlier) wait_for_end(*work);
                   meet(channel, "barrier", timeout);
                 });
  }

  // Through Gloo.

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return forward("all_reduce", options,
                   [&] { return gloo_->allreduce_sparse(tensors, options); });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return forward("reduce", options, [&] { return gloo_->reduce(tensors, options); });
  }

  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return forward("all_gather", options,
                   [&] { return gloo_->allgather_coalesced(outputs, inputs, options); });
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return forward("gather", options, [&] { return gloo_->gather(outputs, inputs, options); });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return forward("scatter", options, [&] { return gloo_->scatter(outputs, inputs, options); });
  }

  WorkPtr send(Tensors& tensors, int destination, int tag) override {
    return gloo_->send(tensors, destination, tag);
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    return gloo_->recv(tensors, source, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return gloo_->recvAnysource(tensors, tag);
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    gloo_->monitoredBarrier(options, wait_all_ranks);
  }

  // The group's settings and lifetime.

  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setSequenceNumberForGroup() override { gloo_->setSequenceNumberForGroup(); }
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
  void enableCollectivesTiming() override { gloo_->enableCollectivesTiming(); }
  bool supportsSplitting() const override { return gloo_->supportsSplitting(); }

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override {
    // PyTorch 2.11 asks once for each device, with one store. A second rendezvous there would read
    // the first one's addresses, and hang.
    if (store == split_store_.lock()) return split_part_.lock();
    BackendPtr part = gloo_->split(store, ranks, options);
    if (part) part = c10::make_intrusive<Backend>(part);
    split_store_ = store;
    split_part_ = part;
    return part;
  }

  BackendPtr merge(const c10::intrusive_ptr<c10d::Store>& store,
                   const c10::intrusive_ptr<Options>& options, const int& rank,
                   const int& size) override {
    return c10::make_intrusive<Backend>(gloo_->merge(store, options, rank, size));
  }

  void setTimeout(milliseconds timeout) override {
    timeout_ = timeout;
    gloo_->setTimeout(timeout);
  }

  void abort() override {
    if (channel_) channel_->abort();
    gloo_->abort();
  }

  void shutdown() override {
    if (python_is_handling_exception()) {
      sequencer_->drain_or_abort(Sequencer::Clock::now() + kExceptionGrace);
    } else {
      sequencer_->drain();
    }
    gloo_->shutdown();
  }

 private:
  static void meet(Channel& channel, std::string_view name, milliseconds timeout) {
    channel.begin({.name = name}, timeout);
    channel.exchange();
  }

  // `outputs` is what the call's future holds.
  template <class CallOptions, class ViaGloo>
  WorkPtr route(Request request, Tensors outputs, const CallOptions& options,
                const ViaGloo& via_gloo) {
    const char* name = request.name();
    if (!channel_ || !request.is_supported(size_)) return forward(name, options, via_gloo);
    return start(name, std::move(outputs), options,
                 [request = std::move(request)](Channel& channel, milliseconds timeout) {
                   request.run(channel, timeout);
                 });
  }

  // The ranks first meet in shared memory, or one that has made a different call would wait there
  // until the timeout.
  template <class CallOptions, class ViaGloo>
  WorkPtr forward(const char* name, const CallOptions& options, const ViaGloo& via_gloo) {
    if (!channel_) return via_gloo();
    start("announce", {}, options, [name](Channel& channel, milliseconds timeout) {
      meet(channel, std::string(name) + " via Gloo", timeout);
    });
    WorkPtr work = via_gloo();
    started_.add(work);
    return work;
  }

  using Step = std::function<void(Channel&, milliseconds)>;

  template <class CallOptions>
  WorkPtr start(const char* name, Tensors outputs, const CallOptions& options, Step step) {
    const milliseconds timeout =
        options.timeout == c10d::kUnsetTimeout ? timeout_.load() : options.timeout;
    auto work = c10::make_intrusive<Work>(rank_, name, std::move(outputs));
    if (!options.asyncOp) {
      sequencer_->run([&] { step(*channel_, timeout); });
      work->complete(nullptr);
      return work;
    }
    started_.add(work);
    sequencer_->submit(
        [step = std::move(step), channel = channel_, timeout] { step(*channel, timeout); },
        [work, callers_state = at::ThreadLocalState()](const std::exception_ptr& error) {
          const at::ThreadLocalStateGuard for_callbacks(callers_state);
          work->complete(error);
        });
    return work;
  }

  BackendPtr gloo_;
  std::shared_ptr<Channel> channel_;
  std::shared_ptr<Sequencer> sequencer_ = std::make_shared<Sequencer>(aborter(channel_, gloo_));
  std::atomic<milliseconds> timeout_;
  StartedWork started_;
  c10::weak_intrusive_ptr<c10d::Store> split_store_{c10::intrusive_ptr<c10d::Store>()};
  c10::weak_intrusive_ptr<c10d::Backend> split_part_{BackendPtr()};
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Python passes backends in and out inside a scratch group, so the library needs no binding.
  library.def("_upgrade_to_shm(str group) -> ()", [](std::string_view name) {
    const auto group = c10d::resolve_process_group(std::string(name));
    const BackendPtr backend = c10::make_intrusive<Backend>(group->getBackend(at::kCPU));
    group->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
  });
  library.def("_finish_shm_work() -> ()",
              [] { Sequencer::drain_or_abort_all(Sequencer::Clock::now() + kExitGrace); });
}

}  // namespace torch_ext::shm

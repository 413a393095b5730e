#include "shm/request.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>

#include "collectives/kernels.h"
#include "core/launch.h"
#include "shm/algorithms.h"

namespace torch_ext::shm {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_quantized() &&
         !tensor.is_nested();
}

bool has_blocks(Collective collective) {
  return collective == Collective::AllGather || collective == Collective::ReduceScatter;
}

std::byte* data(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

bool overlap(const std::byte* first, const std::byte* second, size_t bytes) {
  return first < second + bytes && second < first + bytes;
}

// Contiguous stand-ins for the tensors that need them.
class Staging {
 public:
  std::byte* dense(const at::Tensor& tensor, bool is_output) {
    return tensor.is_contiguous() ? data(tensor) : stand_in(tensor, is_output);
  }

  std::byte* stand_in(const at::Tensor& tensor, bool is_output) {
    // Only in this mode can any tensor be written, whatever mode or thread it was made in.
    const c10::InferenceMode writes_anything;
    copies_.push_back({tensor, tensor.clone(at::MemoryFormat::Contiguous), is_output});
    return data(copies_.back().dense);
  }

  void write_back() const {
    for (const Copy& copy : copies_) {
      const c10::InferenceMode writes_anything;
      const at::AutoDispatchBelowADInplaceOrView keeps_version;
      if (copy.is_output) copy.original.copy_(copy.dense);
    }
  }

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor dense;
    bool is_output;
  };
  std::vector<Copy> copies_;
};

// Any collective but an all-to-all.
void run_one(const Request& request, const Operands& operands, Channel& channel, const Call& call,
             std::chrono::milliseconds timeout) {
  const at::Tensor& own = operands.own;
  const size_t bytes = own.nbytes();
  const bool gathers = request.collective == Collective::AllGather;
  const bool only_reads = gathers || request.root == channel.rank();

  Staging staging;
  c10::SmallVector<std::byte*, 8> blocks;
  for (const at::Tensor& block : operands.blocks) {
    blocks.push_back(staging.dense(block, /*is_output=*/gathers));
  }
  while (has_blocks(request.collective) && std::ssize(blocks) < channel.size()) {
    blocks.push_back(blocks.back() + bytes);
  }
  std::byte* lone = staging.dense(own, /*is_output=*/!only_reads);
  for (int rank = 0; rank < std::ssize(blocks); ++rank) {
    const bool in_place = rank == channel.rank() && lone == blocks[rank];
    if (!in_place && overlap(lone, blocks[rank], bytes)) lone = staging.stand_in(own, !only_reads);
  }

  const Reduce reduce = [&](std::span<const void* const> sources, void* output, size_t length) {
    launch_cpu(ReduceRanksArgs{sources, output, static_cast<int64_t>(length / own.itemsize()),
                               own.scalar_type(), request.reduction.value()});
  };
  channel.begin(call, timeout);
  if (request.collective == Collective::Broadcast) {
    broadcast(channel, lone, bytes, static_cast<int>(request.root));
  } else if (request.collective == Collective::AllReduce) {
    all_reduce(channel, blocks.empty() ? lone : blocks[0], lone, bytes, reduce);
  } else if (gathers) {
    all_gather(channel, lone, blocks, bytes);
  } else {
    reduce_scatter(channel, blocks, lone, bytes, reduce);
  }
  staging.write_back();
}

void run_all_to_all(const Request& request, Channel& channel, std::chrono::milliseconds timeout) {
  Staging staging;
  std::vector<std::span<std::byte>> sent;
  std::vector<std::span<std::byte>> received;
  for (const auto& [own, blocks] : request.operands) {
    sent.emplace_back(staging.dense(own, /*is_output=*/false), own.nbytes());
    received.emplace_back(staging.dense(blocks[0], /*is_output=*/true), blocks[0].nbytes());
  }
  const char* dtype = c10::toString(request.operands[0].own.scalar_type());
  channel.begin({.name = {request.name()}, .dtype = {dtype}}, timeout);
  all_to_all(channel, sent, received);
  staging.write_back();
}

}  // namespace

const char* Request::name() const {
  constexpr std::array kNames{"broadcast", "all_reduce", "all_gather", "reduce_scatter",
                              "all_to_all"};
  return kNames[static_cast<size_t>(collective)];
}

bool Request::is_supported(int size) const {
  if (collective == Collective::Broadcast && (root < 0 || root >= size)) return false;
  const bool reduces =
      collective == Collective::AllReduce || collective == Collective::ReduceScatter;
  const auto is_valid = [&](const Operands& tensors) {
    const at::Tensor& own = tensors.own;
    if (!is_plain(own)) return false;
    if (collective == Collective::AllToAll) {
      const at::Tensor& block = tensors.blocks[0];
      return std::ssize(operands) == size && is_plain(block) && block.dtype() == own.dtype() &&
             own.dtype() == operands[0].own.dtype();
    }
    if (reduces && (!reduction || !can_reduce(own.scalar_type()))) return false;
    if (reduction == Reduction::Mean && own.scalar_type() == at::kBool) return false;
    const int64_t count = std::ssize(tensors.blocks);
    if (has_blocks(collective) && count != 1 && count != size) return false;
    const int64_t elements = own.numel() * (has_blocks(collective) ? size : 1);
    return std::ranges::all_of(tensors.blocks, [&](const at::Tensor& block) {
      return is_plain(block) && block.dtype() == own.dtype() && block.numel() * count == elements;
    });
  };
  return !operands.empty() && std::ranges::all_of(operands, is_valid);
}

void Request::run(Channel& channel, std::chrono::milliseconds timeout) const {
  if (collective == Collective::AllToAll) return run_all_to_all(*this, channel, timeout);
  constexpr std::array kOps{"sum", "mean", "prod", "max", "min"};
  for (const Operands& tensors : operands) {
    const bool scatters = collective == Collective::ReduceScatter;
    const Call call{
        .name = {name()},
        .dtype = {c10::toString(tensors.own.scalar_type())},
        .op = {reduction ? kOps[std::to_underlying(*reduction)] : ""},
        .elements = tensors.own.numel() * (scatters ? channel.size() : 1),
        .root = root,
        .tensors = std::ssize(operands),
    };
    run_one(*this, tensors, channel, call, timeout);
  }
}

}  // namespace torch_ext::shm

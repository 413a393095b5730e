// From c10d's tensors to the raw memory that the algorithms take.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <optional>
#include <vector>

#include "core/reduction.h"
#include "shm/channel.h"

namespace torch_ext::shm {

enum class Collective : uint8_t { Broadcast, AllReduce, AllGather, ReduceScatter, AllToAll };

// The tensors of one collective. A coalesced call has several. An all-to-all has one for each rank:
// what goes to it, and the one block that comes from it.
struct Operands {
  // This rank's data: in and out for a broadcast or an all-reduce.
  at::Tensor own;
  // An all-gather's output or a reduce-scatter's input: one tensor for each rank, or one for all.
  // For an all-reduce, its input, if that is not `own`.
  std::vector<at::Tensor> blocks;
};

struct Request {
  Collective collective;
  std::vector<Operands> operands;
  std::optional<Reduction> reduction;
  int64_t root = -1;

  const char* name() const;
  // False for what shared memory does not handle, and for bad arguments, which Gloo then reports.
  bool is_supported(int size) const;
  void run(Channel& channel, std::chrono::milliseconds timeout) const;
};

}  // namespace torch_ext::shm

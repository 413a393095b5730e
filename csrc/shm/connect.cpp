#include "shm/connect.h"

#include <ATen/ops/from_blob.h>

#include <system_error>
#include <utility>
#include <vector>

namespace torch_ext::shm {

std::shared_ptr<Channel> connect_ranks(c10d::Backend& gloo) {
  const int rank = gloo.getRank();
  const size_t bytes = Channel::segment_bytes(gloo.getSize());
  Segment::Address address{};
  std::shared_ptr<Channel> channel;
  const auto connect = [&] {
    try {
      auto segment = rank == 0 ? Segment::create(bytes) : Segment::open(address, bytes);
      if (!segment) return;
      address = segment->address();
      channel = std::make_shared<Channel>(std::move(segment), rank, gloo.getSize());
    } catch (const std::system_error& error) {
      TORCH_WARN("shm: no shared memory (", error.what(), "), so this group uses Gloo");
    }
  };
  const auto as_tensors = [](auto& value) {
    return std::vector{at::from_blob(&value, {sizeof(value)}, at::kByte)};
  };

  if (rank == 0) connect();
  std::vector<at::Tensor> message = as_tensors(address);
  gloo.broadcast(message)->wait();
  if (rank != 0) connect();

  bool all_connected = channel != nullptr;
  message = as_tensors(all_connected);
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MIN;
  gloo.allreduce(message, options)->wait();
  return all_connected ? channel : nullptr;
}

}  // namespace torch_ext::shm

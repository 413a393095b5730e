// How the ranks of a new group find their shared memory.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <memory>

#include "shm/channel.h"

namespace torch_ext::shm {

// Rank 0 makes a segment and the others open it. Unless all succeed, all get null.
std::shared_ptr<Channel> connect_ranks(c10d::Backend& gloo);

}  // namespace torch_ext::shm

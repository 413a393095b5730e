// Collectives on raw memory. Each follows Channel::begin(), and takes at least one round.
// Data streams through the boxes in pieces that stay in cache.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "shm/channel.h"

namespace torch_ext::shm {

// Combines one source per rank, in rank order. The output may be this rank's source.
using Reduce =
    std::function<void(std::span<const void* const> sources, void* output, size_t bytes)>;

void broadcast(Channel& channel, std::byte* data, size_t bytes, int root);

// `bytes` is the size of one rank's block. The lone block may be this rank's block of the others.
void all_gather(Channel& channel, const std::byte* input, std::span<std::byte* const> outputs,
                size_t bytes);
void reduce_scatter(Channel& channel, std::span<std::byte* const> inputs, std::byte* output,
                    size_t bytes, const Reduce& reduce);

// One block to and from each rank. Throws on every rank if a sender and its receiver disagree.
using Blocks = std::span<const std::span<std::byte>>;
void all_to_all(Channel& channel, Blocks sent, Blocks received);

// The output may be the input.
void all_reduce(Channel& channel, const std::byte* input, std::byte* output, size_t bytes,
                const Reduce& reduce);

}  // namespace torch_ext::shm

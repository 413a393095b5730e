#include "shm/algorithms.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace torch_ext::shm {
namespace {

// The most that one rank sends to another in a round: it should fit the L2 cache twice.
constexpr size_t kPieceBytes = size_t{256} << 10;
// Cuts fall on cache lines, and so between elements of any dtype.
constexpr size_t kCutBytes = 64;
// Up to here an all-reduce is cheaper in one round, with every rank reducing all of it.
constexpr size_t kOneRoundBytes = size_t{16} << 10;

void transfer(std::byte* to, const std::byte* from, size_t bytes) {
  if (to != from && bytes > 0) std::memcpy(to, from, bytes);
}

// Calls step(offset, length), once even for no bytes.
template <class Step>
void in_pieces(size_t bytes, size_t piece, const Step& step) {
  size_t offset = 0;
  do {
    step(offset, std::min(piece, bytes - offset));
    offset += piece;
  } while (offset < bytes);
}

// The piece size when an outbox holds one for each rank.
size_t addressed_piece(const Channel& channel) {
  return std::min(kPieceBytes, Channel::kBoxBytes / channel.size() / kCutBytes * kCutBytes);
}

// Reduces this rank's own piece with those at `position` in the other ranks' boxes.
void combine(const Channel& channel, const Reduce& reduce, const std::byte* own, size_t position,
             std::byte* output, size_t bytes) {
  if (channel.size() == 1) return transfer(output, own, bytes);
  std::vector<const void*> sources(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    sources[rank] = rank == channel.rank() ? own : channel.inbox(rank) + position;
  }
  reduce(sources, output, bytes);
}

template <class Body>
void for_other_ranks(const Channel& channel, const Body& body) {
  for (int step = 1; step < channel.size(); ++step) body((channel.rank() + step) % channel.size());
}

// Takes a round in which the ranks show the sizes of their blocks, and returns the largest.
size_t compare_blocks(Channel& channel, Blocks sent, Blocks received) {
  struct Sizes {
    size_t sent;
    size_t received;
  };
  const auto sizes = [&](int rank) { return reinterpret_cast<const Sizes*>(channel.inbox(rank)); };
  for (int rank = 0; rank < channel.size(); ++rank) {
    reinterpret_cast<Sizes*>(channel.outbox())[rank] = {sent[rank].size(), received[rank].size()};
  }
  channel.exchange();
  size_t largest = 0;
  for (int from = 0; from < channel.size(); ++from) {
    for (int to = 0; to < channel.size(); ++to) {
      const size_t bytes = sizes(from)[to].sent;
      if (const size_t expected = sizes(to)[from].received; bytes != expected) {
        throw std::runtime_error("shm: in all_to_all, rank " + std::to_string(to) + " expected " +
                                 std::to_string(expected) + " bytes from rank " +
                                 std::to_string(from) + ", which sent " + std::to_string(bytes));
      }
      largest = std::max(largest, bytes);
    }
  }
  return largest;
}

}  // namespace

void broadcast(Channel& channel, std::byte* data, size_t bytes, int root) {
  in_pieces(bytes, kPieceBytes, [&](size_t offset, size_t length) {
    if (channel.rank() == root) transfer(channel.outbox(), data + offset, length);
    channel.exchange();
    if (channel.rank() != root) transfer(data + offset, channel.inbox(root), length);
  });
}

void all_gather(Channel& channel, const std::byte* input, std::span<std::byte* const> outputs,
                size_t bytes) {
  in_pieces(bytes, kPieceBytes, [&](size_t offset, size_t length) {
    transfer(channel.outbox(), input + offset, length);
    channel.exchange();
    transfer(outputs[channel.rank()] + offset, input + offset, length);
    for_other_ranks(
        channel, [&](int rank) { transfer(outputs[rank] + offset, channel.inbox(rank), length); });
  });
}

void reduce_scatter(Channel& channel, std::span<std::byte* const> inputs, std::byte* output,
                    size_t bytes, const Reduce& reduce) {
  const size_t piece = addressed_piece(channel);
  in_pieces(bytes, piece, [&](size_t offset, size_t length) {
    for_other_ranks(channel, [&](int rank) {
      transfer(channel.outbox() + rank * piece, inputs[rank] + offset, length);
    });
    channel.exchange();
    combine(channel, reduce, inputs[channel.rank()] + offset, channel.rank() * piece,
            output + offset, length);
  });
}

void all_to_all(Channel& channel, Blocks sent, Blocks received) {
  const int self = channel.rank();
  const size_t piece = addressed_piece(channel);
  in_pieces(compare_blocks(channel, sent, received), piece, [&](size_t offset, size_t length) {
    const auto part = [&](std::span<std::byte> block) {
      const std::span<std::byte> rest = block.subspan(std::min(offset, block.size()));
      return rest.first(std::min(length, rest.size()));
    };
    for_other_ranks(channel, [&](int rank) {
      transfer(channel.outbox() + rank * piece, part(sent[rank]).data(), part(sent[rank]).size());
    });
    channel.exchange();
    for (int rank = 0; rank < channel.size(); ++rank) {
      const std::byte* source =
          rank == self ? part(sent[self]).data() : channel.inbox(rank) + self * piece;
      transfer(part(received[rank]).data(), source, part(received[rank]).size());
    }
  });
}

void all_reduce(Channel& channel, const std::byte* input, std::byte* output, size_t bytes,
                const Reduce& reduce) {
  const size_t size = channel.size();
  if (size <= 2 || bytes <= kOneRoundBytes) {
    return in_pieces(bytes, kPieceBytes, [&](size_t offset, size_t length) {
      transfer(channel.outbox(), input + offset, length);
      channel.exchange();
      combine(channel, reduce, input + offset, 0, output + offset, length);
    });
  }
  // Each rank reduces one share of a stretch, then all collect the shares.
  in_pieces(bytes, addressed_piece(channel) * size, [&](size_t offset, size_t length) {
    const size_t share = (length + size * kCutBytes - 1) / (size * kCutBytes) * kCutBytes;
    const auto start = [&](int rank) { return std::min(rank * share, length); };
    const auto extent = [&](int rank) { return start(rank + 1) - start(rank); };
    const int self = channel.rank();
    const std::byte* stretch = input + offset;
    std::byte* result = output + offset;

    for_other_ranks(channel, [&](int rank) {
      transfer(channel.outbox() + start(rank), stretch + start(rank), extent(rank));
    });
    channel.exchange();
    combine(channel, reduce, stretch + start(self), start(self), result + start(self),
            extent(self));
    transfer(channel.outbox(), result + start(self), extent(self));
    channel.exchange();
    for_other_ranks(channel, [&](int rank) {
      transfer(result + start(rank), channel.inbox(rank), extent(rank));
    });
  });
}

}  // namespace torch_ext::shm

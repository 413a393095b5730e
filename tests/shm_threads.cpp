// The shared-memory protocol with threads for ranks, for ThreadSanitizer. The ranks share one
// mapping, because the sanitizer tells memory apart by its address.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "shm/algorithms.h"
#include "shm/sequencer.h"

namespace {

using namespace torch_ext::shm;
using namespace std::chrono_literals;
using Values = std::vector<uint64_t>;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

std::byte* raw(Values& values, size_t start = 0) {
  return reinterpret_cast<std::byte*>(values.data() + start);
}

void add(std::span<const void* const> sources, void* output, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(uint64_t); ++i) {
    uint64_t sum = 0;
    for (const void* source : sources) sum += static_cast<const uint64_t*>(source)[i];
    static_cast<uint64_t*>(output)[i] = sum;
  }
}

// Element i of rank r's input is (r + 1) * (call + i).
void run_and_check(Channel& channel, int call, unsigned kind, size_t count) {
  const size_t rank = channel.rank();
  const size_t size = channel.size();
  const size_t bytes = count * sizeof(uint64_t);
  const uint64_t ranks_summed = size * (size + 1) / 2;
  Values own(count);
  Values whole(count * size);
  for (Values* values : {&own, &whole}) {
    for (size_t i = 0; i < values->size(); ++i) (*values)[i] = (rank + 1) * (call + i);
  }
  std::vector<std::byte*> blocks;
  for (size_t block = 0; block < size; ++block) blocks.push_back(raw(whole, block * count));
  const auto expect = [&](const uint64_t* values, uint64_t factor, size_t start) {
    for (size_t i = 0; i < count; ++i) require(values[i] == factor * (call + start + i), "a value");
  };

  channel.begin({.elements = static_cast<int64_t>(count), .root = kind}, 100s);
  if (kind == 0) {
    broadcast(channel, raw(own), bytes, static_cast<int>(call % size));
    expect(own.data(), call % size + 1, 0);
  } else if (kind == 1) {
    all_reduce(channel, raw(own), raw(own), bytes, add);
    expect(own.data(), ranks_summed, 0);
  } else if (kind == 2) {
    reduce_scatter(channel, blocks, raw(own), bytes, add);
    expect(own.data(), ranks_summed, rank * count);
  } else if (kind == 3) {
    std::vector<std::span<std::byte>> sent(size, {raw(own), bytes});
    std::vector<std::span<std::byte>> received;
    for (std::byte* block : blocks) received.emplace_back(block, bytes);
    all_to_all(channel, sent, received);
  } else {
    all_gather(channel, raw(own), blocks, bytes);
  }
  if (kind >= 3) {
    for (size_t block = 0; block < size; ++block)
      expect(whole.data() + block * count, block + 1, 0);
  }
}

void expect_error(Channel& channel, const Call& call) {
  try {
    channel.begin(call, 100s);
    channel.exchange();
  } catch (const std::runtime_error&) {
    return;
  }
  require(false, "an error");
}

void run_rank(Channel& channel) {
  const auto sequencer = std::make_shared<Sequencer>();
  std::mt19937 shared_choices;
  std::mt19937 own_choices(channel.rank());
  for (int call = 0; call < 400; ++call) {
    const bool is_large = call % 50 < 5;
    const unsigned kind = is_large ? call % 5 : shared_choices() % 5;
    const size_t count = is_large ? 70'000 + call : shared_choices() % 3000;
    const bool disagrees = call % 37 == 0;
    const auto body = [&channel, call, kind, count, disagrees] {
      if (disagrees) expect_error(channel, {.elements = channel.rank()});
      run_and_check(channel, call, kind, count);
    };
    if (own_choices() % 2 == 0) {
      sequencer->run(body);
    } else {
      sequencer->submit(body, [](const std::exception_ptr& error) { require(!error, "no error"); });
    }
  }
  sequencer->drain();
  sequencer->close();
}

}  // namespace

int main() {
  for (const int size : {2, 3, 4}) {
    const std::shared_ptr<Segment> segment = Segment::create(Channel::segment_bytes(size));
    std::vector<Channel> channels;
    for (int rank = 0; rank < size; ++rank) channels.emplace_back(segment, rank, size);
    {
      std::vector<std::jthread> ranks;
      for (Channel& channel : channels) ranks.emplace_back([&channel] { run_rank(channel); });
    }
    const std::jthread waiter([&] { expect_error(channels[0], {}); });
    channels[1].abort();
  }
}

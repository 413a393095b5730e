#include "block.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace torch_ext::emulation {
namespace {

constexpr std::byte kNan{0xff};  // repeated, in every floating type

struct Load {
  uint32_t bytes;
  std::function<void()> write;
};

struct Mbarrier {
  int arrivals;
  int missing_arrivals;
  int64_t missing_bytes;
  uint32_t parity;  // of the phase in progress
  std::vector<Load> loads;
  Sleepers sleepers;

  void end_phase_if_complete() {
    if (missing_arrivals != 0 || missing_bytes != 0) return;
    missing_arrivals = arrivals;
    parity ^= 1;
    wake(sleepers);
  }
};

struct NamedBarrier {
  int arrived;
  Sleepers sleepers;
};

struct Block {
  std::vector<std::byte> shared;
  unsigned running_threads;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::array<NamedBarrier, 16> named_barriers;
};

std::optional<Block> block;

Mbarrier& mbarrier_at(uint32_t address) {
  const auto found = block->mbarriers.find(address);
  require(found != block->mbarriers.end(), "an mbarrier is used that nobody has initialised");
  return found->second;
}

void end_block() {
  for (const auto& [address, mbarrier] : block->mbarriers) {
    require(mbarrier.loads.empty(), "a block ends while a copy to its shared memory is in flight");
  }
  for (const NamedBarrier& barrier : block->named_barriers) {
    require(barrier.arrived == 0, "a block ends with arrivals left at a named barrier");
  }
  block.reset();
}

}  // namespace

void run_grid_with_shared_memory(dim3 grid, dim3 threads, int bytes,
                                 const std::function<void()>& kernel) {
  require(bytes <= 227 << 10, "a block has at most 227 KiB of shared memory");
  run_grid(grid, threads, [&] {
    if (!block) block = Block{std::vector(bytes, kNan), threads.x * threads.y * threads.z};
    kernel();
    if (--block->running_threads == 0) end_block();
  });
}

std::byte* shared_at(uint32_t address, uint32_t bytes, uint32_t alignment) {
  require(address % alignment == 0, "a misaligned access to shared memory");
  require(address >= kSharedBegin && size_t{address} - kSharedBegin + bytes <= block->shared.size(),
          "an access outside shared memory");
  return block->shared.data() + (address - kSharedBegin);
}

void poison_shared(uint32_t address, uint32_t bytes) {
  std::fill_n(shared_at(address, bytes, 1), bytes, kNan);
}

void init_mbarrier(uint32_t address, int arrivals) {
  shared_at(address, sizeof(uint64_t), sizeof(uint64_t));
  block->mbarriers[address] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void arrive_at_mbarrier(uint32_t address, uint32_t announced_bytes) {
  Mbarrier& mbarrier = mbarrier_at(address);
  require(mbarrier.missing_arrivals > 0, "an mbarrier gets more arrivals than its phase takes");
  mbarrier.missing_bytes += announced_bytes;
  --mbarrier.missing_arrivals;
  mbarrier.end_phase_if_complete();
}

void wait_for_mbarrier(uint32_t address, uint32_t parity) {
  Mbarrier& mbarrier = mbarrier_at(address);
  while (mbarrier.parity == parity) {
    if (mbarrier.loads.empty()) {
      sleep_among(mbarrier.sleepers);
      continue;
    }
    // One at a time, since a phase that announced too few bytes ends before the last.
    const Load load = std::move(mbarrier.loads.front());
    mbarrier.loads.erase(mbarrier.loads.begin());
    load.write();
    mbarrier.missing_bytes -= load.bytes;
    mbarrier.end_phase_if_complete();
  }
}

void start_load(uint32_t to, uint32_t bytes, uint32_t mbarrier, std::function<void()> write) {
  poison_shared(to, bytes);
  mbarrier_at(mbarrier).loads.push_back({bytes, std::move(write)});
  wake(mbarrier_at(mbarrier).sleepers);
}

void arrive_at_named_barrier(int id, int threads, bool waits) {
  require(id > 0 && id < std::ssize(block->named_barriers), "named barriers are 1 to 15");
  NamedBarrier& barrier = block->named_barriers[id];
  if (++barrier.arrived == threads) {
    barrier.arrived = 0;
    wake(barrier.sleepers);
  } else if (waits) {
    sleep_among(barrier.sleepers);
  }
}

}  // namespace torch_ext::emulation

// The CUDA scatter's tuning constants.
#pragma once

#include <cstdint>

namespace torch_ext::scattering {

constexpr int kThreads = 256;
// The most that a block gets without asking for more at launch.
constexpr int kSharedBytes = 48 * 1024;
// The elements that a block should take in shared memory, to repay its barriers.
constexpr int64_t kBlockWork = 4096;

// Blocks of reduce_items() on one multiprocessor. The vectorized form needs fewer registers.
constexpr int resident_blocks(bool vectorized) {
  return vectorized ? 6 : 4;
}

// Atomics are slow where they miss the L2 cache. So a tile of columns has this many slots at most,
// and a single column is reduced in passes over this many bytes of slots, if a few will do.
constexpr int64_t kSlotsPerTile = 1 << 20;
constexpr int64_t kBytesPerPass = 16 << 20;
constexpr int64_t kMostPasses = 6;

// From this many lanes that name one slot, a warp's shuffles cost less than their atomics.
constexpr int kFewestLanesToJoin = 6;

}  // namespace torch_ext::scattering

// The CUDA shuffle's tuning constants. None changes a result.
#pragma once

#include <cstdint>

namespace torch_ext::shuffle {

constexpr int kThreads = 256;
// Finding a pack's sources takes several divisions, which this many tiles share.
constexpr int kTilesPerThread = 4;
// So that a warp's stores fall into one tile, and are coalesced.
constexpr int64_t kMinTileBytes = 2048;

}  // namespace torch_ext::shuffle

// The CPU shuffle's tuning constants. None changes a result.
#pragma once

#include <cstdint>

namespace torch_ext::shuffle {

// A tile that is copied once need fit no cache. Larger ones spend less on finding their channels.
constexpr int64_t kTileBytes = 256 << 10;
constexpr int64_t kPlanesPerTile = 512;
// A tile that takes several passes has to stay in the cache between them.
constexpr int64_t kRevisitedTileBytes = 64 << 10;

// Enough that one tile more or less hardly shows, as long as each repays its set-up.
constexpr int64_t kTilesPerCpuThread = 8;
constexpr int64_t kSmallestTileBytes = 16 << 10;

// A transposed input's tile, along the input's dense dimension and along the output's. Both then
// use whole cache lines.
constexpr int64_t kTransposedExtent = 64;
constexpr int64_t kTransposedLineBytes = 1 << 10;

}  // namespace torch_ext::shuffle

// The CPU scatter's tuning constants. Those that choose tiles, splits, chunks and pieces also
// choose the order of a sum, so none of them may depend on the number of threads.
#pragma once

#include "cpu/tuning.h"
#include "scatter/kernels.h"

namespace torch_ext::scattering {

// Elements in a buffer on the stack. A few such buffers fit in the L1 cache together.
constexpr int64_t kChunk = 2048;
// Elements in one part of a plain copy, which needs no buffer.
constexpr int64_t kCopyChunk = 32 << 10;

// For cpu::parallel_for: a pass in order over an element, and an item that follows its index.
constexpr int64_t kWorkPerElement = 16, kWorkPerItem = 32;
constexpr int64_t kItemsPerThread = cpu::kWorkPerThread / kWorkPerItem;

// The float32 slots that fit in one core's L2 cache, as a tile's should.
constexpr int64_t kCachedSlots = (1 << 20) / sizeof(float);
// Narrower tiles would use too little of the cache lines and pages that they touch.
constexpr int64_t kNarrowestTile = 32;
// A tile with more inners is cut along them instead of split, which needs no extra slots.
constexpr int64_t kWidestSplitTile = 128;
// Splits stop at this many tasks in all, since each costs two passes over the slots.
constexpr int64_t kEnoughTasks = 16;
// With fewer slots in a tile, threads that work in the output contend for its cache lines.
constexpr int64_t kFewestSlotsInPlace = 1024;

// Prefetching. The hardware's stops at each page, and cannot know what an index names.
constexpr int64_t kItemsAhead = 512;
constexpr int64_t kRowsAhead = 16, kBytesAhead = 512;  // the hardware fetches the rest of a row

// A slot's rows are reduced in pieces of this many, so that rounding errors grow slowly.
constexpr int64_t kRowsPerPiece = 512;
// Fewer items do not repay the search for a hot slot.
constexpr int64_t kFewestItemsForHotSlot = 256;

// Whether the loops over items vectorise along the rows.
constexpr bool has_wide_rows(const Problem& problem) {
  return problem.moves_rows() && problem.inners >= 8;
}

// Whether so few slots are named that a pass over the items costs less than one over the slots.
constexpr bool is_sparse(const Problem& problem) {
  return problem.slots > (has_wide_rows(problem) ? 4 : 8) * problem.positions;
}

}  // namespace torch_ext::scattering

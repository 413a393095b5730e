// Reduces all of a tile's items into its slots, in an order that does not depend on the threads.
// A tile may be split along middle, as in a split-K GEMM: each split has slots of its own.
#pragma once

#include "scatter/cpu/hot_slot.h"
#include "scatter/cpu/tiling.h"

namespace torch_ext::scattering {
namespace {

// A value and a count for each slot of a tile, or each item of a chunk. Either may be null.
struct Tally {
  View values, counts;
};

// Gives what a chunk's items add to their slots, for which it may use the buffers.
using FindTerms = c10::function_ref<Tally(const Items&, AnyBuffer&, Buffer<Count>&)>;

// Terms that count each item once.
View ones(const Box& chunk) {
  static constexpr auto kOnes = [] {
    Buffer<Count> buffer{};
    buffer.fill(1);
    return buffer;
  }();
  return contiguous(kOnes.data(), chunk);
}

void reduce_box(const Tile& tile, const Box& box, const Tally& tally, FindTerms find_terms) {
  AnyBuffer index, values;
  Buffer<Count> counts;
  Chunks(box).in_order([&](const Box& chunk) {
    const Items items(tile, chunk, index);
    const Tally terms = find_terms(items, values, counts);
    const auto add = [&](Mode mode, const View& slots, const View& addends) {
      if (slots.data == nullptr) return;
      if (tile.has_one_inner) return merge_with_hot_slot(mode, items, slots, addends);
      merge_items(mode, items, slots, addends);
    };
    add(tile.mode, tally.values, terms.values);
    add(Mode::Sum, tally.counts, terms.counts);
  });
}

// Where the tile is split, the tally must be contiguous.
void reduce_tile(const Tile& tile, const Tally& tally, FindTerms find_terms) {
  const Box items = all_items(tile);
  if (tile.splits == 1) return reduce_box(tile, items, tally, find_terms);

  // The first split works in the tile's own slots, and each other one in a new array like them.
  const auto slots_like = [&](const View& own, Mode mode) {
    if (own.data == nullptr) return own;
    const Box slots = all_slots(tile);
    const View fresh =
        contiguous(tile.allocate(slots.size() * element_bytes(own)), own.dtype, slots);
    copy_slots(tile, identities(mode, own.dtype), fresh);
    return fresh;
  };
  std::array<Tally, kEnoughTasks> tallies{tally};
  cpu::parallel_for(tile.splits, items.size() * kWorkPerItem, [&](int64_t begin, int64_t end) {
    for (int64_t split = begin; split < end; ++split) {
      if (split > 0) {
        tallies[split] = {slots_like(tally.values, tile.mode), slots_like(tally.counts, Mode::Sum)};
      }
      Box own = items;
      own.middle = items.middles * split / tile.splits;
      own.middles = items.middles * (split + 1) / tile.splits - own.middle;
      reduce_box(tile, own, tallies[split], find_terms);
    }
  });
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    const auto add = [&](Mode mode, const View& own, const View& other) {
      if (own.data == nullptr) return;
      merge_untyped_run(mode, own.dtype, address(own, chunk), address(other, chunk), chunk.size());
    };
    for (int64_t split = 1; split < tile.splits; ++split) {
      add(tile.mode, tally.values, tallies[split].values);
      add(Mode::Sum, tally.counts, tallies[split].counts);
    }
  });
}

}  // namespace
}  // namespace torch_ext::scattering

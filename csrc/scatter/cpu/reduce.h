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

// The slots of all splits but the first, which works in the tile's own.
class SplitSlots {
 public:
  SplitSlots(const Tile& tile, Mode mode, const View& own)
      : tile_(tile),
        mode_(mode),
        own_(own),
        stride_(own.data ? round_up(all_slots(tile).size() * element_bytes(own), kCacheLine) : 0),
        memory_(own.data ? tile.allocate((tile.splits - 1) * stride_) : nullptr) {}

  View start(int64_t split) const {
    if (split == 0 || !memory_) return own_;
    copy_slots(tile_, Identity(mode_, own_.dtype).view(), of(split));
    return of(split);
  }

  void merge(const Box& chunk) const {
    for (int64_t split = 1; memory_ && split < tile_.splits; ++split) {
      merge_untyped_run(mode_, own_.dtype, address(own_, chunk), address(of(split), chunk),
                        chunk.size());
    }
  }

 private:
  View of(int64_t split) const {
    return contiguous(static_cast<char*>(memory_.get()) + (split - 1) * stride_, own_.dtype,
                      all_slots(tile_));
  }

  const Tile& tile_;
  Mode mode_;
  View own_;
  int64_t stride_;
  std::shared_ptr<void> memory_;
};

// Where the tile is split, the tally must be contiguous.
void reduce_tile(const Tile& tile, const Tally& tally, FindTerms find_terms) {
  const Box items = all_items(tile);
  if (tile.splits == 1) return reduce_box(tile, items, tally, find_terms);

  const SplitSlots values(tile, tile.mode, tally.values);
  const SplitSlots counts(tile, Mode::Sum, tally.counts);
  cpu::parallel_for(tile.splits, items.size() * kWorkPerItem, [&](int64_t begin, int64_t end) {
    for (int64_t split = begin; split < end; ++split) {
      Box own = items;
      own.middle = items.middles * split / tile.splits;
      own.middles = items.middles * (split + 1) / tile.splits - own.middle;
      reduce_box(tile, own, {values.start(split), counts.start(split)}, find_terms);
    }
  });
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    values.merge(chunk);
    counts.merge(chunk);
  });
}

}  // namespace
}  // namespace torch_ext::scattering

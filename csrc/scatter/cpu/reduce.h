// Merges all of a tile's items into its slots, in an order that does not depend on the threads.
#pragma once

#include "scatter/cpu/hot_slot.h"
#include "scatter/cpu/tiling.h"

namespace torch_ext::scattering {
namespace {

// Over a tile's slots, or over a chunk's items. Either may be null.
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
  return packed(kOnes.data(), chunk);
}

void fold_box(const Tile& tile, const Box& box, const Tally& tally, FindTerms find_terms,
              Range range) {
  AnyBuffer index, values;
  Buffer<Count> counts;
  Chunks(box).in_order([&](const Box& chunk) {
    const Items items(tile, chunk, index);
    const Tally terms = find_terms(items, values, counts);
    const auto add = [&](Mode mode, const View& slots, const View& addends) {
      if (slots.data == nullptr) return;
      if (tile.has_lines) return merge_line(mode, items, slots, addends, range);
      merge_items(mode, items, slots, addends);
    };
    add(tile.mode, tally.values, terms.values);
    add(Mode::Sum, tally.counts, terms.counts);
  });
}

// The slots of all parts but the first, which goes straight to the tally's own.
class PartSlots {
 public:
  PartSlots(const Tile& tile, Mode mode, const View& own)
      : tile_(tile),
        mode_(mode),
        own_(own),
        stride_(own.data ? round_up(all_slots(tile).size() * element_bytes(own), kCacheLine) : 0),
        memory_(own.data ? tile.allocate((tile.parts - 1) * stride_) : nullptr) {}

  View start(int64_t part) const {
    if (part == 0 || !memory_) return own_;
    copy_slots(tile_, Constant(mode_, own_.dtype).view(), of(part));
    return of(part);
  }

  void merge(const Box& chunk) const {
    for (int64_t part = 1; memory_ && part < tile_.parts; ++part) {
      merge_packed(mode_, own_.dtype, address(own_, chunk), address(of(part), chunk), chunk.size());
    }
  }

 private:
  View of(int64_t part) const {
    return packed(static_cast<char*>(memory_.get()) + (part - 1) * stride_, own_.dtype,
                  all_slots(tile_));
  }

  const Tile& tile_;
  Mode mode_;
  View own_;
  int64_t stride_;
  std::shared_ptr<void> memory_;
};

// Where the tile has several parts, the tally must be packed.
void fold(const Tile& tile, const Tally& tally, FindTerms find_terms) {
  const Box items = all_items(tile);
  if (tile.parts == 1) {
    // Every thread reads all items, which pays once the slots miss the cache.
    const bool splits = tile.has_lines && tile.outers == 1 && tile.positions > 4 * kGrain;
    const View& slots = tally.values.data != nullptr ? tally.values : tally.counts;
    parallel(tile.slots, splits ? 2 * kCacheBytes / element_bytes(slots) : tile.slots,
             [&](int64_t begin, int64_t end) {
               fold_box(tile, items, tally, find_terms, Range(begin, end - begin));
             });
    return;
  }

  // What a replace folds in parts are positions.
  const PartSlots values(tile, tile.mode == Mode::Replace ? Mode::Max : tile.mode, tally.values);
  const PartSlots counts(tile, Mode::Sum, tally.counts);
  parallel(tile.parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      Box own = items;
      own.middle = items.middles * part / tile.parts;
      own.middles = items.middles * (part + 1) / tile.parts - own.middle;
      fold_box(tile, own, {values.start(part), counts.start(part)}, find_terms,
               Range(0, tile.slots));
    }
  });
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    values.merge(chunk);
    counts.merge(chunk);
  });
}

}  // namespace
}  // namespace torch_ext::scattering

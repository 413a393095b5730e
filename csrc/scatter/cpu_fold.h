// Merges all of a tile's items into its slots, in an order that does not depend on the threads.
#pragma once

#include "scatter/cpu_items.h"
#include "scatter/cpu_runs.h"
#include "scatter/cpu_tiling.h"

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

void merge_packed(Mode mode, ScalarType dtype, void* into, const void* from, int64_t size) {
  dispatch_merged(dtype, [&]<class T>(T) {
    merge_run(mode, static_cast<T*>(into), static_cast<const T*>(from), size);
  });
}

// The slots of a line that one thread works on.
struct Range {
  uint64_t begin, size;

  bool holds(uint64_t slot) const { return slot - begin < size; }
};

constexpr int64_t kLanes = 64;
constexpr uint64_t kNoSlot = -1;

// A slot that a third of the items name, if they are a long and packed part of one line.
uint64_t hot_slot(const Items& items) {
  const int64_t size = items.box.middles;
  if (size < 4 * kLanes || items.box.outers > 1 || items.index.middle_stride != 1) return kNoSlot;
  const auto* index = static_cast<const int64_t*>(items.index.data);
  const int64_t a = index[0], b = index[size / 3], c = index[size / 2], d = index[size - 1];
  const int64_t guess = a == b || a == c || a == d ? a : b == c || b == d ? b : c;
  const bool recurs = (a == guess) + (b == guess) + (c == guess) + (d == guess) > 1;
  const bool hot = recurs && 3 * std::count(index, index + size, guess) > size;
  return hot ? checked_slot(guess, items.slots) : kNoSlot;
}

// Within one line, two kinds of items are diverted to spare lanes, without a branch. Those of a hot
// slot would each wait for the last, and are merged afterwards. Other threads' are dropped.
void merge_chunk(const Tile& tile, Mode mode, Items items, const View& slots, const View& values,
                 Range range) {
  const uint64_t hot = tile.has_lines && mode != Mode::Replace ? hot_slot(items) : kNoSlot;
  if (hot == kNoSlot && range.size == items.slots) return merge_items(mode, items, slots, values);

  alignas(kCacheLine) std::array<std::byte, 2 * kLanes * sizeof(int64_t)> spare;
  const Box lanes{0, 0, 0, 1, 2 * kLanes, 1};
  const Constant start(mode, slots.dtype);
  copy_box(start.view(), packed(spare.data(), slots.dtype, lanes), lanes);
  const int64_t bytes = element_bytes(slots);
  auto* line = static_cast<std::byte*>(address(slots, RowPart{items.box.outer, 0, 0, 1}));
  // Places count from the lower of the two addresses, as a negative one would count from the end.
  const int64_t distance =
      (reinterpret_cast<intptr_t>(spare.data()) - reinterpret_cast<intptr_t>(line)) / bytes;
  const int64_t first_lane = std::max<int64_t>(distance, 0), first_slot = first_lane - distance;
  Buffer<int64_t> buffer, places;
  const Box whole{0, 0, 0, 1, items.box.middles, 1};
  locate(read(items.index, whole, buffer), whole.middles, items.slots, places.data(),
         [=](int64_t k, uint64_t slot) -> int64_t {
           const int64_t lane = first_lane + (k & (kLanes - 1));
           const int64_t place = slot == hot ? lane : first_slot + static_cast<int64_t>(slot);
           return range.holds(slot) ? place : lane + kLanes;
         });
  items.upcoming =
      address(tile.index, RowPart{items.box.outer, items.box.middle + whole.middles, 0, 1});
  items.box = whole;
  items.index = packed(places.data(), whole);
  items.slots = kNoSlot;
  const View both = packed(distance < 0 ? spare.data() : line, slots.dtype, whole);
  merge_items(mode, items, both, values);

  if (!range.holds(hot)) return;
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    merge_packed(mode, slots.dtype, spare.data(), &spare[half * bytes], half);
  }
  merge_packed(mode, slots.dtype, line + hot * bytes, spare.data(), 1);
}

void fold_box(const Tile& tile, const Box& box, const Tally& tally, FindTerms find_terms,
              Range range) {
  AnyBuffer index, values;
  Buffer<Count> counts;
  Chunks(box).in_order([&](const Box& chunk) {
    const Items items(tile, chunk, index);
    const Tally terms = find_terms(items, values, counts);
    if (tally.values.data) merge_chunk(tile, tile.mode, items, tally.values, terms.values, range);
    if (tally.counts.data) merge_chunk(tile, Mode::Sum, items, tally.counts, terms.counts, range);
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

  const PartSlots values(tile, tile.mode, tally.values), counts(tile, Mode::Sum, tally.counts);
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

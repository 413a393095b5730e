// Any index. Items reach only the slots of their own outer and inner, so the tensors are cut along
// those into tiles whose slots stay in cache. Threads take whole tiles, or share one when there are
// few. The order in which a slot's values are merged depends on the shape alone.
#pragma once

#include <c10/core/ScalarType.h>

#include <bit>
#include <cmath>
#include <utility>

#include "scatter/cpu_runs.h"

namespace torch_ext::scattering {
namespace {

constexpr int64_t kCachedSlots = 1 << 18;
constexpr int64_t kEnoughTasks = 16;

class Tiling {
 public:
  explicit Tiling(const Problem& problem) : problem_(problem) {
    const int64_t longer = std::max(problem.slots, problem.positions);
    inners_ = std::min(problem.inners, kChunk);
    const auto halve = [&] { inners_ = round_up(ceil_div(inners_, 2), 16); };
    while (inners_ > 32 && problem.slots * inners_ > kCachedSlots) halve();
    while (inners_ > 64 && longer * inners_ > 3 * kGrain && count() * parts() < kEnoughTasks) {
      halve();
    }
    outers_ = std::clamp<int64_t>(kGrain / (longer * inners_), 1, problem.outers);
  }

  int64_t count() const { return ceil_div(problem_.outers, outers_) * columns(); }
  int64_t slots_per_tile() const { return outers_ * problem_.slots * inners_; }

  // Into how many parts, each with slots of its own, a tile's items are split.
  int64_t parts() const {
    const int64_t items = outers_ * problem_.positions * inners_;
    const int64_t parts =
        std::min(items / std::max(2 * slots_per_tile(), kGrain), kEnoughTasks / count());
    return problem_.mode == Mode::Replace || parts == 0 ? 1 : std::bit_floor<uint64_t>(parts);
  }

  Box box(int64_t tile, int64_t middles) const {
    const int64_t outer = tile / columns() * outers_;
    const int64_t inner = tile % columns() * inners_;
    return {outer,   0,
            inner,   std::min(outers_, problem_.outers - outer),
            middles, std::min(inners_, problem_.inners - inner)};
  }

  // Calls body(begin, end) on ranges of tiles.
  void for_ranges(c10::function_ref<void(int64_t, int64_t)> body) const {
    const bool few = count() < at::get_num_threads() && count() < parts();
    if (few || count() == 1) return body(0, count());
    parallel(count(), 1, body);
  }

 private:
  int64_t columns() const { return ceil_div(problem_.inners, inners_); }

  const Problem& problem_;
  int64_t outers_ = 1, inners_;
};

// Loops over the items of a chunk while the next chunk of a tensor or two arrives from memory.
// Without this, reading a chunk and working on it would take turns.
class Lookahead {
 public:
  // `direction` is 1, or -1 where chunks are taken from last to first.
  Lookahead(const View& first, const View& second, const Box& items, int64_t direction = 1)
      : first_(stream(first, items, direction)), second_(stream(second, items, direction)) {}

  template <class Body>
  TE_HOST_DEVICE void for_items(int64_t size, const Body& body) const {
    const Stream first = first_, second = second_;
    int64_t k = 0;
    for (; k + 8 <= size; k += 8) {
      __builtin_prefetch(first.start + k * first.step);
      __builtin_prefetch(second.start + k * second.step);
#pragma GCC unroll 8
      for (int64_t lane = 0; lane < 8; ++lane) body(k + lane);
    }
    for (; k < size; ++k) body(k);
  }

 private:
  struct Stream {
    const char* start;
    int64_t step;
  };

  // Boxes that are not packed are fetched as they are copied.
  Stream stream(const View& view, const Box& items, int64_t direction) const {
    if (!is_packed(view, items)) return {reinterpret_cast<const char*>(this), 0};
    const auto bytes = static_cast<int64_t>(c10::elementSize(view.dtype));
    const int64_t next =
        view.offset(items.outer, items.middle, items.inner) + direction * items.size();
    return {static_cast<const char*>(view.data) + next * bytes, bytes};
  }

  Stream first_, second_;
};

struct Tile {
  const Problem& problem;
  Box slots;
  Chunks slot_chunks, item_chunks;
  int64_t parts;
  Buffer<int64_t> line_starts;  // per item of a chunk: the slot that index 0 would name

  Tile(const Problem& problem, const Tiling& tiling, int64_t number)
      : problem(problem),
        slots(tiling.box(number, problem.slots)),
        slot_chunks(slots),
        item_chunks(tiling.box(number, problem.positions)),
        parts(tiling.parts()) {
    const Box chunk = item_chunks[0];
    if (chunk.middles == chunk.size()) return;
    int64_t* start = line_starts.data();
    for (int64_t outer = 0; outer < chunk.outers; ++outer) {
      for (int64_t k = 0, inner = 0; k < chunk.middles * chunk.inners; ++k) {
        *start++ = outer * slots.middles * slots.inners + inner;
        inner = inner + 1 == chunk.inners ? 0 : inner + 1;
      }
    }
  }

  // Finds each item's place among the tile's packed slots.
  void locate(const Box& items, Buffer<int64_t>& places) const {
    const uint64_t width = slots.inners;
    const uint64_t first = (items.outer - slots.outer) * slots.middles * width;
    if (items.middles == items.size()) {
      read_index(problem, items, places.data(),
                 [&](int64_t, uint64_t slot) { return first + slot; });
    } else {
      read_index(problem, items, places.data(),
                 [&](int64_t k, uint64_t slot) { return first + line_starts[k] + slot * width; });
    }
  }

  // The tile's slots of a tensor, packed.
  template <class A>
  const A* read_all(const View& view, Scratch<A>& scratch) const {
    if (const A* values = in_place<A>(view, slots)) return values;
    A* values = scratch.get();
    slot_chunks.for_each(
        [&](const Box& chunk, int64_t at) { copy_from(view, chunk, values + at); });
    return values;
  }
};

// Arrays over a tile's slots, or over a chunk's items. Either may be null.
template <class A>
struct Tally {
  A* values;
  Count* counts;
};

// For each byte, the numbers of its set bits.
using SetBits = uint16_t __attribute__((vector_size(16)));
constexpr auto kSetBits = [] {
  std::array<std::array<uint16_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < table.size(); ++byte) {
    for (unsigned bits = byte, k = 0; bits != 0; bits &= bits - 1) {
      table[byte][k++] = std::countr_zero(bits);
    }
  }
  return table;
}();

// What a chunk's items add to their slots. Without counts, each item counts once.
template <class A>
struct Terms {
  int64_t size;
  const A* values = nullptr;
  const Count* counts = nullptr;
  Buffer<int64_t> places;
  Buffer<A> value_buffer;
  Buffer<Count> count_buffer;

  // Keeps the items whose place is in [begin, end) and is not `except`.
  void keep(int64_t begin, int64_t end, int64_t except) {
    const int64_t before = size;
    std::array<uint8_t, kChunk + 8> flags;
    for (int64_t k = 0; k < before; ++k) {
      flags[k] = (places[k] >= begin) & (places[k] < end) & (places[k] != except);
    }
    std::fill_n(&flags[before], 8, 0);

    // Eight at a time: the product gathers their flags into the top byte.
    std::array<uint16_t, kChunk + 8> kept;
    int64_t found = 0;
    for (int64_t first = 0; first < before; first += 8) {
      uint64_t bytes = 0;
      std::memcpy(&bytes, &flags[first], 8);
      const auto bits = std::bit_cast<SetBits>(kSetBits[bytes * 0x0102040810204080 >> 56]);
      const SetBits numbers = bits + static_cast<uint16_t>(first);
      std::memcpy(&kept[found], &numbers, sizeof(numbers));
      found += static_cast<int64_t>(bytes * 0x0101010101010101 >> 56);
    }
    size = found;
    const auto select = [&](const auto* from, auto* to) {
      for (int64_t k = 0; k < found; ++k) to[k] = from[kept[k]];
      return to;
    };
    select(places.data(), places.data());
    if (values != nullptr) values = select(values, value_buffer.data());
    if (counts != nullptr) counts = select(counts, count_buffer.data());
  }

  // A place that a third of the items name, or -1.
  int64_t hot_place() const {
    if (size < 64) return -1;
    const int64_t a = places[0], b = places[size / 3], c = places[size / 2], d = places[size - 1];
    const int64_t place = a == b || a == c || a == d ? a : b == c || b == d ? b : c == d ? c : -1;
    return place >= 0 && 3 * occurrences(place) > size ? place : -1;
  }

  int64_t occurrences(int64_t place) const {
    int64_t found = 0;
    for (int64_t k = 0; k < size; ++k) found += places[k] == place;
    return found;
  }

  // Merges in lanes, where one slot would make each update wait for the last.
  template <class S>
  TE_HOST_DEVICE S merged_at(int64_t place, Mode mode, const S* terms) const {
    Buffer<S> lanes;
    const S neutral = identity<S>(mode);
    for (int64_t k = 0; k < size; ++k) {
      const S term = terms[k];
      lanes[k] = places[k] == place ? term : neutral;
    }
    for (int64_t left = size; left > 1; left -= left / 2) {
      S* __restrict low = lanes.data();
      const S* __restrict high = low + left - left / 2;
      for (int64_t k = 0; k < left / 2; ++k) low[k] = merge(mode, low[k], high[k]);
    }
    return lanes[0];
  }
};

template <class A>
void add_hot_terms(Mode mode, const Terms<A>& terms, int64_t place, Tally<A> tally) {
  if (tally.values != nullptr) {
    specialise_merge(mode, [&](auto mode) {
      tally.values[place] =
          merge(mode, tally.values[place], terms.merged_at(place, mode, terms.values));
    });
  }
  if (tally.counts == nullptr) return;
  tally.counts[place] += terms.counts == nullptr ? terms.occurrences(place)
                                                 : terms.merged_at(place, Mode::Sum, terms.counts);
}

template <class A>
void add_terms(Mode mode, const Terms<A>& terms, Tally<A> tally, const Lookahead& ahead) {
  const int64_t size = terms.size;
  const int64_t* places = terms.places.data();
  const auto add_values = [&](auto mode) {
    const A* values = terms.values;
    ahead.for_items(size, [=](int64_t k) {
      A& slot = tally.values[places[k]];
      const A value = values[k];
      if constexpr (is_extreme(mode.value) && std::is_floating_point_v<A>) {
        // With NaN apart, this is one instruction and not a branch that is hard to predict.
        if (!std::isnan(value)) [[likely]] {
          slot = mode.value == Mode::Max ? std::max(slot, value) : std::min(slot, value);
          return;
        }
      }
      slot = merge(mode, slot, value);
    });
  };
  if (tally.values != nullptr) {
    specialise<Mode::Replace>(mode, add_values);
    specialise_merge(mode, add_values);
  }
  if (tally.counts == nullptr) return;
  if (const Count* counts = terms.counts) {
    ahead.for_items(size, [=](int64_t k) { tally.counts[places[k]] += counts[k]; });
  } else {
    ahead.for_items(size, [=](int64_t k) { ++tally.counts[places[k]]; });
  }
}

template <class A>
using FindTerms = c10::function_ref<void(const Box&, Terms<A>&)>;

// Adds a range of chunks to a range of slots.
template <class A>
void fold_range(const Tile& tile, FindTerms<A> find_terms, Tally<A> tally, int64_t first_chunk,
                int64_t end_chunk, int64_t first_slot, int64_t end_slot) {
  const Mode mode = tile.problem.mode;
  Terms<A> terms;
  for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const Box items = tile.item_chunks[chunk];
    terms.size = items.size();
    tile.locate(items, terms.places);
    find_terms(items, terms);
    const Lookahead ahead(tile.problem.index, tile.problem.src, items);
    const int64_t hot = mode == Mode::Replace ? -1 : terms.hot_place();
    if (hot >= first_slot && hot < end_slot) add_hot_terms(mode, terms, hot, tally);
    if (hot >= 0 || end_slot - first_slot < tile.slots.size()) {
      ahead.for_items(terms.size, [](int64_t) {});  // too few are left to cover the next chunk
      terms.keep(first_slot, end_slot, hot);
    }
    if (mode == Mode::Replace && tile.slots.size() > kCachedSlots) {
      // Stores that miss the cache wait for each other, where loads overlap.
      for (int64_t k = 0; k < terms.size; ++k) __builtin_prefetch(tally.values + terms.places[k]);
    }
    add_terms(mode, terms, tally, ahead);
  }
}

// Adds all of a tile's items to its slots.
template <class A>
void fold(const Tile& tile, Allocate allocate, Tally<A> tally, FindTerms<A> find_terms) {
  const int64_t slots = tile.slots.size();
  const int64_t chunks = tile.item_chunks.count();
  if (tile.parts == 1) {
    // Every thread reads all items, which pays once the slots miss all caches.
    parallel(slots, 16 * kCachedSlots, [&](int64_t begin, int64_t end) {
      fold_range(tile, find_terms, tally, 0, chunks, begin, end);
    });
    return;
  }

  const Mode mode = tile.problem.mode;
  const int64_t stride = round_up(slots, kCacheLine);
  const int64_t size = (tile.parts - 1) * stride;  // the first part goes straight to `tally`
  Scratch<A> values(allocate, size);
  Scratch<Count> counts(allocate, size);
  const Tally<A> rest{tally.values ? values.get() : nullptr, tally.counts ? counts.get() : nullptr};
  parallel(tile.parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      Tally<A> own = tally;
      if (part > 0 && own.values) {
        own.values = rest.values + (part - 1) * stride;
        std::fill_n(own.values, slots, identity<A>(mode));
      }
      if (part > 0 && own.counts) {
        own.counts = rest.counts + (part - 1) * stride;
        std::fill_n(own.counts, slots, 0);
      }
      fold_range(tile, find_terms, own, chunks * part / tile.parts,
                 chunks * (part + 1) / tile.parts, 0, slots);
    }
  });
  tile.slot_chunks.for_each([&](const Box& chunk, int64_t at) {
    for (int64_t from = at; from < size; from += stride) {
      if (rest.values) merge_run(mode, tally.values + at, rest.values + from, chunk.size());
      if (rest.counts) merge_run(Mode::Sum, tally.counts + at, rest.counts + from, chunk.size());
    }
  });
}

// One thread's memory for the slots of its tiles.
template <class A>
struct TileMemory {
  Allocate allocate;
  Scratch<A> values, outputs;
  Scratch<Count> counts;

  // Where to compute the tile's part of a result.
  A* values_for(const View& result, const Tile& tile) {
    A* direct = in_place<A>(result, tile.slots);
    return direct != nullptr ? direct : values.get();
  }
};

template <class A, class Body>
void for_each_tile(const Problem& problem, Allocate allocate, const Body& body) {
  const Tiling tiling(problem);
  const int64_t size = tiling.slots_per_tile();
  tiling.for_ranges([&](int64_t begin, int64_t end) {
    TileMemory<A> memory{allocate, {allocate, size}, {allocate, size}, {allocate, size}};
    for (int64_t tile = begin; tile < end; ++tile) body(Tile(problem, tiling, tile), memory);
  });
}

template <class A>
void forward_tile(const Tile& tile, TileMemory<A>& memory) {
  const Problem& problem = tile.problem;
  const Mode mode = problem.mode;
  const bool include_self = problem.include_self || mode == Mode::Replace;
  const bool counted = mode != Mode::Replace && forward_needs_counts(problem);
  const Tally<A> tally{memory.values_for(problem.output, tile),
                       counted ? memory.counts.get() : nullptr};

  tile.slot_chunks.for_each([&](const Box& chunk, int64_t at) {
    if (include_self) {
      copy_from(problem.input, chunk, tally.values + at);
    } else {
      std::fill_n(tally.values + at, chunk.size(), identity<A>(mode));
    }
    if (counted) std::fill_n(tally.counts + at, chunk.size(), 0);
  });

  fold<A>(tile, memory.allocate, tally, [&](const Box& items, Terms<A>& terms) {
    terms.values = read(problem.src, items, terms.value_buffer);
  });

  if (!counted && tally.values == in_place<A>(problem.output, tile.slots)) return;
  tile.slot_chunks.for_each([&](const Box& chunk, int64_t at) {
    A* values = tally.values + at;
    if (counted) {
      Buffer<A> buffer;
      const A* input = include_self ? values : read(problem.input, chunk, buffer);
      const Count* counts = tally.counts + at;
      const int64_t size = chunk.size();
      specialise<Mode::Sum, Mode::Mean>(mode == Mode::Mean ? mode : Mode::Sum, [&](auto mode) {
        for (int64_t k = 0; k < size; ++k) {
          values[k] = finish(mode, include_self, input[k], values[k], counts[k]);
        }
      });
    }
    write(problem.output, chunk, values);
  });
}

// From last to first, each item takes what is left of its slot's gradient. The input gets the rest.
template <class A>
void replace_backward_tile(const Tile& tile, const Gradients& gradients, TileMemory<A>& memory) {
  A* left = memory.values_for(gradients.input, tile);
  tile.slot_chunks.for_each(
      [&](const Box& chunk, int64_t at) { copy_from(gradients.output, chunk, left + at); });

  Buffer<int64_t> places;
  Buffer<A> buffer;
  for (int64_t chunk = tile.item_chunks.count() - 1; chunk >= 0; --chunk) {
    const Box items = tile.item_chunks[chunk];
    tile.locate(items, places);
    A* taken = destination(gradients.src, items, buffer);
    const int64_t last = items.size() - 1;
    Lookahead(tile.problem.index, gradients.src, items, -1).for_items(last + 1, [&](int64_t k) {
      taken[last - k] = std::exchange(left[places[last - k]], 0);
    });
    if (gradients.src.data != nullptr) write(gradients.src, items, taken);
  }

  if (gradients.input.data == nullptr || left == in_place<A>(gradients.input, tile.slots)) return;
  tile.slot_chunks.for_each(
      [&](const Box& chunk, int64_t at) { write(gradients.input, chunk, left + at); });
}

template <class S>
__attribute__((noinline)) void gather(const S* from, const Buffer<int64_t>& places, int64_t size,
                                      S* to, const Lookahead& ahead) {
  ahead.for_items(size, [&](int64_t k) { to[k] = from[places[k]]; });
}

// Leaves slot_share() in tally.values and the counts beside it, and writes the input's gradient.
template <class A>
void share_tile(const Tile& tile, const Gradients& gradients, const A* outputs, Tally<A> tally,
                Allocate allocate) {
  const Problem& problem = tile.problem;
  const Mode mode = problem.mode;
  tile.slot_chunks.for_each([&](const Box& chunk, int64_t at) {
    start_tally(problem, chunk, outputs ? outputs + at : nullptr, tally.values + at,
                tally.counts + at);
  });

  const Tally<A> folded{mode == Mode::Prod ? tally.values : nullptr, tally.counts};
  fold<A>(tile, allocate, folded, [&](const Box& items, Terms<A>& terms) {
    if (!gradient_needs_values(mode)) return;
    Buffer<A> buffer;
    const int64_t size = terms.size;
    const A* src = read(problem.src, items, buffer);
    A* values = terms.value_buffer.data();
    Count* counts = terms.count_buffer.data();
    if (mode == Mode::Prod) {
      for (int64_t k = 0; k < size; ++k) {
        counts[k] = is_counted<A>(Mode::Prod, src[k], 0);
        values[k] = factor(src[k]);
      }
      terms.values = values;
    } else {
      gather(outputs, terms.places, size, values, {problem.index, problem.src, items});
      for (int64_t k = 0; k < size; ++k) counts[k] = is_counted(Mode::Max, src[k], values[k]);
    }
    terms.counts = counts;
  });

  tile.slot_chunks.for_each([&](const Box& chunk, int64_t at) {
    share_slots(problem, gradients, chunk, outputs ? outputs + at : nullptr, tally.values + at,
                tally.counts + at);
  });
}

template <class A>
void backward_tile(const Tile& tile, const Gradients& gradients, TileMemory<A>& memory) {
  const Problem& problem = tile.problem;
  const Mode mode = problem.mode;
  if (mode == Mode::Replace) return replace_backward_tile(tile, gradients, memory);

  const A* outputs = is_extreme(mode) ? tile.read_all(problem.output, memory.outputs) : nullptr;
  const A* shares = nullptr;
  const Count* counts = nullptr;
  if (backward_needs_counts(problem, gradients)) {
    share_tile(tile, gradients, outputs, {memory.values.get(), memory.counts.get()},
               memory.allocate);
    shares = memory.values.get();
    counts = memory.counts.get();
  } else {
    shares = tile.read_all(gradients.output, memory.values);
  }

  if (gradients.src.data == nullptr) return;
  tile.item_chunks.for_each([&](const Box& items, int64_t) {
    Buffer<int64_t> places;
    Buffer<A> buffer, src_buffer, output;
    Buffer<Count> count;
    const int64_t size = items.size();
    tile.locate(items, places);
    A* grad = destination(gradients.src, items, buffer);
    gather(shares, places, size, grad, {problem.index, gradients.src, items});
    if (gradient_needs_values(mode)) {
      const A* src = read(problem.src, items, src_buffer);
      const Lookahead ahead(problem.src, {}, items);
      if (mode == Mode::Prod) {
        gather(counts, places, size, count.data(), ahead);
      } else {
        gather(outputs, places, size, output.data(), ahead);
      }
      value_gradients(mode, grad, src, output.data(), count.data(), size, grad);
    }
    write(gradients.src, items, grad);
  });
}

}  // namespace
}  // namespace torch_ext::scattering

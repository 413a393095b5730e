// Items reach only the slots of their own outer and inner, so a problem is cut along those into
// tiles whose slots stay in cache. Threads take whole tiles, or share one when there are few.
#pragma once

#include <bit>

#include "scatter/cpu/load_store.h"

namespace torch_ext::scattering {
namespace {

// Threads share wider tiles by cutting them, which needs no slots of their own.
constexpr int64_t kWidestParts = 128;

// Whether the loops over items take vectors of them.
bool has_wide_rows(const Problem& problem) {
  return problem.moves_rows() && problem.inners >= 8;
}

// Whether so few slots are named that a pass over the items costs less than one over the slots.
bool is_sparse(const Problem& problem) {
  return problem.slots > (has_wide_rows(problem) ? 4 : 8) * problem.positions;
}

// A part of the problem, with its views moved to the part's corner, and a thread's memory for it.
struct Tile : Problem {
  Gradients gradients;
  int64_t parts;   // into how many its items are split, each with slots of its own
  bool has_lines;  // the whole problem has one inner
  bool streams;    // the gradient of src outgrows the cache
  bool
      is_crowded;  // so few slots that, in a result, other threads would write to their cache lines
  Allocate allocate;
  std::array<std::shared_ptr<void>, 3>& memory;
  int64_t most_slots;  // in any tile

  // Packed slots, uninitialised. Each array keeps its dtype from tile to tile.
  View values(ScalarType dtype) const { return array(memory[0], dtype); }
  View outputs(ScalarType dtype) const { return array(memory[1], dtype); }
  View winners() const { return array(memory[2], ScalarType::Int); }
  View counts() const { return array(memory[2], kDtype<Count>); }

  View array(std::shared_ptr<void>& kept, ScalarType dtype) const {
    if (!kept) kept = allocate(most_slots * element_bytes(dtype));
    return packed(kept.get(), dtype, all_slots(*this));
  }
};

class Tiling {
 public:
  // A sparse problem works on its tensors in place, so it gains nothing from narrow tiles.
  Tiling(const Problem& problem, bool sparse)
      : problem_(problem),
        outers_(problem.outers),
        inners_(ceil_div(problem.inners, ceil_div(problem.inners, kChunk))) {
    while (!sparse && inners_ > 32 && problem.slots * inners_ > kCachedSlots) halve();
    // In items: a slot costs an eighth of one, and an item of a wide row a third.
    const int64_t line =
        problem.positions / (has_wide_rows(problem) ? 3 : 1) + problem.slots / 8 + 1;
    const int64_t work = problem.outers * line * problem.inners;
    if (work < 2 * kGrain) return;
    threads_ = at::get_num_threads();
    outers_ = ceil_div(outers_, round_up(ceil_div(outers_ * line * inners_, 4 * kGrain), 2));

    // The order in which a slot's values are merged depends on the parts, so those depend on the
    // shape alone. What follows them is free to depend on the threads.
    constexpr int64_t kEnoughTasks = 16;
    const int64_t items = outers_ * problem.positions * inners_;
    const int64_t most = items / (2 * std::max(slots_per_tile(), kGrain));
    int64_t parts = inners_ <= kWidestParts ? std::min(most, kEnoughTasks / count()) : 1;
    // A replace is exact in any parts, but they cost it more, so they are only for idle threads.
    if (problem.mode == Mode::Replace) {
      const bool fits = inners_ < 32 && problem.positions <= std::numeric_limits<int32_t>::max();
      parts = fits && is_uneven(count()) ? std::min(most / 4, threads_) : 1;
    }
    if (parts > 1) parts_ = std::bit_floor<uint64_t>(parts);
    while (work >= 6 * kGrain && inners_ >= 32 && is_uneven(count() * parts_)) halve();
  }

  // Whether tiles would copy slots in short pieces, or unevenly among the threads.
  bool copies_badly() const { return columns() > 1 || is_uneven(count()); }

  void for_each(const Gradients& gradients, Allocate allocate,
                c10::function_ref<void(const Tile&)> body) const {
    const int64_t tiles = count();
    const bool streams = outgrows_cache(gradients.src, all_items(problem_));
    const bool shared = parts_ > 1 && is_uneven(tiles);
    const bool is_crowded = threads_ > 1 && tiles > 1 && slots_per_tile() < 1024;
    parallel(tiles, shared || threads_ == 1 ? tiles : 1, [&](int64_t begin, int64_t end) {
      std::array<std::shared_ptr<void>, 3> memory;
      for (int64_t number = begin; number < end; ++number) {
        Tile tile{problem_,   gradients, parts_, problem_.inners == 1, streams,
                  is_crowded, allocate,  memory, slots_per_tile()};
        const RowPart corner{number / columns() * outers_, 0, number % columns() * inners_, 1};
        tile.outers = std::min(outers_, tile.outers - corner.outer);
        tile.inners = std::min(inners_, tile.inners - corner.inner);
        for (View* view : {&tile.index, &tile.input, &tile.src, &tile.output,
                           &tile.gradients.output, &tile.gradients.input, &tile.gradients.src}) {
          *view = from_corner(*view, corner);
        }
        body(tile);
      }
    });
  }

 private:
  void halve() { inners_ = round_up(ceil_div(inners_, 2), 16); }
  bool is_uneven(int64_t tasks) const { return tasks < 4 * threads_ && tasks % threads_ != 0; }
  int64_t columns() const { return ceil_div(problem_.inners, inners_); }
  int64_t count() const { return ceil_div(problem_.outers, outers_) * columns(); }
  int64_t slots_per_tile() const { return outers_ * problem_.slots * inners_; }

  const Problem& problem_;
  int64_t outers_, inners_, parts_ = 1, threads_ = 1;
};

}  // namespace
}  // namespace torch_ext::scattering

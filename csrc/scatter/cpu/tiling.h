// Items reach only the slots of their own outer and inner, so a problem is cut along those into
// tiles whose slots stay in cache. Threads take whole tiles, or share one when there are few.
#pragma once

#include <bit>

#include "scatter/cpu/load_store.h"

namespace torch_ext::scattering {
namespace {

// A part of the problem, with its views moved to the part's corner, and a thread's memory for it.
struct Tile : Problem {
  Gradients gradients;
  int64_t splits;            // of its items along middle, see reduce.h
  bool has_one_inner;        // the whole problem, not just this tile
  bool risks_false_sharing;  // if it worked in a result, beside other threads' tiles
  Allocate allocate;
  std::array<void*, 3>& memory;
  int64_t most_slots;  // in any tile

  // Contiguous slots, uninitialised. Each array keeps its dtype from tile to tile.
  View values(ScalarType dtype) const { return array(memory[0], dtype); }
  View outputs(ScalarType dtype) const { return array(memory[1], dtype); }
  View counts() const { return array(memory[2], kDtype<Count>); }

  View array(void*& kept, ScalarType dtype) const {
    if (kept == nullptr) kept = allocate(most_slots * c10::elementSize(dtype));
    return contiguous(kept, dtype, all_slots(*this));
  }
};

class Tiling {
 public:
  // A sparse problem works on its tensors in place, so it gains nothing from narrow tiles.
  Tiling(const Problem& problem, bool sparse)
      : problem_(problem),
        outers_(problem.outers),
        inners_(ceil_div(problem.inners, ceil_div(problem.inners, kChunk))) {
    while (!sparse && inners_ > kNarrowestTile && problem.slots * inners_ > kCachedSlots) halve();
    // A column is one outer and inner. A slot costs an eighth of an item, and in a wide row an item
    // costs a third.
    const int64_t column =
        problem.positions / (has_wide_rows(problem) ? 3 : 1) + problem.slots / 8 + 1;
    cost_ = problem.outers * column * problem.inners;
    if (cost_ < 2 * kItemsPerThread) return;
    threads_ = at::get_num_threads();
    // Each tile should be worth a few threads' start, and an even number of them is easier to
    // share.
    const int64_t tiles = ceil_div(outers_ * column * inners_, 4 * kItemsPerThread);
    outers_ = ceil_div(outers_, round_up(tiles, 2));

    // Splits change the order of a sum, so they depend on the shape alone. A replace has to keep
    // its items' order, and is never split.
    if (problem.mode != Mode::Replace && inners_ <= kWidestSplitTile) {
      const int64_t items = outers_ * problem.positions * inners_;
      const int64_t splits = std::min(items / (2 * std::max(slots_per_tile(), kItemsPerThread)),
                                      kEnoughTasks / grid().size());
      if (splits > 1) splits_ = std::bit_floor<uint64_t>(splits);
    }
    // Narrower tiles change no order, and so may depend on the threads.
    if (cost_ < 6 * kItemsPerThread) return;
    while (inners_ >= kNarrowestTile && is_uneven(grid().size() * splits_)) halve();
  }

  void for_each(const Gradients& gradients, Allocate allocate,
                c10::function_ref<void(const Tile&)> body) const {
    const cpu::Grid tiles = grid();
    const bool risks_false_sharing =
        threads_ > 1 && tiles.size() > 1 && slots_per_tile() < kFewestSlotsInPlace;
    const auto run_tiles = [&](int64_t begin, int64_t end) {
      std::array<void*, 3> memory{};
      for (int64_t number = begin; number < end; ++number) {
        Tile tile{problem_, gradients, splits_,         problem_.inners == 1, risks_false_sharing,
                  allocate, memory,    slots_per_tile()};
        const cpu::Tile place = tiles[number];
        const Box corner{.outer = place.origin[1], .inner = place.origin[0]};
        tile.outers = place.extents[1];
        tile.inners = place.extents[0];
        for (View* view : {&tile.index, &tile.input, &tile.src, &tile.output,
                           &tile.gradients.output, &tile.gradients.input, &tile.gradients.src}) {
          *view = from_corner(*view, corner);
        }
        body(tile);
      }
    };
    // Parallel loops do not nest: threads take either the tiles, or each tile's splits and chunks.
    if (splits_ > 1 && is_uneven(tiles.size())) return run_tiles(0, tiles.size());
    cpu::parallel_for(tiles.size(), cost_ * kWorkPerItem, run_tiles);
  }

 private:
  void halve() { inners_ = round_up(ceil_div(inners_, 2), 16); }
  // Whether threads would stand idle for a good part of the time.
  bool is_uneven(int64_t tasks) const { return tasks < 4 * threads_ && tasks % threads_ != 0; }
  cpu::Grid grid() const {
    return {2, std::array{problem_.inners, problem_.outers}.data(), {inners_, outers_}};
  }
  int64_t slots_per_tile() const { return outers_ * problem_.slots * inners_; }

  const Problem& problem_;
  int64_t outers_, inners_, splits_ = 1, threads_ = 1;
  int64_t cost_;  // of the whole problem, in items
};

}  // namespace
}  // namespace torch_ext::scattering

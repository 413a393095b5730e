// The rows' listed classes (see ../sweep.h), sorted by the tile that they fall into.
#pragma once

#include <c10/util/ArrayRef.h>

#include <numeric>

#include "fc_softmax/cpu/plan.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// A logit that is dealt with apart from its tile.
struct Entry {
  int64_t row;
  int64_t column;
};

struct ListedEntry : Entry {
  int64_t slot;  // in listed_values
};

class Lists {
 public:
  // A counting sort by block of classes, which leaves each block's entries in the order of the
  // rows.
  Lists(const Problem& problem, const Axis& classes, Scratch& scratch) : block_(classes.block) {
    if (problem.listed == nullptr) return;
    const auto for_each_entry = [&](const auto& body) {
      for (int64_t row = 0; row < problem.row_count; ++row) {
        const int64_t first = problem.source_row(row) * problem.list_size;
        for (int64_t slot = first; slot < first + problem.list_size; ++slot) {
          const int64_t column = problem.listed[slot];
          if (column >= 0) body(column / block_, ListedEntry{{row, column}, slot});
        }
      }
    };
    // Filling a block moves its bound up by one place, to where the next block begins.
    const int64_t blocks = classes.blocks();
    bounds_ = scratch.take<int64_t>(blocks + 2);
    std::fill_n(bounds_, blocks + 2, 0);
    for_each_entry([&](int64_t block, const ListedEntry& /*entry*/) { ++bounds_[block + 2]; });
    std::partial_sum(bounds_, bounds_ + blocks + 2, bounds_);
    entries_ = scratch.take<ListedEntry>(bounds_[blocks + 1]);
    for_each_entry(
        [&](int64_t block, const ListedEntry& entry) { entries_[bounds_[block + 1]++] = entry; });
  }

  c10::ArrayRef<ListedEntry> in(Tile tile) const {
    if (bounds_ == nullptr) return {};
    const int64_t* bound = bounds_ + tile.classes.begin / block_;
    const auto from_row = [&](int64_t row) {
      return std::ranges::lower_bound(entries_ + bound[0], entries_ + bound[1], row, {},
                                      &Entry::row);
    };
    return {from_row(tile.rows.begin), from_row(tile.rows.end)};
  }

 private:
  int64_t block_;
  int64_t* bounds_ = nullptr;
  ListedEntry* entries_ = nullptr;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY

// A replace depends on the order of its items, which threads cannot share. But they can each find
// the last position that names each slot, and then the largest of those wins.
#pragma once

#include <numeric>
#include <span>

#include "scatter/cpu/reduce.h"

namespace torch_ext::scattering {
namespace {

// Gives each slot's last position, or a negative number, and calls prepare(chunk) for all items.
View find_winners(const Tile& tile, Chunks::Body prepare) {
  const View winners = tile.winners();
  copy_slots(tile, Constant(Mode::Max, winners.dtype).view(), winners);
  fold(tile, {winners, {}}, [&](const Items& chunk, AnyBuffer& buffer, Buffer<Count>& positions) {
    const Box& box = chunk.box;
    prepare(box);
    std::iota(positions.data(), positions.data() + box.middles, box.middle);
    const View line{positions.data(), 0, 1, 0, winners.dtype};
    if (box.inners == 1) return Tally{line, {}};
    const View terms = packed(buffer.data(), winners.dtype, box);
    copy_chunk(line, terms, box);
    return Tally{terms, {}};
  });
  return winners;
}

// Calls move(slot, item) with the elements of each named slot and its winner.
template <class Move>
void for_winners(const Tile& tile, const View& winners, const View& slots, const View& items,
                 const Move& move) {
  const auto visit_line = [&]<class T>(T, const RowPart& line, int64_t begin, int64_t end) {
    const auto* positions = static_cast<const int32_t*>(address(winners, line));
    T* slot = static_cast<T*>(address(slots, line));
    T* item = static_cast<T*>(address(items, line));
    const int64_t width = tile.inners;
    const int64_t slot_stride = slots.middle_stride, item_stride = items.middle_stride;
    // Listed first, as a branch on each slot would be hard to predict.
    Buffer<int64_t> named;
    int64_t count = 0;
    for (int64_t k = begin; k < end; ++k) {
      __builtin_prefetch(item + std::max(positions[k * width], 0) * item_stride);
      named[count] = k;
      count += positions[k * width] >= 0 ? 1 : 0;
    }
    for (const int64_t k : std::span(named.data(), count)) {
      move(slot[k * slot_stride], item[positions[k * width] * item_stride]);
    }
  };
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    for (int64_t line = 0; line < chunk.outers * chunk.inners; ++line) {
      const RowPart start{chunk.outer + line / chunk.inners, 0, line % chunk.inners, 1};
      dispatch_bits(slots.dtype, [&](auto bits) {
        visit_line(bits, start, chunk.middle, chunk.middle + chunk.middles);
      });
    }
  });
}

void replace_by_winners(const Tile& tile) {
  const View winners = find_winners(tile, [](const Box&) {});
  copy_slots(tile, tile.input, tile.output);
  for_winners(tile, winners, tile.output, tile.src, [](auto& slot, auto& item) { slot = item; });
}

// `left` holds the output's gradient, and ends up with the input's.
void take_by_winners(const Tile& tile, const View& left) {
  const View& result = tile.gradients.src;
  const View winners = find_winners(tile, [&](const Box& chunk) {
    copy_chunk(Constant(Mode::Sum, result.dtype).view(), from_corner(result, chunk), chunk);
  });
  for_winners(tile, winners, left, result,
              [](auto& slot, auto& item) { item = std::exchange(slot, 0); });
}

}  // namespace
}  // namespace torch_ext::scattering

// Each update of a slot has to wait for the one before. So where one slot takes many of a chunk's
// items, as a padding index does, their values are reduced apart, by a tree that vectorises.
#pragma once

#include <optional>

#include "scatter/cpu/elementwise.h"
#include "scatter/cpu/items.h"

namespace torch_ext::scattering {
namespace {

// An index that over a third of the items have. Four samples propose it, and a count confirms it.
std::optional<int64_t> hot_index(const Items& items) {
  const int64_t size = items.box.middles;
  if (size < kFewestItemsForHotSlot || items.box.outers > 1 || items.index.middle_stride != 1)
    return {};
  const auto* index = static_cast<const int64_t*>(items.index.data);
  const int64_t a = index[0], b = index[size / 3], c = index[size / 2], d = index[size - 1];
  const int64_t guess = a == b || a == c || a == d ? a : b == c || b == d ? b : c;
  const bool recurs = (a == guess) + (b == guess) + (c == guess) + (d == guess) > 1;
  if (recurs && 3 * std::count(index, index + size, guess) > size) return guess;
  return {};
}

// merge_items(), for a problem with one inner.
void merge_with_hot_slot(Mode mode, Items items, const View& slots, const View& values) {
  const std::optional<int64_t> hot = mode == Mode::Replace ? std::nullopt : hot_index(items);
  if (!hot) return merge_items(mode, items, slots, values);

  const Box whole{0, 0, 0, 1, items.box.middles, 1};
  Buffer<int64_t> other_index;
  AnyBuffer hot_values, other_values;
  int64_t others = 0;
  dispatch_bits(slots.dtype, [&]<class T>(T) {
    const T neutral = cpu::load<T>(identities(mode, slots.dtype).data);
    const auto* index = static_cast<const int64_t*>(items.index.data);
    const auto* terms = static_cast<const T*>(values.data);
    const int64_t hot_one = *hot, size = whole.middles, stride = values.middle_stride;
    int64_t count = 0;
    // Without a branch, which would be hard to predict: a hot item is overwritten by the next.
    for (int64_t k = 0; k < size; ++k) {
      const int64_t named = index[k];
      other_index[count] = named;
      reinterpret_cast<T*>(other_values.data())[count] = terms[k * stride];
      count += named != hot_one;
    }
    for (int64_t k = 0; k < size; ++k) {
      const T term = terms[k * stride];
      reinterpret_cast<T*>(hot_values.data())[k] = index[k] == hot_one ? term : neutral;
    }
    others = count;
  });

  for (int64_t left = whole.middles; left > 1; left -= left / 2) {
    const std::byte* upper = &hot_values[(left - left / 2) * element_bytes(slots)];
    merge_untyped_run(mode, slots.dtype, hot_values.data(), upper, left / 2);
  }
  const RowChunk slot{items.box.outer, static_cast<int64_t>(checked_slot(*hot, items.slots)), 0, 1};
  merge_untyped_run(mode, slots.dtype, address(slots, slot), hot_values.data(), 1);

  if (others == 0) return;
  items.box.middles = others;
  items.index = contiguous(other_index.data(), whole);
  merge_items(mode, items, slots, contiguous(other_values.data(), slots.dtype, whole));
}

}  // namespace
}  // namespace torch_ext::scattering

// The loops that follow an index from a chunk of items to their slots. They work on any strides,
// and check each index as they use it, which costs nothing beside the load and store.
#pragma once

#include <utility>

#include "scatter/cpu/load_store.h"

namespace torch_ext::scattering {
namespace {

[[noreturn]] __attribute__((noinline)) void reject_index(int64_t index, int64_t slots) {
  TORCH_CHECK(false, "scatter: expected every index in [", -slots, ", ", slots,
              "), for input's size along dim, but index holds ", index);
}

// Counts a negative index from the end.
TE_HOST_DEVICE uint64_t checked_slot(int64_t index, uint64_t slots) {
  const uint64_t slot = index + (index >> 63 & slots);
  if (slot >= slots) [[unlikely]]
    reject_index(index, static_cast<int64_t>(slots));
  return slot;
}

// A chunk of items, with their index.
struct Items {
  Box box;
  View index;  // int64, from the box's corner
  uint64_t slots;

  Items(const Problem& problem, const Box& chunk, AnyBuffer& buffer)
      : box(chunk),
        index(read_as(ScalarType::Long, problem.index, chunk, buffer)),
        slots(problem.slots) {}
};

// The three nested loops over a chunk's items. They may be nested in any order, since only the loop
// along middle meets a slot twice.
struct ItemLoops {
  struct Axis {
    int64_t size, index, slot, value;  // the last three are strides
  };
  Axis fast, slow, slowest;
  const int64_t* index;
  uint64_t slots;
  void* first_slot;
  int64_t slot_stride;
  void* first_value;

  ItemLoops(const Items& items, const View& slots, const View& values, bool backwards = false)
      : fast{items.box.inners, items.index.inner_stride, slots.inner_stride, values.inner_stride},
        slow{items.box.middles, items.index.middle_stride, 0, values.middle_stride},
        slowest{items.box.outers, items.index.outer_stride, slots.outer_stride,
                values.outer_stride},
        index(static_cast<const int64_t*>(items.index.data)),
        slots(items.slots),
        first_slot(address(slots, RowChunk{items.box.outer, 0, items.box.inner, 1})),
        slot_stride(slots.middle_stride),
        first_value(values.data) {
    if (backwards) {
      index += (slow.size - 1) * slow.index;
      first_value = address(values, RowChunk{0, slow.size - 1, 0, 1});
      slow = {slow.size, -slow.index, 0, -slow.value};
    }
    // A short innermost loop trades places with a longer one.
    constexpr int64_t kLongEnough = 8;
    if (fast.size < std::min(slow.size, kLongEnough)) std::swap(fast, slow);
    if (fast.size < std::min(slowest.size, kLongEnough)) std::swap(fast, slowest);
    if (slow.size == 1) std::swap(slow, slowest);
  }

  bool has_strides(int64_t index_step, int64_t slot_step, int64_t value_step) const {
    return fast.index == index_step && fast.slot == slot_step && fast.value == value_step;
  }

  // Calls run(index, slots, values) at the start of each run along `fast`.
  template <class T, class Run>
  TE_HOST_DEVICE void for_runs(const Run& run) const {
    const Axis rows = slow;  // stores may alias the members
    for (int64_t p = 0; p < slowest.size; ++p) {
      const int64_t* first_index = index + p * slowest.index;
      T* targets = static_cast<T*>(first_slot) + p * slowest.slot;
      T* values = static_cast<T*>(first_value) + p * slowest.value;
      for (int64_t r = rows.size; r > 0; --r) {
        run(first_index, targets, values);
        first_index += rows.index, targets += rows.slot, values += rows.value;
      }
    }
  }

  // Calls body(slot, value) for each item. `axis` and `stride` equal `fast` and `slot_stride`, but
  // the caller may pass constants.
  template <class T, int kUnroll, class Body>
  TE_HOST_DEVICE void by_items(Axis axis, int64_t stride, const Body& body) const {
    const Axis along = slow.size > 1 ? slow : axis;
    const int64_t steps = slow.size > 1 ? ceil_div(kItemsAhead, axis.size) : kItemsAhead;
    const int64_t index_ahead = steps * along.index, value_ahead = steps * along.value;
    const uint64_t limit = slots;
    for_runs<T>([&](const int64_t* at, T* target, T* value) __attribute__((always_inline)) {
      int64_t left = axis.size;
      const auto visit = [&](uint64_t slot) __attribute__((always_inline)) {
        body(target[static_cast<int64_t>(slot) * stride], *value);
        at += axis.index, target += axis.slot, value += axis.value;
      };
      // This loop stops at an index that is negative or too large. The next one handles those.
      [&]() __attribute__((always_inline)) {
#pragma GCC unroll 1
        while (left >= kUnroll) {
          if constexpr (kUnroll > 1) {
            __builtin_prefetch(at + index_ahead);
            __builtin_prefetch(value + value_ahead);
          }
#pragma GCC unroll 8
          for (int step = 0; step < kUnroll; ++step, --left) {
            if (static_cast<uint64_t>(*at) >= limit) [[unlikely]]
              return;
            visit(*at);
          }
        }
      }();
#pragma GCC unroll 1
      for (; left > 0; --left) visit(checked_slot(*at, limit));
    });
  }

  // Not inlined, as it needs all the registers.
  template <class T, class Body>
  __attribute__((noinline)) void by_any_strides(const Body& body) const {
    by_items<T, 1>(fast, slot_stride, body);
  }

  // Picks the loop for the strides. Where the index is expanded, row_body takes the place of body,
  // and has to vectorise. kStep is -1 when going backwards.
  template <class T, int kStep = 1, class Body, class RowBody>
  TE_HOST_DEVICE void for_items(const Body& body, const RowBody& row_body) const {
    const int64_t size = fast.size, stride = slot_stride;
    if (has_strides(kStep, 0, kStep) && stride == 1) {
      return by_items<T, 8>({size, kStep, 0, kStep}, 1, body);
    }
    if (has_strides(1, 1, 1)) return by_items<T, 8>({size, 1, 1, 1}, stride, body);
    if (!has_strides(0, 1, 1)) return by_any_strides<T>(body);
    const uint64_t limit = slots;
    for_runs<T>([&](const int64_t* at, T* targets, T* values) {
      targets += checked_slot(*at, limit) * stride;
#pragma GCC ivdep
      for (int64_t k = 0; k < size; ++k) row_body(targets[k], values[k]);
    });
  }
};

// In all that follows, `values` starts at the chunk's corner and has the dtype of `slots`.

template <class T, Mode kHow>
__attribute__((noinline)) void merge_in_loops(const ItemLoops& loops) {
  const auto plain = [](T& slot, T value) { slot = merge(kHow, slot, value); };
  const auto single = [&](T& slot, T value) {
    // With NaN apart, an extreme is one instruction and not a branch that is hard to predict.
    if (is_extreme(kHow) && !is_nan(value)) [[likely]] {
      slot = kHow == Mode::Max ? std::max(slot, value) : std::min(slot, value);
    } else {
      plain(slot, value);
    }
  };
  loops.for_items<T>(single, plain);
}

// Each item merges its value into its slot.
void merge_items(Mode mode, const Items& items, const View& slots, const View& values) {
  const ItemLoops loops(items, slots, values);
  if (mode == Mode::Replace) {
    return dispatch_bits(slots.dtype, [&]<class T>(T) { merge_in_loops<T, Mode::Replace>(loops); });
  }
  dispatch_merged(slots.dtype, [&]<class T>(T) {
    specialise_merge(mode, [&](auto mode) { merge_in_loops<T, mode.value>(loops); });
  });
}

// Each item reads its slot.
__attribute__((noinline)) void gather(const Items& items, const View& slots, const View& values) {
  const ItemLoops loops(items, slots, values);
  dispatch_bits(slots.dtype, [&]<class T>(T) {
    const auto body = [](T& slot, T& value) { value = slot; };
    loops.for_items<T>(body, body);
  });
}

// From last to first, each item reads its slot and leaves zero there.
void gather_and_clear(const Items& items, const View& slots, const View& values) {
  const ItemLoops loops(items, slots, values, /*backwards=*/true);
  dispatch_bits(slots.dtype, [&]<class T>(T) {
    const auto body = [](T& slot, T& value) { value = std::exchange(slot, 0); };
    if constexpr (sizeof(T) > 1) loops.for_items<T, -1>(body, body);
  });
}

}  // namespace
}  // namespace torch_ext::scattering

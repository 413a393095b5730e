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

// Counts a negative index from the end. One that is out of range gives `slots` or more.
TE_HOST_DEVICE uint64_t slot_of(int64_t index, uint64_t slots) {
  return index + (index >> 63 & slots);
}

TE_HOST_DEVICE uint64_t checked_slot(int64_t index, uint64_t slots) {
  const uint64_t slot = slot_of(index, slots);
  if (slot >= slots) [[unlikely]]
    reject_index(index, static_cast<int64_t>(slots));
  return slot;
}

struct Items {
  Box box;
  View index;  // int64, from the box's corner
  uint64_t slots;

  Items(const Problem& problem, const Box& chunk, AnyBuffer& buffer)
      : box(chunk),
        index(read_as(ScalarType::Long, problem.index, chunk, buffer)),
        slots(problem.slots) {}
};

// The three nested loops over a chunk. Any nesting keeps the order of one slot's items.
struct Walk {
  struct Axis {
    int64_t size, index, slot, value;  // the last three are strides
  };
  Axis fast, slow, slowest;
  const int64_t* index;
  uint64_t slots;
  void* first_slot;
  int64_t slot_stride;
  void* first_value;
  bool misses_cache;
  bool is_chained = false;  // long runs of items name one slot

  enum class Kind : uint8_t { Moves, Merges, Backwards };

  Walk(const Items& items, const View& slots, const View& values, Kind kind = Kind::Moves)
      : fast{items.box.inners, items.index.inner_stride, slots.inner_stride, values.inner_stride},
        slow{items.box.middles, items.index.middle_stride, 0, values.middle_stride},
        slowest{items.box.outers, items.index.outer_stride, slots.outer_stride,
                values.outer_stride},
        index(static_cast<const int64_t*>(items.index.data)),
        slots(items.slots),
        first_slot(address(slots, RowPart{items.box.outer, 0, items.box.inner, 1})),
        slot_stride(slots.middle_stride),
        first_value(values.data),
        misses_cache(static_cast<int64_t>(items.slots) * element_bytes(slots) > 2 * kCacheBytes) {
    if (kind == Kind::Backwards) {
      index += (slow.size - 1) * slow.index;
      first_value = address(values, RowPart{0, slow.size - 1, 0, 1});
      slow = {slow.size, -slow.index, 0, -slow.value};
    }
    // A merge waits for the last in its slot, and short runs along inner keep those apart.
    const bool waits = kind == Kind::Merges && repeats();
    is_chained = waits && fast.size == 1 && slow.size > 32 && index[0] == index[32 * slow.index];
    const int64_t long_enough = waits && fast.size > 1 ? 2 : 8;
    if (fast.size < std::min(slow.size, long_enough)) std::swap(fast, slow);
    if (fast.size < std::min(slowest.size, long_enough)) std::swap(fast, slowest);
    if (slow.size == 1) std::swap(slow, slowest);
  }

  // Whether neighbours along `slow` seem to name the same slots, as in a sorted index.
  bool repeats() const {
    int found = 0;
    for (int64_t k = 0; k < 8 && k + 1 < slow.size; ++k) {
      found += index[k * slow.index] == index[(k + 1) * slow.index] ? 1 : 0;
    }
    return found >= 4;
  }

  bool is(int64_t index_step, int64_t slot_step, int64_t value_step) const {
    return fast.index == index_step && fast.slot == slot_step && fast.value == value_step;
  }

  // Calls run(index, slots, values) at the start of each run along `fast`.
  template <class T, class Run>
  TE_HOST_DEVICE void for_runs(const Run& run) const {
    const Axis rows = slow;  // stores may alias the members
    for (int64_t p = 0; p < slowest.size; ++p) {
      const int64_t* names = index + p * slowest.index;
      T* targets = static_cast<T*>(first_slot) + p * slowest.slot;
      T* values = static_cast<T*>(first_value) + p * slowest.value;
      for (int64_t r = rows.size; r > 0; --r) {
        run(names, targets, values);
        names += rows.index, targets += rows.slot, values += rows.value;
      }
    }
  }

  // `axis` and `stride` are `fast` and `slot_stride`, which the caller may know as constants. The
  // hardware's own prefetching stops at each page, and knows nothing of the slots.
  template <class T, int kUnroll, int kSlotsAhead = 0, class Body>
  TE_HOST_DEVICE void by_items(Axis axis, int64_t stride, const Body& body) const {
    constexpr int64_t kItemsAhead = 512;
    const Axis along = slow.size > 1 ? slow : axis;
    const int64_t steps = slow.size > 1 ? ceil_div(kItemsAhead, axis.size) : kItemsAhead;
    const int64_t index_ahead = steps * along.index, value_ahead = steps * along.value;
    const uint64_t limit = slots;
    for_runs<T>([&](const int64_t* name, T* target, T* value) __attribute__((always_inline)) {
      int64_t left = axis.size;
      const auto visit = [&](uint64_t slot) __attribute__((always_inline)) {
        body(target[static_cast<int64_t>(slot) * stride], *value);
        name += axis.index, target += axis.slot, value += axis.value;
      };
      // A negative index leaves the rest of its run to the second loop.
      [&]() __attribute__((always_inline)) {
#pragma GCC unroll 1
        while (left >= kUnroll + kSlotsAhead) {
          if constexpr (kUnroll > 1) {
            __builtin_prefetch(name + index_ahead);
            __builtin_prefetch(value + value_ahead);
          }
#pragma GCC unroll 8
          for (int lane = 0; lane < kUnroll; ++lane, --left) {
            if (static_cast<uint64_t>(*name) >= limit) [[unlikely]]
              return;
            if constexpr (kSlotsAhead > 0) __builtin_prefetch(target + name[kSlotsAhead]);
            visit(*name);
          }
        }
      }();
#pragma GCC unroll 1
      for (; left > 0; --left) visit(checked_slot(*name, limit));
    });
  }

  // On its own, as it needs all the registers.
  template <class T, class Body>
  __attribute__((noinline)) void by_any_strides(const Body& body) const {
    by_items<T, 1>(fast, slot_stride, body);
  }

  // Calls body(slot, value) for each item, or row_body, which has to vectorise, where an index is
  // expanded. kStep is -1 in a walk backwards.
  template <class T, int kStep = 1, class Body, class RowBody>
  TE_HOST_DEVICE void for_items(const Body& body, const RowBody& row_body) const {
    const int64_t size = fast.size, stride = slot_stride;
    // In a loop that is not unrolled, the CPU hands a stored integer straight to the next load.
    if (std::is_integral_v<T> && is_chained) return by_any_strides<T>(body);
    if (is(kStep, 0, kStep) && stride == 1) {
      const Axis line{size, kStep, 0, kStep};
      if (kStep > 0 && misses_cache) return by_items<T, 4, 32>(line, 1, body);
      return by_items<T, 8>(line, 1, body);
    }
    if (is(1, 1, 1)) return by_items<T, 8>({size, 1, 1, 1}, stride, body);
    if (!is(0, 1, 1)) return by_any_strides<T>(body);
    const uint64_t limit = slots;
    for_runs<T>([&](const int64_t* name, T* targets, T* values) {
      targets += checked_slot(*name, limit) * stride;
#pragma GCC ivdep
      for (int64_t k = 0; k < size; ++k) row_body(targets[k], values[k]);
    });
  }
};

// In all that follows, `values` starts at the chunk's corner and has the dtype of `slots`.

template <class T, Mode kHow>
__attribute__((noinline)) void merge_walk(const Walk& walk) {
  const auto plain = [](T& slot, T value) { slot = merge(kHow, slot, value); };
  const auto single = [&](T& slot, T value) {
    // With NaN apart, an extreme is one instruction and not a branch that is hard to predict.
    if (is_extreme(kHow) && !is_nan(value)) [[likely]] {
      slot = kHow == Mode::Max ? std::max(slot, value) : std::min(slot, value);
    } else {
      plain(slot, value);
    }
  };
  walk.for_items<T>(single, plain);
}

void merge_items(Mode mode, const Items& items, const View& slots, const View& values) {
  const Walk walk(items, slots, values,
                  mode == Mode::Replace ? Walk::Kind::Moves : Walk::Kind::Merges);
  if (mode == Mode::Replace) {
    return dispatch_bits(slots.dtype, [&]<class T>(T) { merge_walk<T, Mode::Replace>(walk); });
  }
  dispatch_merged(slots.dtype, [&]<class T>(T) {
    specialise_merge(mode, [&](auto mode) { merge_walk<T, mode.value>(walk); });
  });
}

// Each item reads its slot.
__attribute__((noinline)) void gather(const Items& items, const View& slots, const View& values) {
  const Walk walk(items, slots, values);
  dispatch_bits(slots.dtype, [&]<class T>(T) {
    const auto body = [](T& slot, T& value) { value = slot; };
    walk.for_items<T>(body, body);
  });
}

// From last to first, each item reads its slot and leaves zero there.
void take(const Items& items, const View& slots, const View& values) {
  const Walk walk(items, slots, values, Walk::Kind::Backwards);
  dispatch_bits(slots.dtype, [&]<class T>(T) {
    const auto body = [](T& slot, T& value) { value = std::exchange(slot, 0); };
    if constexpr (sizeof(T) > 1) walk.for_items<T, -1>(body, body);
  });
}

}  // namespace
}  // namespace torch_ext::scattering

// Takes two kinds of items out of a chunk of one line before it is merged: those of other threads'
// slots, and those of a hot slot, each of which would wait for the last.
#pragma once

#include <bit>
#include <optional>

#include "scatter/cpu/elementwise.h"
#include "scatter/cpu/items.h"

namespace torch_ext::scattering {
namespace {

// The slots of a line that one thread works on.
struct Range {
  uint64_t begin, size;

  bool holds(uint64_t slot) const { return slot - begin < size; }
};

// An index that a third of the items have, if they are a long and packed part of one line.
std::optional<int64_t> hot_index(const Items& items) {
  const int64_t size = items.box.middles;
  if (size < 256 || items.box.outers > 1 || items.index.middle_stride != 1) return {};
  const auto* index = static_cast<const int64_t*>(items.index.data);
  const int64_t a = index[0], b = index[size / 3], c = index[size / 2], d = index[size - 1];
  const int64_t guess = a == b || a == c || a == d ? a : b == c || b == d ? b : c;
  const bool recurs = (a == guess) + (b == guess) + (c == guess) + (d == guess) > 1;
  if (recurs && 3 * std::count(index, index + size, guess) > size) return guess;
  return {};
}

struct Sieve {
  const int64_t* index;
  int64_t size;
  uint64_t slots;
  Range range;
  std::optional<int64_t> hot;

  // Gives the number kept. An index out of range is kept, for the merge to reject.
  template <class T>
  int64_t keep(const T* values, int64_t* kept_index, T* kept_values) const {
    const Sieve own = *this;  // stores may alias the members
    const int64_t hot_value = own.hot.value_or(0);
    int64_t k = 0, count = 0;
#ifdef __AVX512F__
    const auto all = [](uint64_t value) { return _mm512_set1_epi64(static_cast<int64_t>(value)); };
    for (; sizeof(T) >= 4 && k + 8 <= own.size; k += 8) {
      __builtin_prefetch(own.index + k + kChunk);
      __builtin_prefetch(values + k + kChunk);
      const __m512i names = _mm512_loadu_si512(own.index + k);
      const __m512i slot =
          _mm512_mask_add_epi64(names, _mm512_movepi64_mask(names), names, all(own.slots));
      const __mmask8 foreign =
          _mm512_mask_cmpge_epu64_mask(_mm512_cmplt_epu64_mask(slot, all(own.slots)),
                                       slot - all(own.range.begin), all(own.range.size));
      const __mmask8 stays =
          ~(foreign | _mm512_mask_cmpeq_epi64_mask(own.hot ? 255 : 0, names, all(hot_value)));
      _mm512_storeu_si512(kept_index + count, _mm512_maskz_compress_epi64(stays, names));
      if constexpr (sizeof(T) == 8) {
        _mm512_storeu_si512(kept_values + count,
                            _mm512_maskz_compress_epi64(stays, _mm512_loadu_si512(values + k)));
      } else {
        _mm256_storeu_epi32(kept_values + count,
                            _mm256_maskz_compress_epi32(stays, _mm256_loadu_epi32(values + k)));
      }
      count += std::popcount(stays);
    }
#endif
    for (; k < own.size; ++k) {
      const int64_t name = own.index[k];
      const uint64_t slot = slot_of(name, own.slots);
      kept_index[count] = name;
      kept_values[count] = values[k];
      count += !((slot < own.slots) & !own.range.holds(slot)) &
               !(own.hot.has_value() & (name == hot_value));
    }
    return count;
  }

  // Puts `neutral` in place of the values that are not hot.
  template <class T>
  void select_hot(const T* values, T neutral, T* __restrict selected) const {
    const int64_t name = *hot;
    for (int64_t k = 0, end = size; k < end; ++k) {
      const T value = values[k];
      selected[k] = index[k] == name ? value : neutral;
    }
  }
};

// merge_items(), for the slots in `range` alone. The order does not depend on that range.
void merge_line(Mode mode, Items items, const View& slots, const View& values, Range range) {
  const std::optional<int64_t> hot = mode == Mode::Replace ? std::nullopt : hot_index(items);
  if (!hot && range.size == items.slots) return merge_items(mode, items, slots, values);

  const Box whole{0, 0, 0, 1, items.box.middles, 1};
  Buffer<int64_t> index_buffer, kept_index;
  AnyBuffer value_buffer, kept_values;
  const Sieve sieve{read(items.index, whole, index_buffer), whole.middles, items.slots, range, hot};
  const View terms =
      is_packed(values, whole) ? values : packed(value_buffer.data(), values.dtype, whole);
  if (terms.data != values.data) copy_chunk(values, terms, whole);

  if (const uint64_t slot = hot ? checked_slot(*hot, items.slots) : items.slots;
      range.holds(slot)) {
    const Constant neutral(mode, slots.dtype);
    dispatch_bits(slots.dtype, [&]<class T>(T) {
      sieve.select_hot(static_cast<const T*>(terms.data),
                       *static_cast<const T*>(neutral.view().data),
                       reinterpret_cast<T*>(kept_values.data()));
    });
    for (int64_t left = sieve.size; left > 1; left -= left / 2) {
      const std::byte* upper = &kept_values[(left - left / 2) * element_bytes(slots)];
      merge_packed(mode, slots.dtype, kept_values.data(), upper, left / 2);
    }
    const RowPart place{items.box.outer, static_cast<int64_t>(slot), 0, 1};
    merge_packed(mode, slots.dtype, address(slots, place), kept_values.data(), 1);
  }

  dispatch_bits(slots.dtype, [&]<class T>(T) {
    items.box.middles = sieve.keep(static_cast<const T*>(terms.data), kept_index.data(),
                                   reinterpret_cast<T*>(kept_values.data()));
  });
  if (items.box.middles == 0) return;
  items.index = packed(kept_index.data(), whole);
  merge_items(mode, items, slots, packed(kept_values.data(), slots.dtype, whole));
}

}  // namespace
}  // namespace torch_ext::scattering

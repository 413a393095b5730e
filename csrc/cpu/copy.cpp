// Where a length is no multiple of the vector's, the last vector overlaps the one before it, which
// costs less than a mask.
#include "cpu/copy.h"

#include <algorithm>
#include <iterator>
#include <span>

#include "core/specialise.h"
#include "cpu/interleave.h"
#include "cpu/transpose.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {
namespace {

// Copies dense lines, or with kFill repeats one value along each. It takes the widest vectors that
// are shorter than a line.
template <bool kFill, class Word, int kCount = kRegisterBytes / sizeof(Word)>
void copy_lines(const LoopNest& loops, Word* to, const Word* from) {
  const int64_t size = loops.axes[0].size;
  if constexpr (kCount > 1) {
    if (size <= kCount) return copy_lines<kFill, Word, kCount / 2>(loops, to, from);
  }
  using Words = Vector<Word, kCount>;
  loops.for_each<1>(to, from, [=](Word* line, const Word* source) TE_INLINE {
    const Words fill = Words{} + load<Word>(source);
    const auto move = [=](int64_t at)
                          TE_INLINE { store(line + at, kFill ? fill : load<Words>(source + at)); };
    move(0);
    if constexpr (sizeof(Words) == kRegisterBytes) {
      // A store that straddles two cache lines costs double.
      for (int64_t at = until_aligned(line + 1) + 1; at < size - kCount; at += kCount) {
        move(at);
      }
    }
    move(size - kCount);
  });
}

// Copies dense lines of bytes with streaming stores.
void stream_lines(const LoopNest& loops, char* to, const char* from) {
  using Bytes = Vector<char>;
  const int64_t size = loops.axes[0].size;
  const int64_t ahead = 2 * loops.axes[1].to;
  loops.for_each<1>(to, from, [=](char* line, const char* source) {
    // The ends share their cache lines with other lines, and so do go through the cache.
    __builtin_prefetch(line + ahead);
    __builtin_prefetch(line + ahead + size - 1);
    int64_t at = until_aligned(line);
    if (at > 0) store_part(line, load<Bytes>(source), at);
    for (; at + kRegisterBytes <= size; at += kRegisterBytes) {
      stream(line + at, load<Bytes>(source + at));
    }
    if (at < size) store_part(line + at, load_part<Bytes>(source + at, size - at), size - at);
  });
  end_streaming();
}

template <class Word>
void copy_elements(LoopNest loops, Word* to, const Word* from) {
  loops.prefer_long_line();
  const Axis axis = loops.axes[0];
  const auto run = [&](auto to_stride, auto from_stride) {
    loops.for_each<1>(to, from, [=](Word* __restrict line, const Word* __restrict source) {
      for (int64_t at = 0; at < axis.size; ++at) line[at * to_stride] = source[at * from_stride];
    });
  };
  if (axis.to != 1 || axis.from < 2 || axis.from > 4) return run(axis.to, axis.from);
  // With constant strides the compiler vectorises, as for one coordinate of points or boxes.
  specialise<2, 3, 4>(axis.from, [&](auto stride) { run(Constant<1>{}, stride); });
}

// Copies by square tiles, where axis 0 is dense in the destination and axis 1 in the source.
template <class Word, int kSize = std::min(16, kPermutedLanes<Word>)>
void transpose(const LoopNest& loops, Word* to, const Word* from) {
  const Axis columns = loops.axes[0];
  const Axis rows = loops.axes[1];
  if constexpr (kSize > 4) {
    if (std::min(columns.size, rows.size) < kSize) {
      return transpose<Word, kSize / 2>(loops, to, from);
    }
  }
  loops.for_each<2>(to, from, [=](Word* matrix, const Word* source) TE_INLINE {
    for (int64_t next_column = 0; next_column < columns.size; next_column += kSize) {
      const int64_t column = std::min(next_column, columns.size - kSize);
      for (int64_t next_row = 0; next_row < rows.size; next_row += kSize) {
        const int64_t row = std::min(next_row, rows.size - kSize);
        const auto source_line = [&](int at) TE_INLINE {
          return load<Vector<Word, kSize>>(source + (column + at) * columns.from + row);
        };
        transpose_square<kSize>(source_line, matrix + row * rows.to + column, rows.to);
      }
    }
  });
}

// The same for a matrix with a few rows or columns, such as an RGB image that changes its memory
// format. False, with nothing done, where interleave.h has no kernel for it.
template <class Word>
bool transpose_by_interleaving(const LoopNest& loops, Word* to, const Word* from) {
  const Axis columns = loops.axes[0];
  const Axis rows = loops.axes[1];
  const bool deinterleaves = rows.size < columns.size;
  const auto [fields, length] = std::minmax(rows.size, columns.size);
  const InterleaveKernel kernel =
      find_interleave_kernel(deinterleaves, fields, length, sizeof(Word));
  if (kernel == nullptr || (deinterleaves ? columns.from : rows.to) != fields) return false;
  const Axis outer = loops.axes[2];
  loops.for_each<3>(to, from, [&](Word* matrix, const Word* source) {
    const auto rows_at = [&](bool written, int64_t offset) {
      Word* data = (written ? matrix : const_cast<Word*>(source)) + offset;
      return Interleaving::Rows{reinterpret_cast<char*>(data),
                                (written ? outer.to : outer.from) * int64_t{sizeof(Word)}};
    };
    Interleaving interleaving{outer.size, length, rows_at(!deinterleaves, 0)};
    for (int field = 0; field < fields; ++field) {
      interleaving.fields[field] =
          rows_at(deinterleaves, field * (deinterleaves ? rows.to : columns.from));
    }
    kernel(interleaving);
  });
  return true;
}

template <class Word>
void copy_words(const LoopNest& loops, void* destination, const void* source) {
  Word* to = static_cast<Word*>(destination);
  const Word* from = static_cast<const Word*>(source);
  const Axis line = loops.axes[0];
  if (line.to == 1 && line.from <= 1) {
    return line.from == 1 ? copy_lines<false>(loops, to, from) : copy_lines<true>(loops, to, from);
  }
  const Axis* dense = std::ranges::find(loops.axes, 1, &Axis::from);
  if (line.to != 1 || dense == std::end(loops.axes)) return copy_elements(loops, to, from);
  LoopNest transposed = loops;
  Axis* rows = transposed.axes + (dense - loops.axes);
  std::rotate(transposed.axes + 1, rows, rows + 1);
  if (transpose_by_interleaving(transposed, to, from)) return;
  const int64_t shorter = std::min(line.size, dense->size);
  if (shorter < std::min(4, kPermutedLanes<Word>)) return copy_elements(loops, to, from);
  transpose(transposed, to, from);
}

// The same loops, with each element cut into `parts` smaller ones.
LoopNest in_parts(const LoopNest& loops, int parts) {
  LoopNest finer;
  finer.add({parts, 1, 1});
  for (const Axis& axis : loops.axes) finer.add({axis.size, parts * axis.to, parts * axis.from});
  return finer;
}

}  // namespace

void copy(const LoopNest& loops, int element_bytes, void* to, const void* from, bool streams) {
  const Axis line = loops.axes[0];
  if (streams && line.to == 1 && line.from == 1 &&
      line.size * element_bytes >= kShortestStreamedLine) {
    return stream_lines(in_parts(loops, element_bytes), static_cast<char*>(to),
                        static_cast<const char*>(from));
  }
  // Pairs, such as the corners of boxes, move as one element of twice the size.
  const auto is_even = [](const Axis& axis) { return (axis.to | axis.from) % 2 == 0; };
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (line.size == 2 && line.to == 1 && line.from == 1 && element_bytes <= 4 &&
      addresses % (2 * element_bytes) == 0 &&
      std::all_of(loops.axes + 1, std::end(loops.axes), is_even)) {
    LoopNest pairs;
    for (const Axis& axis : std::span(loops.axes).subspan(1)) {
      pairs.add({axis.size, axis.to / 2, axis.from / 2});
    }
    return copy(pairs, 2 * element_bytes, to, from);
  }
  if (element_bytes <= 8) {
    return dispatch_word(element_bytes,
                         [&]<class Word>(Word) { copy_words<Word>(loops, to, from); });
  }
  copy_words<uint64_t>(in_parts(loops, 2), to, from);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

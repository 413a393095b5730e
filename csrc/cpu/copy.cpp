// A loop ends with a vector that overlaps the one before it, where a mask would cost more.
#include "cpu/copy.h"

#include <algorithm>
#include <iterator>

#include "cpu/interleave.h"
#include "cpu/permute.h"
#include "cpu/transpose.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kLongLineBytes = 2 << 10;  // the hardware's prefetching keeps up with these

// Lines that are dense in the source, or with kFill, one value. It takes the widest vectors that
// are shorter than a line.
template <bool kFill, class Word, int kCount = kRegisterBytes / sizeof(Word)>
void copy_lines(const Box& box, Word* to, const Word* from) {
  const int64_t size = box.axes[0].size;
  if constexpr (kCount > 1) {
    if (size <= kCount) return copy_lines<kFill, Word, kCount / 2>(box, to, from);
  }
  using Words = Vector<Word, kCount>;
  const bool prefetches = !kFill && size * sizeof(Word) < kLongLineBytes;
  box.for_each<1>(to, from, [=](Word* line, const Word* source) TE_INLINE {
    const Words fill = Words{} + load<Word>(source);
    const auto move = [=](int64_t at)
                          TE_INLINE { store(line + at, kFill ? fill : load<Words>(source + at)); };
    if (!kFill) prefetch_ahead(source);
    if (!kFill && sizeof(Words) >= 32) prefetch_ahead(line);
    move(0);
    if constexpr (sizeof(Words) == kRegisterBytes) {
      // A store that straddles two cache lines costs double.
      for (int64_t at = until_aligned(line + 1) + 1; at < size - kCount; at += kCount) {
        if (prefetches) {
          prefetch_ahead(source + at);
          prefetch_ahead(line + at);
        }
        move(at);
      }
    }
    move(size - kCount);
  });
}

// Dense lines of bytes, around the cache.
void stream_lines(const Box& box, char* to, const char* from) {
  using Bytes = Vector<char>;
  const int64_t size = box.axes[0].size;
  const int64_t ahead = 2 * box.axes[1].to;
  box.for_each<1>(to, from, [=](char* line, const char* source) {
    // The ends share their cache lines with other lines, and so do go through the cache.
    __builtin_prefetch(line + ahead);
    __builtin_prefetch(line + ahead + size - 1);
    int64_t at = until_aligned(line);
    if (at > 0) store_part(line, load<Bytes>(source), at);
    for (; at + kRegisterBytes <= size; at += kRegisterBytes) {
      if (size < kLongLineBytes) prefetch_ahead(source + at);
      stream(line + at, load<Bytes>(source + at));
    }
    if (at < size) store_part(line + at, load_part<Bytes>(source + at, size - at), size - at);
  });
  end_streaming();
}

// One at a time. A short first axis gives way to a longer one, since each loop's end costs several.
template <class Word>
void copy_elements(Box box, Word* to, const Word* from) {
  for (int axis = 1; axis < box.count && box.axes[0].size < 8; ++axis) {
    if (box.axes[axis].size > box.axes[0].size) std::swap(box.axes[0], box.axes[axis]);
  }
  const Axis axis = box.axes[0];
  box.for_each<1>(to, from, [=](Word* __restrict line, const Word* __restrict source) {
    if (axis.to == 1 && axis.from == 2) {  // which the compiler vectorizes
      for (int64_t at = 0; at < axis.size; ++at) line[at] = source[2 * at];
    } else {
      for (int64_t at = 0; at < axis.size; ++at) line[at * axis.to] = source[at * axis.from];
    }
  });
}

// Axis 0 is dense in the destination, and axis 1 in the source.
template <class Word, int kSide = std::min(16, kPermutedLanes<Word>)>
void transpose(const Box& box, Word* to, const Word* from, bool prefetches) {
  const Axis columns = box.axes[0];
  const Axis rows = box.axes[1];
  if constexpr (kSide > 4) {
    if (std::min(columns.size, rows.size) < kSide) {
      return transpose<Word, kSide / 2>(box, to, from, prefetches);
    }
  }
  // The hardware does not foresee the next matrix, nor the next tile's rows.
  const int64_t ahead = (box.count > 2 ? box.axes[box.count - 1].from : rows.size) * sizeof(Word);
  box.for_each<2>(to, from, [=](Word* matrix, const Word* source) TE_INLINE {
    for (int64_t next_column = 0; next_column < columns.size; next_column += kSide) {
      const int64_t column = std::min(next_column, columns.size - kSide);
      for (int64_t next_row = 0; next_row < rows.size; next_row += kSide) {
        const int64_t row = std::min(next_row, rows.size - kSide);
        for (int64_t at = column; prefetches && at < column + kSide; ++at) {
          prefetch_ahead(source + at * columns.from + row, ahead);
        }
        const auto source_line = [&](int at) TE_INLINE {
          return load<Vector<Word, kSide>>(source + (column + at) * columns.from + row);
        };
        transpose_square<kSide>(source_line, matrix + row * rows.to + column, rows.to);
      }
    }
  });
}

// The same, where one side is short and makes the other array dense. False without a kernel.
template <class Word>
bool transpose_by_weaving(const Box& box, Word* to, const Word* from) {
  const Axis columns = box.axes[0];
  const Axis rows = box.axes[1];
  const bool unweaves = rows.size < columns.size;
  const auto [strands, length] = std::minmax(rows.size, columns.size);
  const WeaveKernel kernel = find_weave_kernel(unweaves, strands, length, sizeof(Word));
  if (kernel == nullptr || (unweaves ? columns.from : rows.to) != strands) return false;
  const Axis outer = box.axes[2];
  box.for_each<3>(to, from, [&](Word* matrix, const Word* source) {
    const auto rows_at = [&](bool written, int64_t offset) {
      Word* data = (written ? matrix : const_cast<Word*>(source)) + offset;
      return Weave::Rows{reinterpret_cast<char*>(data),
                         (written ? outer.to : outer.from) * int64_t{sizeof(Word)}};
    };
    Weave weave{outer.size, length, rows_at(!unweaves, 0)};
    for (int strand = 0; strand < strands; ++strand) {
      weave.strands[strand] = rows_at(unweaves, strand * (unweaves ? rows.to : columns.from));
    }
    kernel(weave);
  });
  return true;
}

template <class Word>
void copy_words(const Box& box, void* destination, const void* source, bool prefetches) {
  Word* to = static_cast<Word*>(destination);
  const Word* from = static_cast<const Word*>(source);
  const Axis line = box.axes[0];
  const auto permutes = [&](int64_t least) { return copy_by_permuting(box, to, from, least); };
  if (line.to == 1 && line.from <= 1) {
    if (line.size * sizeof(Word) <= kRegisterBytes / 2 && permutes(2 * line.size)) return;
    return line.from == 1 ? copy_lines<false>(box, to, from) : copy_lines<true>(box, to, from);
  }
  const Axis* dense = std::ranges::find(box.axes, 1, &Axis::from);
  if (line.to != 1 || dense == std::end(box.axes)) {
    if (!permutes(3)) copy_elements(box, to, from);
    return;
  }
  Box turned = box;
  Axis* rows = turned.axes + (dense - box.axes);
  std::rotate(turned.axes + 1, rows, rows + 1);
  const int64_t area = line.size * dense->size;
  if (area * sizeof(Word) <= kRegisterBytes && permutes(area)) return;
  if (transpose_by_weaving(turned, to, from)) return;
  const int64_t side = std::min(line.size, dense->size);
  if (side < 8 && permutes(12)) return;  // faster than small squares that overlap
  if (side < std::min(4, kPermutedLanes<Word>)) return copy_elements(box, to, from);
  transpose(turned, to, from, prefetches);
}

// The same box, with each element as several.
Box in_parts(const Box& box, int parts) {
  Box finer;
  finer.add({parts, 1, 1});
  for (const Axis& axis : box.axes) finer.add({axis.size, parts * axis.to, parts * axis.from});
  return finer;
}

}  // namespace

void copy(const Box& box, int element_bytes, void* to, const void* from, Traffic traffic) {
  const Axis line = box.axes[0];
  if (traffic.streams && line.to == 1 && line.from == 1 &&
      line.size * element_bytes >= kShortestStreamedLine) {
    return stream_lines(in_parts(box, element_bytes), static_cast<char*>(to),
                        static_cast<const char*>(from));
  }
  if (element_bytes <= 8) {
    return dispatch_word(element_bytes, [&]<class Word>(Word) {
      copy_words<Word>(box, to, from, traffic.prefetches);
    });
  }
  copy_words<uint64_t>(in_parts(box, 2), to, from, traffic.prefetches);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

// Moves chunks between strided tensors of any dtype and the contiguous arrays that loops work on.
#pragma once

#include "cpu/convert.h"
#include "cpu/copy.h"
#include "scatter/cpu/chunks.h"

namespace torch_ext::scattering {
namespace {

// Both views start at the chunk's corner. Where their dtypes differ, the wider one must be the
// dtype in which the other is computed.
__attribute__((noinline)) void copy_chunk(const View& from, const View& to, const Box& chunk) {
  cpu::LoopNest loops;
  loops.add({chunk.inners, to.inner_stride, from.inner_stride});
  loops.add({chunk.middles, to.middle_stride, from.middle_stride});
  loops.add({chunk.outers, to.outer_stride, from.outer_stride});
  if (from.dtype == to.dtype) return cpu::copy(loops, element_bytes(to), to.data, from.data);

  // Conversion needs long dense lines, so a change of layout is a step of its own.
  const cpu::Axis line = loops.axes[0];
  const bool dense = line.to == 1 && line.from == 1;
  if (chunk.size() > 1 && !(dense && line.size >= std::min<int64_t>(64, chunk.size()))) {
    AnyBuffer buffer;
    const View staged =
        contiguous(buffer.data(), (is_contiguous(from, chunk) ? to : from).dtype, chunk);
    copy_chunk(from, staged, chunk);
    return copy_chunk(staged, to, chunk);
  }
  const auto convert_lines = [&]<class From, class To>(From, To) {
    loops.for_each<1>(
        static_cast<To*>(to.data), static_cast<const From*>(from.data),
        [&](To* target, const From* source) { cpu::convert(source, line.size, target); });
  };
  const bool widens = element_bytes(from) < element_bytes(to);
  dispatch_computed<true>(from.dtype, [&]<class A>(A computed) {
    dispatch_stored<A>(widens ? from.dtype : to.dtype, [&]<class T>(T stored) {
      if constexpr (!std::is_same_v<T, A>) {
        widens ? convert_lines(stored, computed) : convert_lines(computed, stored);
      }
    });
  });
}

// Copies all of a problem's slots on several threads, unless they are in place already.
void copy_slots(const Problem& problem, const View& from, const View& to) {
  if (from.data == to.data) return;
  const auto copy = [&](const Box& chunk) {
    copy_chunk(from_corner(from, chunk), from_corner(to, chunk), chunk);
  };
  if (from.dtype != to.dtype) return Chunks(all_slots(problem)).in_parallel(copy);
  Chunks(all_slots(problem), kCopyChunk).in_parallel(copy, 2 * element_bytes(to));
}

// A view of a chunk in `dtype`, from its corner: of the tensor itself, or of a copy in the buffer.
View read_as(ScalarType dtype, const View& view, const Box& chunk, AnyBuffer& buffer) {
  const View stored = from_corner(view, chunk);
  if (view.dtype == dtype) return stored;
  // Stride 0 is kept, as the loops over items are faster with an expanded index.
  Box distinct = chunk;
  if (view.outer_stride == 0) distinct.outers = 1;
  if (view.middle_stride == 0) distinct.middles = 1;
  if (view.inner_stride == 0) distinct.inners = 1;
  View converted = contiguous(buffer.data(), dtype, distinct);
  copy_chunk(stored, converted, distinct);
  if (distinct.outers < chunk.outers) converted.outer_stride = 0;
  if (distinct.middles < chunk.middles) converted.middle_stride = 0;
  if (distinct.inners < chunk.inners) converted.inner_stride = 0;
  return converted;
}

// A chunk as a contiguous array of A: the tensor's own memory, or a copy in the buffer.
template <class A>
TE_HOST_DEVICE const A* read(const View& view, const auto& chunk, Buffer<A>& buffer) {
  if (const A* values = in_place<A>(view, chunk)) return values;
  if (std::is_same_v<decltype(chunk), const RowChunk&> && view.inner_stride == 1) {
    const int64_t start = view.offset(chunk.outer, chunk.middle, chunk.inner);
    dispatch_stored<A>(view.dtype, [&]<class T>(T) {
      cpu::convert(static_cast<const T*>(view.data) + start, chunk.inners, buffer.data());
    });
  } else {
    copy_chunk(from_corner(view, chunk), contiguous(buffer.data(), chunk), chunk);
  }
  return buffer.data();
}

// Where to compute a chunk that write() is to store.
template <class A>
TE_HOST_DEVICE A* destination(const View& result, const auto& chunk, Buffer<A>& buffer) {
  A* values = in_place<A>(result, chunk);
  return values != nullptr ? values : buffer.data();
}

template <class A>
TE_HOST_DEVICE void write(const View& result, const auto& chunk, const A* values) {
  if (values == in_place<A>(result, chunk)) return;
  if constexpr (std::is_same_v<decltype(chunk), const RowChunk&>) {
    const int64_t start = result.offset(chunk.outer, chunk.middle, chunk.inner);
    dispatch_stored<A>(result.dtype, [&]<class T>(T) {
      cpu::convert(values, chunk.inners, static_cast<T*>(result.data) + start);
    });
  } else {
    copy_chunk(contiguous(values, chunk), from_corner(result, chunk), chunk);
  }
}

// A mode's identity, as a view that holds it everywhere. A sum's is zero in any dtype.
View identities(Mode mode, ScalarType dtype) {
  static uint64_t zero = 0;
  View view{&zero, 0, 0, 0, dtype};
  dispatch_merged(dtype, [&]<class T>(T) {
    specialise_merge(mode, [&](auto mode) {
      static T value = identity<T>(mode);
      view.data = &value;
    });
  });
  return view;
}

}  // namespace
}  // namespace torch_ext::scattering

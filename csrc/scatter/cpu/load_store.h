// Copies between strided views, and to and from the packed arrays that vector loops work on.
#pragma once

#include <cstring>

#include "cpu/copy.h"
#include "scatter/cpu/chunks.h"

namespace torch_ext::scattering {
namespace {

// glibc changes its method for larger copies, to one that is up to a third slower on AMD's CPUs.
constexpr int64_t kBytesPerCopy = 16 << 10;

__attribute__((noinline)) void copy_long(const void* from, int64_t bytes, void* to) {
  for (int64_t at = 0; at < bytes; at += kBytesPerCopy) {
    size_t size = std::min(kBytesPerCopy, bytes - at);
    asm("" : "+r"(size));  // with a bound on it, the compiler would put in a method of its own
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, size);
  }
}

// In pieces of the largest size that fits, the last of which may overlap, since a call to memcpy
// would cost more than a short row.
template <int64_t kPiece = kCacheLine>
TE_HOST_DEVICE void copy_bytes(const void* from, int64_t bytes, void* to) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return copy_bytes<kPiece / 2>(from, bytes, to);
  }
  const auto copy_piece = [&](int64_t at) {
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, kPiece);
  };
  if constexpr (kPiece < kCacheLine) {
    copy_piece(0);
  } else if (bytes > 32 * kPiece) {
    return copy_long(from, bytes, to);
  } else {
    for (int64_t at = 0; at + kPiece < bytes; at += kPiece) {
      copy_piece(at);
      asm("");  // keeps the loop from being turned into that call
    }
  }
  copy_piece(bytes - kPiece);
}

// Such a result is streamed: its lines are neither read first nor push the inputs out of the cache.
TE_HOST_DEVICE bool outgrows_cache(const View& result, const Box& whole) {
  return result.data != nullptr && whole.size() * element_bytes(result) >= cpu::kStreamedBytes;
}

// For single rows, too short to repay a call to cpu::copy().
TE_HOST_DEVICE void store_bytes(const void* from, int64_t bytes, void* to, bool streams) {
  const int64_t head = -reinterpret_cast<intptr_t>(to) & (kCacheLine - 1);
  const int64_t tail = (bytes - head) & (kCacheLine - 1);
  // Parts of lines have to be read after all.
  if (!streams || bytes < 8 * (head + tail)) return copy_bytes(from, bytes, to);
  const auto* source = static_cast<const char*>(from);
  auto* target = static_cast<char*>(to);
  if (head > 0) std::memcpy(target, source, head);
  for (int64_t at = head; at < bytes - tail; at += cpu::kRegisterBytes) {
    cpu::stream(target + at, cpu::load<cpu::Vector<char>>(source + at));
  }
  if (tail > 0) std::memcpy(target + bytes - tail, source + bytes - tail, tail);
}

template <class From, class To>
TE_HOST_DEVICE void convert(const From* __restrict from, int64_t size, To* __restrict to) {
  if constexpr (std::is_same_v<From, To>) return copy_bytes(from, size * sizeof(To), to);
  int64_t k = 0;
#ifdef __F16C__  // compilers do not vectorise these two
  if constexpr (std::is_same_v<From, c10::Half>) {
    for (; k + 8 <= size; k += 8) {
      _mm256_storeu_ps(to + k, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + k))));
    }
  } else if constexpr (std::is_same_v<To, c10::Half>) {
    for (; k + 8 <= size; k += 8) {
      _mm_storeu_si128((__m128i*)(to + k),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + k), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; k < size; ++k) to[k] = static_cast<To>(from[k]);  // NOLINT(bugprone-signed-char-misuse)
}

cpu::Box axes_of(const View& from, const View& to, const Box& box) {
  cpu::Box axes;
  axes.add({box.inners, to.inner_stride, from.inner_stride});
  axes.add({box.middles, to.middle_stride, from.middle_stride});
  axes.add({box.outers, to.outer_stride, from.outer_stride});
  return axes;
}

bool has_dense_runs(const cpu::Box& axes, int64_t shortest) {
  const cpu::Axis run = axes.axes[0];
  return run.to == 1 && run.from == 1 && run.size >= shortest;
}

void copy_axes(const cpu::Box& axes, int64_t bytes, const void* from, void* to) {
  if (!has_dense_runs(axes, kBytesPerCopy / bytes)) {
    return cpu::copy(axes, static_cast<int>(bytes), to, from);
  }
  dispatch_word(static_cast<int>(bytes), [&]<class T>(T) {
    axes.for_each<1>(
        static_cast<T*>(to), static_cast<const T*>(from),
        [&](T* run, const T* source) { copy_long(source, axes.axes[0].size * bytes, run); });
  });
}

// Along the outermost axis that is long enough to be shared evenly, or else the longest.
void copy_in_parallel(const cpu::Box& axes, int64_t bytes, const void* from, void* to) {
  constexpr int64_t kBytesPerThread = 128 << 10;
  int64_t total = bytes;
  int cut = 0;
  for (int axis = 0; axis < axes.count; ++axis) {
    total *= axes.axes[axis].size;
    if (axes.axes[axis].size >= std::min<int64_t>(64, axes.axes[cut].size)) cut = axis;
  }
  const cpu::Axis shared = axes.axes[cut];
  parallel(
      shared.size, ceil_div(kBytesPerThread, total / shared.size), [&](int64_t begin, int64_t end) {
        cpu::Box part;
        for (int axis = 0; axis < axes.count; ++axis) {
          part.add(axis == cut ? cpu::Axis{end - begin, shared.to, shared.from} : axes.axes[axis]);
        }
        copy_axes(part, bytes, static_cast<const char*>(from) + begin * shared.from * bytes,
                  static_cast<char*>(to) + begin * shared.to * bytes);
      });
}

// Both views start at the chunk's corner. Where their dtypes differ, one is computed as the other.
__attribute__((noinline)) void copy_chunk(const View& from, const View& to, const Box& chunk) {
  const cpu::Box axes = axes_of(from, to, chunk);
  if (from.dtype == to.dtype) return copy_axes(axes, element_bytes(to), from.data, to.data);
  const bool widens = element_bytes(from) < element_bytes(to);
  if (chunk.size() > 1 && !has_dense_runs(axes, std::min<int64_t>(64, chunk.size()))) {
    AnyBuffer buffer;
    const View staged = packed(buffer.data(), (is_packed(from, chunk) ? to : from).dtype, chunk);
    copy_chunk(from, staged, chunk);
    return copy_chunk(staged, to, chunk);
  }
  const auto convert_runs = [&]<class From, class To>(From, To) {
    const cpu::Axis run = axes.axes[0], row = axes.axes[1];
    axes.for_each<1>(static_cast<To*>(to.data), static_cast<const From*>(from.data),
                     [&](To* target, const From* source) {
                       // The hardware does not follow runs from page to page.
                       if (row.from > 2 * run.size)
                         prefetch(source + row.size * row.from, run.size * sizeof(From));
                       if (row.to > 2 * run.size)
                         prefetch(target + row.size * row.to, run.size * sizeof(To));
                       convert(source, run.size, target);
                     });
  };
  dispatch_computed<true>(from.dtype, [&]<class A>(A computed) {
    dispatch_stored<A>(widens ? from.dtype : to.dtype, [&]<class T>(T stored) {
      if constexpr (!std::is_same_v<T, A>) {
        widens ? convert_runs(stored, computed) : convert_runs(computed, stored);
      }
    });
  });
}

// copy_chunk(), into a result that outgrows the cache.
void stream_chunk(const View& from, const View& to, const Box& chunk) {
  const cpu::Box axes = axes_of(from, to, chunk);
  if (from.dtype != to.dtype || !has_dense_runs(axes, 16)) return copy_chunk(from, to, chunk);
  dispatch_bits(to.dtype, [&]<class T>(T) {
    axes.for_each<1>(static_cast<T*>(to.data), static_cast<const T*>(from.data),
                     [&](T* run, const T* source) {
                       store_bytes(source, axes.axes[0].size * sizeof(T), run, /*streams=*/true);
                     });
  });
}

// Copies all of a problem's slots on several threads, unless they are in place already. Only a
// tile's can change their dtype.
void copy_slots(const Problem& problem, const View& from, const View& to) {
  const Box slots = all_slots(problem);
  if (from.data == to.data) return;
  if (from.dtype == to.dtype) {
    return copy_in_parallel(axes_of(from, to, slots), element_bytes(to), from.data, to.data);
  }
  Chunks(slots).in_parallel([&](const Box& chunk) {
    copy_chunk(from_corner(from, chunk), from_corner(to, chunk), chunk);
  });
}

// A chunk in `dtype`, from its corner: where it is, or else converted into the buffer.
View read_as(ScalarType dtype, const View& view, const Box& chunk, AnyBuffer& buffer) {
  const View stored = from_corner(view, chunk);
  if (view.dtype == dtype) return stored;
  // What is expanded stays so.
  Box distinct = chunk;
  if (view.outer_stride == 0) distinct.outers = 1;
  if (view.middle_stride == 0) distinct.middles = 1;
  if (view.inner_stride == 0) distinct.inners = 1;
  View converted = packed(buffer.data(), dtype, distinct);
  copy_chunk(stored, converted, distinct);
  if (distinct.outers < chunk.outers) converted.outer_stride = 0;
  if (distinct.middles < chunk.middles) converted.middle_stride = 0;
  if (distinct.inners < chunk.inners) converted.inner_stride = 0;
  return converted;
}

// A chunk, packed and as A.
template <class A>
TE_HOST_DEVICE const A* read(const View& view, const auto& chunk, Buffer<A>& buffer) {
  if (const A* values = in_place<A>(view, chunk)) return values;
  if (std::is_same_v<decltype(chunk), const RowPart&> && view.inner_stride == 1) {
    const int64_t start = view.offset(chunk.outer, chunk.middle, chunk.inner);
    dispatch_stored<A>(view.dtype, [&]<class T>(T) {
      convert(static_cast<const T*>(view.data) + start, chunk.inners, buffer.data());
    });
  } else {
    copy_chunk(from_corner(view, chunk), packed(buffer.data(), chunk), chunk);
  }
  return buffer.data();
}

// Where to compute a chunk that write() is to store.
template <class A>
TE_HOST_DEVICE A* destination(const View& result, const auto& chunk, Buffer<A>& buffer,
                              bool streams = false) {
  A* values = in_place<A>(result, chunk);
  return values != nullptr && !streams ? values : buffer.data();
}

template <class A>
TE_HOST_DEVICE void write(const View& result, const auto& chunk, const A* values,
                          bool streams = false) {
  if (values == in_place<A>(result, chunk)) return;
  if constexpr (std::is_same_v<decltype(chunk), const RowPart&>) {
    const int64_t start = result.offset(chunk.outer, chunk.middle, chunk.inner);
    dispatch_stored<A>(result.dtype, [&]<class T>(T) {
      T* to = static_cast<T*>(result.data) + start;
      if constexpr (std::is_same_v<T, A>) {
        store_bytes(values, chunk.inners * sizeof(A), to, streams);
      } else {
        convert(values, chunk.inners, to);
      }
    });
  } else {
    (streams ? stream_chunk : copy_chunk)(packed(values, chunk), from_corner(result, chunk), chunk);
  }
}

// One value, as a view that holds it everywhere.
class Constant {
 public:
  // What a merge starts from: for a sum, zero in any dtype.
  Constant(Mode mode, ScalarType dtype) : dtype_(dtype) {
    dispatch_merged(dtype, [&]<class T>(T) {
      const T value = identity<T>(mode);
      std::memcpy(&bits_, &value, sizeof(value));
    });
  }

  View view() const { return {const_cast<uint64_t*>(&bits_), 0, 0, 0, dtype_}; }

 private:
  uint64_t bits_ = 0;
  ScalarType dtype_;
};

}  // namespace
}  // namespace torch_ext::scattering

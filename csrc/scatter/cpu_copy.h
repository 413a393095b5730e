// Copies between strided views, and to and from the packed arrays that vector loops work on.
#pragma once

#include <cstring>
#include <numeric>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "scatter/cpu_boxes.h"

namespace torch_ext::scattering {
namespace {

// glibc changes its method for larger copies, to one that is up to a third slower on AMD's CPUs.
__attribute__((noinline)) void copy_pages(const char* from, int64_t bytes, char* to) {
  constexpr int64_t kPiece = 16 << 10;
  for (; bytes > kPiece; bytes -= kPiece, from += kPiece, to += kPiece) {
    size_t size = kPiece;
    asm("" : "+r"(size));  // or the compiler would put in a method of its own
    std::memcpy(to, from, size);
  }
  std::memcpy(to, from, bytes);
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
    return copy_pages(static_cast<const char*>(from), bytes, static_cast<char*>(to));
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
  return result.data != nullptr && whole.size() * element_bytes(result) >= 24 << 20;
}

TE_HOST_DEVICE void store_bytes(const void* from, int64_t bytes, void* to,
                                [[maybe_unused]] bool streams) {
#ifdef __x86_64__
  const int64_t head = -reinterpret_cast<intptr_t>(to) & (kCacheLine - 1);
  const int64_t tail = (bytes - head) & (kCacheLine - 1);
  if (streams && bytes >= 8 * (head + tail)) {  // parts of lines have to be read after all
    const auto* source = static_cast<const char*>(from);
    auto* target = static_cast<char*>(to);
    if (head > 0) std::memcpy(target, source, head);
    for (int64_t at = head; at < bytes - tail; at += kCacheLine) {
      for (int64_t k = at; k < at + kCacheLine; k += 16) {
        _mm_stream_si128((__m128i*)(target + k), _mm_loadu_si128((const __m128i*)(source + k)));
      }
    }
    if (tail > 0) std::memcpy(target + bytes - tail, source + bytes - tail, tail);
    return;
  }
#endif
  copy_bytes(from, bytes, to);
}

template <class From, class To>
TE_HOST_DEVICE void convert_each(const From* __restrict from, int64_t size, To* __restrict to) {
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

template <class From, class To>
TE_HOST_DEVICE void convert(const From* from, int64_t size, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    copy_bytes(from, size * sizeof(To), to);
  } else {
    convert_each(from, size, to);
  }
}

// A box in two views, as the longest evenly spaced runs that their strides allow.
struct Runs {
  struct Axis {
    int64_t size = 1, from = 1, to = 1;
  };
  Axis run, row, plane;

  Runs(const View& from, const View& to, const Box& box) {
    Axis* last = &run;
    for (const Axis axis : {Axis{box.inners, from.inner_stride, to.inner_stride},
                            Axis{box.middles, from.middle_stride, to.middle_stride},
                            Axis{box.outers, from.outer_stride, to.outer_stride}}) {
      if (axis.size == 1) continue;
      if (last->size == 1) {
        *last = axis;
      } else if (axis.from == last->size * last->from && axis.to == last->size * last->to) {
        last->size *= axis.size;
      } else {
        last = last == &run ? &row : &plane;
        *last = axis;
      }
    }
    if (plane.size > 1 && plane.from < row.from) std::swap(row, plane);
  }
};

template <class From, class To>
__attribute__((noinline)) void copy_plane(const From* from, To* to, Runs::Axis run,
                                          Runs::Axis row) {
  if (run.from <= 1 && run.to == 1 && (run.size >= 8 || row.size == 1)) {
    // The hardware does not follow runs from page to page.
    const int64_t ahead = ceil_div(512, run.size);
    const int64_t fetched = row.size > 1 && run.size <= 1024 ? run.size : 0;
    for (int64_t r = 0; r < row.size; ++r, from += row.from, to += row.to) {
      if (row.to > run.size) prefetch(to + ahead * row.to, fetched * sizeof(To));
      if (run.from == 0) {
        std::fill_n(to, run.size, static_cast<To>(*from));
      } else {
        if (row.from > 2 * run.size) prefetch(from + ahead * row.from, fetched * sizeof(From));
        convert(from, run.size, to);
      }
    }
    return;
  }
  // In strips whose lines stay in cache from one row to the next.
  constexpr int64_t kStrip = 128;
  if (run.size < std::min<int64_t>(row.size, 16)) std::swap(run, row);
  for (int64_t first = 0; first < run.size; first += kStrip) {
    const int64_t size = std::min(kStrip, run.size - first);
    for (int64_t r = 0; r < row.size; ++r) {
      const From* source = from + first * run.from + r * row.from;
      To* target = to + first * run.to + r * row.to;
#pragma GCC unroll 4
      for (int64_t k = 0; k < size; ++k, source += run.from, target += run.to) {
        *target = static_cast<To>(*source);  // NOLINT(bugprone-signed-char-misuse)
        asm("");                             // vector code gains nothing here
      }
    }
  }
}

// Both views start at the box's corner. Where their dtypes differ, one is computed as the other.
__attribute__((noinline)) void copy_box(const View& from, const View& to, const Box& box) {
  const Runs runs(from, to, box);
  const auto copy = [&]<class From, class To>(From, To) {
    for (int64_t p = 0; p < runs.plane.size; ++p) {
      copy_plane(static_cast<const From*>(from.data) + p * runs.plane.from,
                 static_cast<To*>(to.data) + p * runs.plane.to, runs.run, runs.row);
    }
  };
  if (from.dtype == to.dtype) return dispatch_bits(to.dtype, [&](auto bits) { copy(bits, bits); });
  const bool widens = element_bytes(from) < element_bytes(to);
  dispatch_computed<true>(from.dtype, [&]<class A>(A computed) {
    dispatch_stored<A>(widens ? from.dtype : to.dtype, [&]<class T>(T stored) {
      if constexpr (!std::is_same_v<T, A>) widens ? copy(stored, computed) : copy(computed, stored);
    });
  });
}

// Like copy_box(), from a packed chunk into a result that outgrows the cache.
void stream_chunk(const View& from, const View& to, const Box& chunk) {
  const Runs runs(from, to, chunk);
  if (from.dtype != to.dtype || runs.run.to != 1 || runs.plane.size > 1) {
    return copy_box(from, to, chunk);
  }
  const int64_t bytes = element_bytes(to);
  for (int64_t r = 0; r < runs.row.size; ++r) {
    store_bytes(static_cast<const char*>(from.data) + r * runs.row.from * bytes,
                runs.run.size * bytes, static_cast<char*>(to.data) + r * runs.row.to * bytes, true);
  }
}

// copy_box() on several threads, unless the two are the same.
void copy_in_parallel(const View& from, const View& to, const Box& box) {
  if (from.data == to.data) return;
  constexpr int64_t kBytesPerThread = 128 << 10;
  // Along the first axis that is long enough to be shared evenly, or else the longest.
  const int64_t enough = std::min<int64_t>(64, std::max({box.outers, box.middles, box.inners}));
  const auto axis = box.outers >= enough    ? std::pair(&Box::outer, &Box::outers)
                    : box.middles >= enough ? std::pair(&Box::middle, &Box::middles)
                                            : std::pair(&Box::inner, &Box::inners);
  const auto first = axis.first, size = axis.second;
  const int64_t bytes = box.size() / box.*size * element_bytes(to);
  parallel(box.*size, ceil_div(kBytesPerThread, bytes), [&](int64_t begin, int64_t end) {
    Box part = box;
    part.*first = begin;
    part.*size = end - begin;
    copy_box(from_corner(from, part), from_corner(to, part), part);
  });
}

void copy_slots(const Problem& problem, const View& from, const View& to) {
  copy_in_parallel(from, to, all_slots(problem));
}

// Packs a tensor of three or more dimensions.
void pack(const void* from, std::span<const int64_t> sizes, std::span<const int64_t> strides,
          ScalarType dtype, void* to) {
  if (sizes.size() == 3) {
    const Box box{0, 0, 0, sizes[0], sizes[1], sizes[2]};
    const View view{const_cast<void*>(from), strides[0], strides[1], strides[2], dtype};
    return copy_in_parallel(view, packed(to, dtype, box), box);
  }
  const int64_t bytes = element_bytes(dtype);
  const int64_t each = std::reduce(sizes.begin() + 1, sizes.end(), int64_t{1}, std::multiplies());
  const bool shares_each = sizes[0] < 16 && each > 16 * kGrain;
  parallel(sizes[0], shares_each ? sizes[0] : ceil_div(4 * kGrain, each),
           [&](int64_t begin, int64_t end) {
             for (int64_t k = begin; k < end; ++k) {
               pack(static_cast<const char*>(from) + k * strides[0] * bytes, sizes.subspan(1),
                    strides.subspan(1), dtype, static_cast<char*>(to) + k * each * bytes);
             }
           });
}

// A chunk in `dtype`, from its corner: where it is, or else converted into the buffer.
View read_as(ScalarType dtype, const View& view, const Box& chunk, AnyBuffer& buffer) {
  const View stored = from_corner(view, chunk);
  if (view.dtype == dtype) return stored;
  const View converted = packed(buffer.data(), dtype, chunk);
  copy_box(stored, converted, chunk);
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
    copy_box(from_corner(view, chunk), packed(buffer.data(), chunk), chunk);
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
    (streams ? stream_chunk : copy_box)(packed(values, chunk), from_corner(result, chunk), chunk);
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

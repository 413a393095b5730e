// Moves boxes of strided tensors to and from packed arrays of the computed type, so that the loops
// of the CPU kernels need to know neither strides nor dtypes. Only cpu.cpp includes this.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "scatter/math.h"

namespace torch_ext::scattering {
namespace {

constexpr int64_t kChunk = 512;   // elements in a buffer on the stack
constexpr int64_t kGrain = 8192;  // elements that are worth a thread
constexpr int64_t kCacheLine = 64;

template <class T>
struct alignas(kCacheLine) Buffer : std::array<T, kChunk> {};

void parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  at::parallel_for(0, count, grain, body);
}

// Calls body(mode) with a constant, so that the formulas fold and the loops vectorise.
template <Mode... kModes, class Body>
TE_HOST_DEVICE void specialise(Mode mode, const Body& body) {
  ((mode == kModes ? body(std::integral_constant<Mode, kModes>{}) : void()), ...);
}

template <class Body>
TE_HOST_DEVICE void specialise_merge(Mode mode, const Body& body) {
  specialise<Mode::Sum, Mode::Prod, Mode::Max, Mode::Min>(mode == Mode::Mean ? Mode::Sum : mode,
                                                          body);
}

template <class Body>
TE_HOST_DEVICE void specialise_gradient(Mode mode, const Body& body) {
  specialise<Mode::Sum, Mode::Mean, Mode::Prod, Mode::Max>(mode == Mode::Min ? Mode::Max : mode,
                                                           body);
}

struct Box {
  int64_t outer, middle, inner;  // the first element
  int64_t outers, middles, inners;

  int64_t size() const { return outers * middles * inners; }
};

// A box within one row, of at most kChunk elements. Its constants simplify the code that takes
// both.
struct RowPart {
  int64_t outer, middle, inner, inners;
  static constexpr int64_t outers = 1, middles = 1;

  int64_t size() const { return inners; }
  operator Box() const { return {outer, middle, inner, 1, 1, inners}; }
};

// A box of at most kChunk inners, cut into chunks that follow each other in its packed order.
class Chunks {
 public:
  explicit Chunks(const Box& box)
      : box_(box),
        middles_(std::min(box.middles, kChunk / box.inners)),
        outers_(std::clamp<int64_t>(kChunk / (box.middles * box.inners), 1, box.outers)),
        per_outer_(ceil_div(box.middles, middles_)) {}

  int64_t count() const { return ceil_div(box_.outers, outers_) * per_outer_; }

  Box operator[](int64_t chunk) const {
    const int64_t outer = chunk / per_outer_ * outers_;
    const int64_t middle = chunk % per_outer_ * middles_;
    return {box_.outer + outer,
            box_.middle + middle,
            box_.inner,
            std::min(outers_, box_.outers - outer),
            std::min(middles_, box_.middles - middle),
            box_.inners};
  }

  // Calls body(chunk, where it starts in the packed box), on several threads.
  void for_each(c10::function_ref<void(const Box&, int64_t)> body) const {
    parallel(count(), 2 * kGrain / kChunk, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const Box chunk = (*this)[number];
        const int64_t row = (chunk.outer - box_.outer) * box_.middles + chunk.middle - box_.middle;
        body(chunk, row * box_.inners);
      }
    });
  }

 private:
  Box box_;
  int64_t middles_, outers_, per_outer_;
};

TE_HOST_DEVICE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at);
  }
}

template <class From, class To>
TE_HOST_DEVICE void convert(const From* __restrict from, int64_t size, To* __restrict to) {
  int64_t k = 0;
  if constexpr (std::is_same_v<From, To>) {
    // Whole lines, since a call to memcpy would cost more than a short row.
    constexpr int64_t kLine = kCacheLine / sizeof(To);
    if (size >= kLine) {
      for (; k + kLine < size; k += kLine) {
        std::memcpy(to + k, from + k, kCacheLine);
        asm("");  // keeps the loop from being turned into that call
      }
      std::memcpy(to + size - kLine, from + size - kLine, kCacheLine);
      return;
    }
  }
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

// A box in a view, as the longest evenly spaced runs that its strides allow.
struct Runs {
  struct Axis {
    int64_t size = 1, stride = 1;
  };
  int64_t start;
  Axis run, row, plane;

  Runs(const View& view, const Box& box) : start(view.offset(box.outer, box.middle, box.inner)) {
    Axis* last = &run;
    for (const Axis axis :
         {Axis{box.inners, view.inner_stride}, Axis{box.middles, view.middle_stride},
          Axis{box.outers, view.outer_stride}}) {
      if (axis.size == 1) continue;
      if (last->size == 1) {
        *last = axis;
      } else if (axis.stride == last->size * last->stride) {
        last->size *= axis.size;
      } else {
        last = last == &run ? &row : &plane;
        *last = axis;
      }
    }
  }
};

template <class T, class A>
void unpack_plane(const T* from, Runs::Axis run, Runs::Axis row, A* to) {
  if (run.stride == 1 && (run.size >= 8 || row.size == 1)) {
    // The hardware does not follow runs from page to page.
    const int64_t ahead = ceil_div(kChunk, run.size) * row.stride;
    for (int64_t r = 0; r < row.size; ++r, from += row.stride, to += run.size) {
      if (row.size > 1) prefetch(from + ahead, run.size * sizeof(T));
      convert(from, run.size, to);
    }
    return;
  }
  // The longer axis goes innermost.
  const bool swap = row.size > run.size;
  const Runs::Axis slow = swap ? run : row;
  const Runs::Axis fast = swap ? row : run;
  const int64_t slow_step = swap ? 1 : run.size;
  const int64_t fast_step = swap ? run.size : 1;
  for (int64_t i = 0; i < slow.size; ++i) {
    for (int64_t k = 0; k < fast.size; ++k) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse)
      to[i * slow_step + k * fast_step] = static_cast<A>(from[i * slow.stride + k * fast.stride]);
    }
  }
}

template <class A>
__attribute__((noinline)) void copy_from(const View& view, const Box& box, A* to) {
  const Runs runs(view, box);
  dispatch_stored<A>(view.dtype, [&]<class T>(T) {
    for (int64_t p = 0; p < runs.plane.size; ++p) {
      unpack_plane(static_cast<const T*>(view.data) + runs.start + p * runs.plane.stride, runs.run,
                   runs.row, to + p * runs.run.size * runs.row.size);
    }
  });
}

TE_HOST_DEVICE bool is_packed(const View& view, const auto& box) {
  return view.data != nullptr && (box.inners == 1 || view.inner_stride == 1) &&
         (box.middles == 1 || view.middle_stride == box.inners) &&
         (box.outers == 1 || view.outer_stride == box.middles * box.inners);
}

// The view's own memory, if it holds the box packed and as A. Else null.
template <class A>
TE_HOST_DEVICE A* in_place(const View& view, const auto& box) {
  if (view.dtype != kDtype<A> || !is_packed(view, box)) return nullptr;
  return static_cast<A*>(view.data) + view.offset(box.outer, box.middle, box.inner);
}

template <class A>
TE_HOST_DEVICE const A* read(const View& view, const auto& box, Buffer<A>& buffer) {
  if (const A* values = in_place<A>(view, box)) return values;
  if (box.size() == box.inners && view.inner_stride == 1) {
    const int64_t start = view.offset(box.outer, box.middle, box.inner);
    dispatch_stored<A>(view.dtype, [&]<class T>(T) {
      convert(static_cast<const T*>(view.data) + start, box.inners, buffer.data());
    });
  } else {
    copy_from(view, box, buffer.data());
  }
  return buffer.data();
}

// Where to compute a box that write() is to store.
template <class A>
TE_HOST_DEVICE A* destination(const View& view, const auto& box, Buffer<A>& buffer) {
  A* values = in_place<A>(view, box);
  return values != nullptr ? values : buffer.data();
}

template <class A>
__attribute__((noinline)) void copy_to(const View& view, const Box& box, const A* from) {
  const Runs runs(view, box);
  dispatch_stored<A>(view.dtype, [&]<class T>(T) {
    // Results are contiguous, so only a box one element wide has gaps within its runs.
    const int64_t length = runs.run.stride == 1 ? runs.run.size : 1;
    for (int64_t p = 0; p < runs.plane.size; ++p) {
      for (int64_t r = 0; r < runs.row.size; ++r) {
        T* to =
            static_cast<T*>(view.data) + runs.start + p * runs.plane.stride + r * runs.row.stride;
        if (runs.row.size > 1) prefetch(to + runs.row.size * runs.row.stride, length * sizeof(T));
        for (int64_t k = 0; k < runs.run.size; k += length, from += length) {
          convert(from, length, to + k * runs.run.stride);
        }
      }
    }
  });
}

template <class A>
TE_HOST_DEVICE void write(const View& view, const auto& box, const A* values) {
  if (values == in_place<A>(view, box)) return;
  if (box.size() != box.inners) return copy_to(view, box, values);
  const int64_t start = view.offset(box.outer, box.middle, box.inner);
  dispatch_stored<A>(view.dtype, [&]<class T>(T) {
    convert(values, box.inners, static_cast<T*>(view.data) + start);
  });
}

[[noreturn]] void reject_index(const int64_t* index, int64_t slots) {
  while (*index >= -slots && *index < slots) ++index;
  TORCH_CHECK(false, "scatter: expected every index in [", -slots, ", ", slots,
              "), for input's size along dim, but index holds ", *index);
}

// Sets slots[k] to place(k, the item's slot along dim), or throws.
template <class Place>
TE_HOST_DEVICE void read_index(const Problem& problem, const Box& items, int64_t* __restrict slots,
                               const Place& place) {
  Buffer<int64_t> buffer;
  const int64_t* index = read(problem.index, items, buffer);
  const uint64_t limit = problem.slots;
  const int64_t size = items.size();
  uint64_t outside = 0;
  for (int64_t k = 0; k < size; ++k) {
    const uint64_t slot = index[k] + (index[k] < 0 ? limit : 0);
    outside |= slot | (limit - 1 - slot);
    slots[k] = place(k, slot);
  }
  if (outside >> 63 != 0) reject_index(index, problem.slots);
}

}  // namespace
}  // namespace torch_ext::scattering

// Boxes within [outer, middle, inner], and their division among threads. Only cpu.cpp includes the
// cpu_*.h files.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>

#include "cpu/simd.h"
#include "scatter/cpu/dispatch.h"

namespace torch_ext::scattering {
namespace {

constexpr int64_t kChunk = 2048;          // elements in a buffer on the stack
constexpr int64_t kGrain = 8192;          // items that are worth a thread
constexpr int64_t kCacheBytes = 1 << 20;  // of one core
constexpr int64_t kCachedSlots = kCacheBytes / sizeof(float);

template <class T>
struct alignas(kCacheLine) Buffer : std::array<T, kChunk> {};

// Holds a chunk of any dtype.
struct alignas(kCacheLine) AnyBuffer : std::array<std::byte, kChunk * sizeof(int64_t)> {};

void parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  const auto run = [&](int64_t begin, int64_t end) {
    body(begin, end);
    cpu::end_streaming();
  };
  count > grain ? at::parallel_for(0, count, grain, run) : run(0, count);
}

TE_HOST_DEVICE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at);
  }
}

struct Box {
  int64_t outer, middle, inner;  // the first element
  int64_t outers, middles, inners;

  int64_t size() const { return outers * middles * inners; }
};

Box all_slots(const Problem& problem) {
  return {0, 0, 0, problem.outers, problem.slots, problem.inners};
}

Box all_items(const Problem& problem) {
  return {0, 0, 0, problem.outers, problem.positions, problem.inners};
}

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
        per_outer_(ceil_div(box.middles, middles_)),
        count_(ceil_div(box.outers, outers_) * per_outer_) {}

  int64_t count() const { return count_; }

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

  using Body = c10::function_ref<void(const Box&)>;

  void in_order(Body body) const {
    for (int64_t chunk = 0; chunk < count_; ++chunk) body((*this)[chunk]);
  }

  void in_parallel(Body body) const {
    parallel(count_, 3 * kGrain / kChunk, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) body((*this)[chunk]);
    });
  }

 private:
  Box box_;
  int64_t middles_, outers_, per_outer_, count_;
};

TE_HOST_DEVICE int64_t element_bytes(const View& view) {
  return element_bytes(view.dtype);
}

TE_HOST_DEVICE void* address(const View& view, const auto& box) {
  return static_cast<char*>(view.data) +
         view.offset(box.outer, box.middle, box.inner) * element_bytes(view);
}

// The view that starts at the box's first element.
TE_HOST_DEVICE View from_corner(View view, const auto& box) {
  if (view.data != nullptr) view.data = address(view, box);
  return view;
}

// Memory that holds just the box, as a view from its corner.
TE_HOST_DEVICE View packed(const void* data, ScalarType dtype, const auto& box) {
  return {const_cast<void*>(data), box.middles * box.inners, box.inners, 1, dtype};
}

template <class A>
TE_HOST_DEVICE View packed(const A* data, const auto& box) {
  return packed(data, kDtype<A>, box);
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

}  // namespace
}  // namespace torch_ext::scattering

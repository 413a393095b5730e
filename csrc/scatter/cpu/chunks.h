// Boxes within [outer, middle, inner], and their division into chunks that fit a buffer on the
// stack. Only kernels.cpp includes this folder's headers.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/grid.h"
#include "cpu/parallel.h"
#include "scatter/cpu/dispatch.h"
#include "scatter/cpu/tuning.h"

namespace torch_ext::scattering {
namespace {

template <class T>
struct alignas(kCacheLine) Buffer : std::array<T, kChunk> {};

// Holds a chunk of any dtype.
struct alignas(kCacheLine) AnyBuffer : std::array<std::byte, kChunk * sizeof(int64_t)> {};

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

// A chunk within one row. Functions with an `auto` box take this or a Box, and the constants here
// let the compiler simplify them.
struct RowChunk {
  int64_t outer, middle, inner, inners;
  static constexpr int64_t outers = 1, middles = 1;

  int64_t size() const { return inners; }
  operator Box() const { return {outer, middle, inner, 1, 1, inners}; }
};

// A box, cut into chunks of at most `capacity` elements, which are numbered in row-major order.
class Chunks {
 public:
  explicit Chunks(const Box& box, int64_t capacity = kChunk)
      : box_(box),
        grid_(3, std::array{box.inners, box.middles, box.outers}.data(),
              {capacity, std::max<int64_t>(capacity / box.inners, 1),
               std::max<int64_t>(capacity / (box.middles * box.inners), 1)}) {}

  int64_t count() const { return grid_.size(); }

  Box operator[](int64_t number) const {
    const auto [dims, origin, extents] = grid_[number];
    return {box_.outer + origin[2],
            box_.middle + origin[1],
            box_.inner + origin[0],
            extents[2],
            extents[1],
            extents[0]};
  }

  using Body = c10::function_ref<void(const Box&)>;

  void in_order(Body body) const { in_parallel(body, /*work_per_element=*/0); }

  void in_parallel(Body body, int64_t work_per_element = kWorkPerElement) const {
    cpu::parallel_for(count(), box_.size() * work_per_element, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) body((*this)[number]);
    });
  }

 private:
  Box box_;
  cpu::Grid grid_;
};

TE_HOST_DEVICE int64_t element_bytes(const View& view) {
  return c10::elementSize(view.dtype);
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

// A view of memory that holds just the box, in row-major order.
TE_HOST_DEVICE View contiguous(const void* data, ScalarType dtype, const auto& box) {
  return {const_cast<void*>(data), box.middles * box.inners, box.inners, 1, dtype};
}

template <class A>
TE_HOST_DEVICE View contiguous(const A* data, const auto& box) {
  return contiguous(data, kDtype<A>, box);
}

TE_HOST_DEVICE bool is_contiguous(const View& view, const auto& box) {
  return view.data != nullptr && (box.inners == 1 || view.inner_stride == 1) &&
         (box.middles == 1 || view.middle_stride == box.inners) &&
         (box.outers == 1 || view.outer_stride == box.middles * box.inners);
}

// The box's address, if the view holds it contiguously and as A. Else null.
template <class A>
TE_HOST_DEVICE A* in_place(const View& view, const auto& box) {
  if (view.dtype != kDtype<A> || !is_contiguous(view, box)) return nullptr;
  return static_cast<A*>(view.data) + view.offset(box.outer, box.middle, box.inner);
}

}  // namespace
}  // namespace torch_ext::scattering

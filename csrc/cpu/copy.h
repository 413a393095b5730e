// Copies between two strided arrays, on one thread. Callers cut large ones to suit the cache.
// A line is one pass of the innermost loop.
#pragma once

#include "cpu/simd.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

struct Axis {
  int64_t size = 1;
  int64_t to = 0, from = 0;  // strides, in elements
};

// Nested loops over two arrays of one shape, from the destination's innermost axis out.
struct LoopNest {
  static constexpr int kMaxAxes = kMaxDims + 1;  // a wide element takes one

  // Adds an outer loop, or lengthens the last one where both arrays allow: long loops are fast.
  void add(Axis axis) {
    if (axis.size == 1) return;
    Axis& last = axes[count == 0 ? 0 : count - 1];
    if (count > 0 && axis.to == last.to * last.size && axis.from == last.from * last.size) {
      last.size *= axis.size;
    } else {
      axes[count++] = axis;
    }
  }

  // A short innermost loop trades places with a longer one, since starting a loop costs as much as
  // several elements.
  void prefer_long_line() {
    for (int axis = 1; axis < count && axes[0].size < 8; ++axis) {
      if (axes[axis].size > axes[0].size) std::swap(axes[0], axes[axis]);
    }
  }

  // Calls body(to, from) at each position along the axes from kFirst on.
  template <int kFirst, class To, class From, class Body>
  TE_INLINE void for_each(To* to, From* from, const Body& body) const {
    const Axis inner = axes[kFirst];
    const Axis outer = axes[kFirst + 1];
    int64_t index[kMaxAxes] = {};
    while (true) {
      for (int64_t j = 0; j < outer.size; ++j) {
        for (int64_t i = 0; i < inner.size; ++i) {
          body(to + j * outer.to + i * inner.to, from + j * outer.from + i * inner.from);
        }
      }
      int axis = kFirst + 2;
      for (; axis < count && ++index[axis] == axes[axis].size; index[axis++] = 0) {
        to -= (axes[axis].size - 1) * axes[axis].to;
        from -= (axes[axis].size - 1) * axes[axis].from;
      }
      if (axis >= count) return;
      to += axes[axis].to;
      from += axes[axis].from;
    }
  }

  int count = 0;
  Axis axes[kMaxAxes];
};

inline LoopNest make_loops(int dims, const int64_t* sizes, const int64_t* to, const int64_t* from) {
  LoopNest loops;
  for (int dim = 0; dim < dims; ++dim) loops.add({sizes[dim], to[dim], from[dim]});
  return loops;
}

// Elements have 1, 2, 4, 8 or 16 bytes. With `streams`, long dense lines bypass the cache.
void copy(const LoopNest& loops, int element_bytes, void* to, const void* from,
          bool streams = false);

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

// Copies between two strided arrays, on one thread. Callers cut large ones to suit the cache.
#pragma once

#include "core/dims.h"
#include "cpu/simd.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

struct Axis {
  int64_t size = 1;
  int64_t to = 0, from = 0;  // strides, in elements
};

// The shape that two arrays share, from the destination's innermost axis out.
struct Box {
  static constexpr int kMaxAxes = kMaxDims + 2;  // the channels, and a wide element, may take two

  // Merges what it can, since long axes are fast.
  void add(Axis axis) {
    if (axis.size == 1) return;
    Axis& last = axes[count == 0 ? 0 : count - 1];
    if (count > 0 && axis.to == last.to * last.size && axis.from == last.from * last.size) {
      last.size *= axis.size;
    } else {
      axes[count++] = axis;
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

inline Box make_box(int dims, const int64_t* sizes, const int64_t* to, const int64_t* from) {
  Box box;
  for (int dim = 0; dim < dims; ++dim) box.add({sizes[dim], to[dim], from[dim]});
  return box;
}

// What pays when the arrays are parts of tensors too large for the cache.
struct Traffic {
  static Traffic of(int64_t tensor_bytes) {
    return {tensor_bytes >= kStreamedBytes / 2, tensor_bytes >= kStreamedBytes};
  }

  bool prefetches = false;  // where the hardware cannot follow
  bool streams = false;     // long lines are written around the cache
};

// Elements have 1, 2, 4, 8 or 16 bytes.
void copy(const Box& box, int element_bytes, void* to, const void* from, Traffic traffic = {});

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

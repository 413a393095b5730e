// The kernels see every tensor as [outer, middle, inner], where middle is the op's `dim`. An item
// is an element of index and src. A slot is an element of input and output.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext {
namespace scattering {

enum class Mode : uint8_t { Replace, Sum, Mean, Prod, Max, Min };

// How many items met in a slot, or one more than the position of the last.
using Count = uint32_t;

struct View {
  void* data;  // null for a tensor that is not needed
  int64_t outer_stride, middle_stride, inner_stride;
  ScalarType dtype;

  constexpr int64_t offset(int64_t outer, int64_t middle, int64_t inner) const {
    return outer * outer_stride + middle * middle_stride + inner * inner_stride;
  }
};

struct Problem {
  int64_t outers, slots, positions, inners;  // all positive; slots and positions are the middles
  Mode mode;
  bool include_self;  // false in a replace
  View index, input, src;
  View output;  // contiguous when it is written

  constexpr bool moves_rows() const { return inners > 1 && index.inner_stride == 0; }
};

// Both are contiguous [outer, inner, position], with one inner where whole rows move.
struct SortedIndex {
  const int64_t* slots;  // null unless CUDA has to combine in a fixed order
  const int64_t* positions;
};

// Gives that many bytes on the kernel's device, until the kernel ends. Any thread may call it.
using Allocate = c10::function_ref<void*(int64_t)>;

template <class T>
T* allocate_array(Allocate allocate, int64_t size) {
  return static_cast<T*>(allocate(size * sizeof(T)));
}

struct Forward {
  Problem problem;
  SortedIndex sorted;
  Allocate allocate;
};

struct Gradients {
  View output;
  View input, src;  // contiguous results
};

// Two gradients for input are not made here: that of a sum with include_self, which is the
// output's, and that of a product without, which is a sum's.
struct Backward {
  Problem problem;
  Gradients gradients;
  SortedIndex sorted;
  Allocate allocate;
};

}  // namespace scattering

TE_DECLARE_KERNEL(scattering::Forward);
TE_DECLARE_KERNEL(scattering::Backward);

}  // namespace torch_ext

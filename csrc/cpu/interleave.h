// Interleaves a few arrays into one, or takes them apart again: a transposition with a short side.
#pragma once

#include "core/kernel.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

constexpr int kMaxStrands = 8;

// In each row, element i of strand s is element i * strands + s of the woven array.
struct Weave {
  struct Rows {
    char* data;
    int64_t step;  // in bytes
  };

  int64_t rows, length;
  Rows woven;
  Rows strands[kMaxStrands];  // when unweaving, those with null data are dropped
  int64_t rows_ahead;         // to prefetch, if any
};

using WeaveKernel = void (*)(const Weave&);

// There are kernels for 2, 3, 4 and 8 strands that are not very short. Otherwise it is null.
WeaveKernel find_weave_kernel(bool unweaves, int64_t strands, int64_t length, int element_bytes);

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

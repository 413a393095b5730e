#pragma once

#include <c10/core/ScalarType.h>

#include <span>

#include "core/dtype.h"
#include "core/kernel.h"
#include "core/reduction.h"

namespace torch_ext {

// output[i] = the reduction of sources[0][i], sources[1][i], ... in that order, on the calling
// thread. The output may be one of the sources. The mean of integers is rounded down.
struct ReduceRanksArgs {
  std::span<const void* const> sources;  // two or more
  void* output;
  int64_t count;
  ScalarType dtype;
  Reduction reduction;
};
TE_DECLARE_CPU_KERNEL(ReduceRanksArgs);

inline bool can_reduce(ScalarType dtype) {
  return is_floating(dtype) || c10::isIntegralType(dtype, /*includeBool=*/true);
}

// Every rank's gradient in a prod, max or min. A product takes only float32 and float64.
struct RankGradientArgs {
  const void* stack;  // [ranks, count]
  const void* grad;   // [count]
  void* output;       // [ranks, count]
  int64_t ranks;
  int64_t count;
  ScalarType dtype;
  Reduction reduction;
};
TE_DECLARE_KERNEL(RankGradientArgs);

}  // namespace torch_ext

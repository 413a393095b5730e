#pragma once

#include <c10/core/ScalarType.h>

#include <span>

#include "core/dtype.h"
#include "core/kernel.h"
#include "core/reduction.h"

namespace torch_ext {

// output[i] = the reduction of sources[0][i], sources[1][i], ... in that order, on the calling
// thread. The output may be one of the sources. There is no mean of integers.
struct ReduceRanksArgs {
  std::span<const void* const> sources;  // two or more
  void* output;
  int64_t count;
  ScalarType dtype;
  Reduction reduction;
};
TE_DECLARE_CPU_KERNEL(ReduceRanksArgs);

inline bool can_reduce(ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/true) || dtype == ScalarType::Float ||
         dtype == ScalarType::Double || dtype == ScalarType::BFloat16 || dtype == ScalarType::Half;
}

}  // namespace torch_ext

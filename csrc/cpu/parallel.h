// Decides how many threads a loop is worth.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include "cpu/tuning.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

// Calls body(begin, end) for ranges that cover [0, count), on as many threads as `work` is worth.
// That is the whole loop's, in the unit of kWorkPerThread.
inline void parallel_for(int64_t count, int64_t work,
                         c10::function_ref<void(int64_t, int64_t)> body) {
  if (count < 2 || work < 2 * kWorkPerThread) return body(0, count);
  at::parallel_for(0, count, count / (work / kWorkPerThread), body);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

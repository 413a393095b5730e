// Decides how many threads a loop is worth.
#pragma once

#include <ATen/Parallel.h>

#include "core/kernel.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

// Work is measured in the bytes that dense loops read and write in the same time. Less than this
// is done before another thread has started.
constexpr int64_t kWorkPerThread = 256 << 10;

// Calls body(begin, end) for ranges of `parts`, on the threads that their work is worth.
template <class Body>
void parallel_for(int64_t parts, int64_t work, const Body& body) {
  if (work < 2 * kWorkPerThread) return body(0, parts);
  at::parallel_for(0, parts, parts / (work / kWorkPerThread), body);
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY

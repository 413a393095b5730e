// Memory for the ops' own large CPU tensors. Nothing else in the process uses it.
//
// Faulting in fresh pages costs more than a memory-bound kernel's work, and fifty times as much in
// a virtual machine that hands free pages back to its host. So blocks ask for huge pages, and freed
// ones are kept for the next call. Kept and live blocks together stay within the most that was live
// at once plus a quarter or 16 MiB, and the system may take back the pages of a large kept block
// whenever it needs them. Where the address space is limited, at most 16 MiB are kept.
#pragma once

#include <c10/core/Allocator.h>

namespace torch_ext {

// Smaller requests go to PyTorch's allocator.
c10::Allocator* block_cache();

}  // namespace torch_ext

// Uninitialised outputs. Large ones on the CPU ask for transparent huge pages, because first-touch
// faults on small pages cost more than a memory-bound kernel's own work.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext {

// Sizes are symbolic so that a Meta kernel can share its op's code.
at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous);

at::Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                            const at::TensorOptions& options);

}  // namespace torch_ext

// Uninitialised tensors, for an op's CPU, CUDA and Meta kernels. CPU memory comes from
// core/block_cache.h without the dispatcher, so code that a compiler traces must not call these.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext {

// Sizes are symbolic so that a Meta kernel can share its op's code.
at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous);

at::Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                            const at::TensorOptions& options);

}  // namespace torch_ext

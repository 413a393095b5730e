#include "core/allocate.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "core/block_cache.h"

namespace torch_ext {

at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format) {
  if (!options.device().is_cpu()) return at::empty_symint(sizes, options, format);
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes), block_cache(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   options.dtype().toScalarType(), format);
}

at::Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                            const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty_strided_symint(sizes, strides, options);
  return at::detail::empty_strided_generic(
      C10_AS_INTARRAYREF_SLOW(sizes), C10_AS_INTARRAYREF_SLOW(strides), block_cache(),
      c10::DispatchKeySet(c10::DispatchKey::CPU), options.dtype().toScalarType());
}

}  // namespace torch_ext

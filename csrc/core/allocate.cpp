#include "core/allocate.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <memory>

namespace torch_ext {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

at::Tensor with_huge_pages(at::Tensor tensor) {
  if (!tensor.is_cpu() || tensor.key_set().has(c10::DispatchKey::Python)) return tensor;
  size_t bytes = tensor.storage().nbytes();
  void* start = tensor.storage().mutable_data();
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only a hint: it may fail
  }
  return tensor;
}

}  // namespace

at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format) {
  return with_huge_pages(at::empty_symint(sizes, options, format));
}

at::Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                            const at::TensorOptions& options) {
  return with_huge_pages(at::empty_strided_symint(sizes, strides, options));
}

}  // namespace torch_ext

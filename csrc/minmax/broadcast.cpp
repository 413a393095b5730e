#include "minmax/broadcast.h"

#include "core/allocate.h"

namespace torch_ext::minmax {
namespace {

using c10::SymInt;

bool is(const SymInt& value, int64_t number) {
  return TORCH_GUARD_OR_FALSE(value.sym_eq(number));
}

}  // namespace

Broadcast::Broadcast(const char* op, const at::Tensor& x, const at::Tensor& y) {
  const c10::SymIntArrayRef sizes[] = {x.sym_sizes(), y.sym_sizes()};
  const c10::SymIntArrayRef strides[] = {x.sym_strides(), y.sym_strides()};
  const auto dims = static_cast<int64_t>(std::max(sizes[0].size(), sizes[1].size()));
  std::array<c10::SymDimVector, 2> expanded;
  for (int64_t dim = 0; dim < dims; ++dim) {
    const SymInt size[] = {padded(sizes[0], dim, dims, 1), padded(sizes[1], dim, dims, 1)};
    const bool one[] = {is(size[0], 1), is(size[1], 1)};
    if (!one[0] && !one[1]) {
      TORCH_SYM_CHECK(size[0].sym_eq(size[1]), op,
                      ": x and y must have shapes that broadcast, got ", sizes[0], " and ",
                      sizes[1]);
    }
    sizes_.push_back(size[one[0] ? 1 : 0]);
    order_.push_back(dims - 1 - dim);
    for (int side = 0; side < 2; ++side) {
      const bool broadcast = one[side] && !one[1 - side];
      expanded[side].push_back(broadcast ? SymInt(0) : padded(strides[side], dim, dims, 0));
    }
  }
  sort_by_stride(expanded);
}

// As in PyTorch's own elementwise ops, x decides where it can, and a broadcast dimension cannot.
void Broadcast::sort_by_stride(const std::array<c10::SymDimVector, 2>& strides) {
  const auto belongs_outside = [&](int64_t dim, int64_t other) -> std::optional<bool> {
    for (const c10::SymDimVector& of_input : strides) {
      const SymInt& a = of_input[dim];
      const SymInt& b = of_input[other];
      if (is(a, 0) || is(b, 0)) continue;
      if (TORCH_GUARD_OR_FALSE(c10::sym_lt(a, b))) return false;
      if (TORCH_GUARD_OR_FALSE(c10::sym_gt(a, b))) return true;
      if (is(sizes_[other], 1) && !is(sizes_[dim], 1)) return true;
    }
    return std::nullopt;
  };
  for (int64_t next = 1; next < std::ssize(order_); ++next) {
    for (int64_t moving = next, inner = next - 1; inner >= 0; --inner) {
      const std::optional<bool> outside = belongs_outside(order_[inner], order_[moving]);
      if (!outside) continue;
      if (!*outside) break;
      std::swap(order_[inner], order_[moving]);
      moving = inner;
    }
  }
}

at::Tensor Broadcast::allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options) const {
  const auto missing = static_cast<int64_t>(sizes_.size() - sizes.size());
  c10::SymDimVector strides(sizes.size());
  SymInt stride = 1;
  for (const int64_t dim : order_) {
    if (dim < missing) continue;
    strides[dim - missing] = stride;
    stride *= sizes[dim - missing].max(1);
  }
  return allocate_strided(sizes, strides, options);
}

}  // namespace torch_ext::minmax

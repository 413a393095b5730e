#include "minmax/broadcast.h"

#include "core/allocate.h"

namespace torch_ext::minmax {
namespace {

template <class Int>
bool is(const Int& value, int64_t number) {
  return TORCH_GUARD_OR_FALSE(c10::sym_eq(value, Int(number)));
}

// Where this overflows, so does the tensor's size, which the allocation refuses.
int64_t stride_past(int64_t stride, int64_t size) {
  return static_cast<int64_t>(stride * std::max<uint64_t>(size, 1));
}

c10::SymInt stride_past(const c10::SymInt& stride, const c10::SymInt& size) {
  return stride * size.max(1);
}

c10::SymIntArrayRef symbolic(c10::IntArrayRef sizes) {
  return c10::fromIntArrayRefKnownNonNegative(sizes);
}

c10::SymIntArrayRef symbolic(c10::SymIntArrayRef sizes) {
  return sizes;
}

}  // namespace

template <class Int>
Broadcast<Int>::Broadcast(const char* op, const at::Tensor& x, const at::Tensor& y) {
  const c10::ArrayRef<Int> sizes[] = {at::symint::sizes<Int>(x), at::symint::sizes<Int>(y)};
  const c10::ArrayRef<Int> strides[] = {at::symint::strides<Int>(x), at::symint::strides<Int>(y)};
  const auto dims = static_cast<int64_t>(std::max(sizes[0].size(), sizes[1].size()));
  std::array<Ints, 2> expanded;
  for (int64_t dim = 0; dim < dims; ++dim) {
    const Int size[] = {padded(sizes[0], dim, dims, 1), padded(sizes[1], dim, dims, 1)};
    const bool one[] = {is(size[0], 1), is(size[1], 1)};
    if (!one[0] && !one[1]) {
      TORCH_SYM_CHECK(c10::SymBool(c10::sym_eq(size[0], size[1])), op,
                      ": x and y must have shapes that broadcast, got ", sizes[0], " and ",
                      sizes[1]);
    }
    sizes_.push_back(size[one[0] ? 1 : 0]);
    order_.push_back(dims - 1 - dim);
    for (int side = 0; side < 2; ++side) {
      const bool broadcast = one[side] && !one[1 - side];
      expanded[side].push_back(broadcast ? Int(0) : padded(strides[side], dim, dims, 0));
    }
  }
  sort_by_stride(expanded);
}

// As in PyTorch's own elementwise ops, x decides where it can, and a broadcast dimension cannot.
template <class Int>
void Broadcast<Int>::sort_by_stride(const std::array<Ints, 2>& strides) {
  const auto belongs_outside = [&](int64_t dim, int64_t other) -> std::optional<bool> {
    for (const Ints& of_input : strides) {
      const Int& a = of_input[dim];
      const Int& b = of_input[other];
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

template <class Int>
at::Tensor Broadcast<Int>::allocate(c10::ArrayRef<Int> sizes,
                                    const at::TensorOptions& options) const {
  const auto missing = static_cast<int64_t>(sizes_.size() - sizes.size());
  c10::SymDimVector strides(sizes.size());
  Int stride = 1;
  for (const int64_t dim : order_) {
    if (dim < missing) continue;
    strides[dim - missing] = stride;
    stride = stride_past(stride, sizes[dim - missing]);
  }
  return allocate_strided(symbolic(sizes), strides, options);
}

template class Broadcast<int64_t>;
template class Broadcast<c10::SymInt>;

}  // namespace torch_ext::minmax
